"""All of the Triton code. It knows tensors and nothing else of moelm."""
