"""Checkpoints to and from the formats of transformers and llama.cpp."""

from moelm.convert.from_hf import HFCheckpoint, open_checkpoint

__all__ = ["HFCheckpoint", "open_checkpoint"]
