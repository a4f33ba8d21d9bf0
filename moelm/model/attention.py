"""Causal grouped-query attention with rotary positions, and its cache. H is query heads, G key-value heads."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from moelm.config import ModelSettings


class KVCache(NamedTuple):
    """One layer's keys and values, each [B, G, length, d_head] and indexed by position."""

    keys: Tensor
    values: Tensor


class Positions(NamedTuple):
    """Where the tokens of one forward pass stand. Made once, and used by every layer."""

    indices: Tensor
    """[B, S], or [1, S] if all rows start at 0."""
    cos: Tensor
    sin: Tensor

    @classmethod
    def at(cls, indices: Tensor, settings: ModelSettings) -> "Positions":
        exponents = torch.arange(0, settings.d_head, 2, device=indices.device, dtype=torch.float32) / settings.d_head
        angles = indices[..., None, None] * (1 / settings.rope_theta**exponents)
        return cls(indices, angles.cos(), angles.sin())

    def rotate(self, x: Tensor) -> Tensor:
        """RoPE on [B, S, heads, d_head]. As in transformers, a head's two halves make the pairs."""
        first, second = x.chunk(2, dim=-1)
        return torch.cat([first * self.cos - second * self.sin, second * self.cos + first * self.sin], -1).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.n_heads, self.n_kv_heads, self.d_head = settings.n_heads, settings.n_kv_heads, settings.d_head
        self.qkv = nn.Linear(settings.d_model, (self.n_heads + 2 * self.n_kv_heads) * self.d_head, bias=False)
        self.out = nn.Linear(settings.d_model, settings.d_model, bias=False)

    def forward(self, x: Tensor, positions: Positions, cache: KVCache | None = None) -> Tensor:
        heads = self.qkv(x).unflatten(-1, (-1, self.d_head))
        q, k, v = heads.split([self.n_heads, self.n_kv_heads, self.n_kv_heads], dim=2)
        q, k, v = (part.transpose(1, 2) for part in (positions.rotate(q), positions.rotate(k), v))
        if cache is None:
            y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        else:
            indices = positions.indices[:, None, :, None]
            keys = cache.keys.scatter_(2, indices.expand_as(k), k)
            values = cache.values.scatter_(2, indices.expand_as(v), v)
            visible = torch.arange(keys.shape[2], device=x.device) <= indices
            y = F.scaled_dot_product_attention(q, keys, values, visible, enable_gqa=True)
        return self.out(y.transpose(1, 2).flatten(2))
