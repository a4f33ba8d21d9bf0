"""Causal grouped-query attention with rotary positions, and its cache. H is query heads, G key-value heads."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from moelm.config import ModelSettings
from moelm.model.causal import causal_attention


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
    from_start: bool

    @classmethod
    def at(cls, indices: Tensor, settings: ModelSettings, from_start: bool = False) -> "Positions":
        angles = indices[..., None, None] * frequencies(settings, indices.device)
        return cls(indices, angles.cos(), angles.sin(), from_start)

    def rotate(self, x: Tensor) -> Tensor:
        """RoPE on [B, S, heads, d_head]. As in transformers, a head's two halves make the pairs."""
        first, second = x.chunk(2, dim=-1)
        return torch.cat([first * self.cos - second * self.sin, second * self.cos + first * self.sin], -1).to(x.dtype)


def frequencies(settings: ModelSettings, device: torch.device) -> Tensor:
    """[d_head / 2] RoPE's angles per position."""
    exponents = torch.arange(0, settings.d_head, 2, device=device, dtype=torch.float32) / settings.d_head
    return 1 / settings.rope_theta**exponents


class Attention(nn.Module):
    def __init__(self, settings: ModelSettings) -> None:
        super().__init__()
        self.n_heads, self.n_kv_heads, self.d_head = settings.n_heads, settings.n_kv_heads, settings.d_head
        self.qkv = nn.Linear(settings.d_model, (self.n_heads + 2 * self.n_kv_heads) * self.d_head, settings.qkv_bias)
        self.out = nn.Linear(self.n_heads * self.d_head, settings.d_model, bias=False)
        self.qk_norm = bool(settings.qk_norm)
        if settings.qk_norm:  # Over each head as in Qwen3, or over all heads together as in OLMoE.
            queries, keys = (self.n_heads, self.n_kv_heads) if settings.qk_norm == "full" else (1, 1)
            self.q_norm = nn.RMSNorm(queries * self.d_head, settings.norm_eps)
            self.k_norm = nn.RMSNorm(keys * self.d_head, settings.norm_eps)

    def forward(self, x: Tensor, positions: Positions, cache: KVCache | None = None) -> Tensor:
        heads = self.qkv(x).unflatten(-1, (-1, self.d_head))
        q, k, v = heads.split([self.n_heads, self.n_kv_heads, self.n_kv_heads], dim=2)
        if self.qk_norm:
            q, k = _normed(q, self.q_norm), _normed(k, self.k_norm)
        q, k, v = (part.transpose(1, 2) for part in (positions.rotate(q), positions.rotate(k), v))
        indices = positions.indices[:, None, :, None]
        if cache is not None:
            cache.keys.scatter_(2, indices.expand_as(k), k)
            cache.values.scatter_(2, indices.expand_as(v), v)
        if cache is None or positions.from_start:
            y = causal_attention(q, k, v)
        else:
            # The heads of a group stand as rows of one query, so that the cache is never copied for them.
            group = self.n_heads // self.n_kv_heads
            visible = torch.arange(cache.keys.shape[2], device=x.device) <= indices.repeat(1, 1, group, 1)
            y = F.scaled_dot_product_attention(q.reshape(len(q), self.n_kv_heads, -1, self.d_head), *cache, visible)
        return self.out(y.reshape(q.shape).transpose(1, 2).flatten(2))


def _normed(heads: Tensor, norm: nn.RMSNorm) -> Tensor:
    rows = heads.reshape(*heads.shape[:2], -1, *norm.normalized_shape)
    return norm(rows.to(norm.weight.dtype)).to(heads.dtype).view(heads.shape)
