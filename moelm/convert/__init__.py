"""Checkpoints to and from the formats of transformers and llama.cpp."""

from moelm.convert.from_hf import open_checkpoint, read_settings

__all__ = ["open_checkpoint", "read_settings"]
