"""The experts in plain PyTorch, for CPUs and any accelerator.

One expert's rows go through all their operations before the next expert starts, so they stay in the cache. The backward
pass is written out, so that only the first product is kept for it. The segments' sizes are read on the host.
"""

from collections.abc import Iterator
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn import functional as F


def row_tile(n_assignments: int, n_experts: int, dtype: torch.dtype) -> int:
    """A CPU builds a 16-bit kernel for each new shape; rounding long segments up makes the shapes repeat."""
    return 32 if dtype.itemsize == 2 and n_assignments >= 128 * n_experts else 1


def dispatch(
    experts: Tensor, places: Tensor, kept: Tensor, filled: Tensor, n_rows: int, tile: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Nothing is sorted: an assignment's place in its expert's buffer is already its rank in the segment."""
    sizes = (filled + (tile - 1)) // tile * tile
    ends = sizes.cumsum(0)
    rows = (ends - sizes)[experts] + places
    # Dropped assignments all land on one spare row, which is cut off.
    assignments = places.new_full((n_rows + 1,), -1).scatter_(
        0, rows.where(kept, n_rows).flatten(), torch.arange(rows.numel(), dtype=torch.int32, device=rows.device)
    )
    return rows.where(kept, -1).int(), assignments[:n_rows], ends.int()


def forward(
    x: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    rows: Tensor,
    assignments: Tensor,
    ends: Tensor,
    tile: int,
) -> tuple[Tensor, Tensor]:
    """The output [T, D], and the gate and up values [R, 2F] that `backward` needs."""
    tokens = assignments.clamp(min=0) // weights.shape[1]
    hidden = x.new_empty(len(assignments), gate_up.shape[1])
    outputs = _row_buffer(x, len(assignments), down.shape[1])
    for expert, segment in _segments(ends):
        inputs = x.index_select(0, tokens[segment])
        first, *up = torch.mm(inputs, gate_up[expert].T, out=hidden[segment]).split(down.shape[2], dim=1)
        torch.mm(F.silu(first).mul_(up[0]) if up else F.gelu(first), down[expert].T, out=outputs[segment])
    return _combine(outputs, rows, weights), hidden


def backward(
    dy: Tensor,
    x: Tensor,
    weights: Tensor,
    gate_up: Tensor,
    down: Tensor,
    hidden: Tensor,
    rows: Tensor,
    assignments: Tensor,
    ends: Tensor,
    tile: int,
    master_dtype: torch.dtype,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The gradients of x, weights, gate_up and down.

    The routing weight is applied on the D-wide side of each product, which is the narrower one as a rule.
    """
    tokens = assignments.clamp(min=0) // weights.shape[1]
    row_weights = F.pad(weights.flatten(), (0, 1))[assignments, None].to(x.dtype)
    dx_rows, d_row_weights = _row_buffer(x, len(assignments), x.shape[1]), _row_buffer(weights, len(assignments))
    d_gate_up, d_down = torch.zeros_like(gate_up), torch.zeros_like(down)
    for expert, segment in _segments(ends):
        inputs, d_outputs = x.index_select(0, tokens[segment]), dy.index_select(0, tokens[segment])
        activation, d_hidden, products = _through_activation(hidden[segment], d_outputs @ down[expert])
        torch.sum(products, 1, dtype=weights.dtype, out=d_row_weights[segment])
        torch.mm(d_outputs.mul_(row_weights[segment]).T, activation, out=d_down[expert])
        torch.mm(d_hidden.T, inputs.mul_(row_weights[segment]), out=d_gate_up[expert])
        torch.mm(d_hidden, gate_up[expert], out=dx_rows[segment])
    return _combine(dx_rows, rows, weights), d_row_weights[rows], d_gate_up.to(master_dtype), d_down.to(master_dtype)


def _through_activation(hidden: Tensor, d_activation: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The activation, hidden's gradient, and the activation times its gradient, which is written over the latter."""
    if hidden.shape == d_activation.shape:
        activation = F.gelu(hidden)
        return activation, torch.ops.aten.gelu_backward(d_activation, hidden), d_activation.mul_(activation)
    d_hidden = torch.empty_like(hidden)
    (gate, up), (d_gate, d_up) = hidden.chunk(2, dim=1), d_hidden.chunk(2, dim=1)
    silu = F.silu(gate)
    torch.mul(d_activation, silu, out=d_up)
    torch.ops.aten.silu_backward(d_activation.mul_(up), gate, grad_input=d_gate)
    d_activation.mul_(silu)
    return silu.mul_(up), d_hidden, d_activation


def _segments(ends: Tensor) -> Iterator[tuple[int, slice]]:
    for expert, (start, end) in enumerate(pairwise([0, *ends.tolist()])):
        if end > start:
            yield expert, slice(start, end)


def _row_buffer(like: Tensor, n_rows: int, *shape: int) -> Tensor:
    """Uninitialised rows and a last one of zeros, which is what a dropped assignment's row -1 reads."""
    buffer = like.new_empty(n_rows + 1, *shape)
    buffer[-1] = 0
    return buffer


def _combine(buffer: Tensor, rows: Tensor, weights: Tensor) -> Tensor:
    """Each token's weighted sum of its rows: an embedding bag gathers, scales and adds in one pass."""
    return F.embedding_bag(rows % len(buffer), buffer, mode="sum", per_sample_weights=weights.to(buffer.dtype))
