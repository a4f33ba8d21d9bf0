"""moelm beside its dense twin, compiled plain PyTorch and transformers: checked, then timed in turns in one process."""
