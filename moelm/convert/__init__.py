"""Checkpoints to and from the formats of transformers and llama.cpp."""

from moelm.convert.from_hf import open_checkpoint, open_tokenizer, read_settings

__all__ = ["open_checkpoint", "open_tokenizer", "read_settings"]
