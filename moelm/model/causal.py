"""Causal attention over whole sequences: q is [B, H, S, d_head], and k and v are [B, G, S, d_head]."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

BLOCK = 64
LONGEST = 512  # Beyond this, the probabilities take too much memory to keep.


def causal_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    length = q.shape[2]
    if q.device.type == "cpu" and q.requires_grad and q.dtype != torch.float16 and 2 * BLOCK <= length <= LONGEST:
        return _Blocked.apply(q, k, v)
    if q.is_cuda and (q.dtype == torch.float32 or torch.cuda.get_device_capability(q.device)[0] < 8):
        # Only the memory-efficient kernel serves these, and it takes no grouped queries.
        k, v = (part.repeat_interleave(q.shape[1] // k.shape[1], 1) for part in (k, v))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True)
    return F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)


class _Blocked(torch.autograd.Function):
    """For training on a CPU, where torch's kernel computes the masked half too, and computes it all again backwards.

    Each block of queries meets only the keys up to its end, and its probabilities are kept.
    """

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        queries, keys, values = _by_position(q, k.shape[1]) * q.shape[3] ** -0.5, k.flatten(0, 1), v.flatten(0, 1)
        group = q.shape[1] // k.shape[1]
        future = q.new_full((BLOCK, BLOCK), -torch.inf).triu(1).repeat_interleave(group, 0)
        outputs, kept = [], []
        for start in range(0, q.shape[2], BLOCK):
            end = min(start + BLOCK, q.shape[2])
            scores = queries[:, start * group : end * group] @ keys[:, :end].mT
            scores[:, :, start:] += future[: scores.shape[1], : end - start]
            kept.append(scores.softmax(-1))
            outputs.append(kept[-1] @ values[:, :end])
        ctx.save_for_backward(queries, keys, values, *kept)
        return _by_head(torch.cat(outputs, 1), q.shape)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        queries, keys, values, *kept = ctx.saved_tensors
        n_groups, rows = len(keys) // len(dy), kept[0].shape[1]
        d_queries, d_keys, d_values = [], keys[:, :0], values[:, :0]
        for probs, block, d_block in zip(
            kept, queries.split(rows, 1), _by_position(dy, n_groups).split(rows, 1), strict=True
        ):
            end = probs.shape[2]
            d_scores = torch.ops.aten._softmax_backward_data(d_block @ values[:, :end].mT, probs, -1, probs.dtype)
            d_queries.append(d_scores @ keys[:, :end])
            # Not += on slices, of which the compiler makes a slow loop.
            new_keys = (0, 0, 0, end - d_keys.shape[1])
            d_keys = F.pad(d_keys, new_keys).baddbmm_(d_scores.mT, block)
            d_values = F.pad(d_values, new_keys).baddbmm_(probs.mT, d_block)
        dq = _by_head(torch.cat(d_queries, 1) * dy.shape[3] ** -0.5, dy.shape)
        return dq, d_keys.unflatten(0, (-1, n_groups)), d_values.unflatten(0, (-1, n_groups))


def _by_position(heads: Tensor, n_groups: int) -> Tensor:
    """[B x G, S x H / G, d_head]: the heads that share keys stand in neighbouring rows."""
    return heads.unflatten(1, (n_groups, -1)).transpose(2, 3).reshape(len(heads) * n_groups, -1, heads.shape[3])


def _by_head(rows: Tensor, shape: torch.Size) -> Tensor:
    """The reverse, laid out in memory as [B, S, H, d_head], which is what comes next."""
    batch, n_heads, length, d_head = shape
    by_token = rows.view(batch, len(rows) // batch, length, -1).transpose(1, 2)
    return by_token.reshape(batch, length, n_heads, d_head).transpose(1, 2)
