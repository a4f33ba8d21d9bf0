"""Mixtral's architecture. It holds no optimizer, storage or export code, and its forward pass changes no module."""

from moelm.model.attention import KVCache
from moelm.model.transformer import Block, Transformer

__all__ = ["Block", "KVCache", "Transformer"]
