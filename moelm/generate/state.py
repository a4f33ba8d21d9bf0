"""The tensors that decoding works on, a row per sequence. They stay in place, as a CUDA graph needs."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from moelm.model import KVCache, Transformer


class State(NamedTuple):
    cache: list[KVCache]
    logits: Tensor
    """[B, tokens] For the next token, in fp32, without the ids that only pad the vocabulary."""
    positions: Tensor
    """[B] Where the last token stands."""
    seen: Tensor
    """[B, tokens] For the repetition penalty."""

    @classmethod
    def new(cls, model: Transformer, n_tokens: int, n_rows: int, length: int) -> "State":
        logits = torch.zeros(n_rows, n_tokens, device=model.device)
        positions = logits.new_zeros(n_rows, dtype=torch.long)
        return cls(model.new_cache(n_rows, length), logits, positions, torch.zeros_like(logits, dtype=torch.bool))

    @property
    def length(self) -> int:
        return self.cache[0].keys.shape[2]

    def rows(self, rows: slice) -> "State":
        """A view."""
        cache = [KVCache(layer.keys[rows], layer.values[rows]) for layer in self.cache]
        return State(cache, self.logits[rows], self.positions[rows], self.seen[rows])

    def tensors(self) -> Iterator[Tensor]:
        yield from (tensor for layer in self.cache for tensor in layer)
        yield from self[1:]


Step = Callable[[State, Tensor, Tensor], None]
"""Reads tokens [B] at the state's positions, and writes the next logits and a routing record [B, 2, L, K].

The record holds the experts and then their weights, both as floats, so that one copy brings it all to the host.
"""

Draw = Callable[[State, Tensor, float, Tensor, Tensor], Tensor]
"""Given narrowed logits, their scale and uniform draws [B], returns tokens, and writes them with log-probabilities.

It also advances the positions. A row that has finished stops at the cache's end, and overwrites its last place.
"""
