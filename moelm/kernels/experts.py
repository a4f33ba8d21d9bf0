"""The experts' forward and backward passes as kernel launches. Every grid is static: nothing is read on the host."""

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from moelm.kernels import products, tiles
from moelm.kernels.routing import choose, dispatch
from moelm.kernels.tiles import row_tile

__all__ = ["backward", "choose", "dispatch", "forward", "row_tile"]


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
    (E, width, D), F, K, n_rows = gate_up.shape, down.shape[2], weights.shape[1], len(assignments)
    hidden, activation = x.new_empty(n_rows, width), x.new_empty(n_rows, F)
    shape = _tiles(x, tile, width).product
    with torch.cuda.device_of(x):
        products.activation_forward[(n_rows // tile * cdiv(width, shape.columns),)](
            x, weights, gate_up, hidden, activation, assignments, ends, E, D, F, K, width > F, tile, **shape.options()
        )
        return _project_and_combine(activation, down.mT, rows, ends, tile), hidden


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
    """The gradients of x, weights, gate_up and down."""
    (E, D, F), K, n_rows = down.shape, weights.shape[1], len(assignments)
    shape = _tiles(x, tile, F).activation_backward
    column_tiles = cdiv(F, shape.columns)
    d_hidden, activation = torch.empty_like(hidden), x.new_empty(n_rows, F)
    d_weights = weights.new_zeros(len(x), K, column_tiles)
    d_gate_up, d_down = torch.empty_like(gate_up, dtype=master_dtype), torch.empty_like(down, dtype=master_dtype)
    with torch.cuda.device_of(x):
        products.activation_backward[(n_rows // tile * column_tiles,)](
            dy, weights, down, hidden, d_hidden, activation, d_weights, assignments, ends,
            E, D, F, K, hidden.shape[1] > F, tile, **shape.options(),
        )  # fmt: skip
        _weight_gradient(d_down.mT, activation, dy, assignments, ends, K, tile)
        del activation
        _weight_gradient(d_gate_up, d_hidden, x, assignments, ends, K, tile)
        dx = _project_and_combine(d_hidden, gate_up, rows, ends, tile)
    return dx, d_weights.sum(-1), d_gate_up, d_down


def _tiles(like: Tensor, rows: int, width: int) -> tiles.Tiles:
    return tiles.choose_tiles(tiles.card(like.device).shared_memory, rows, like.dtype, width)


def _project_and_combine(inputs: Tensor, matrices: Tensor, rows: Tensor, ends: Tensor, tile: int) -> Tensor:
    """[R, N] rows times their experts' [E, N, D] matrices, summed per token: [T, D]."""
    (n_experts, N, D), (n_tokens, K) = matrices.shape, rows.shape
    outputs, y = inputs.new_empty(len(inputs), D), inputs.new_empty(n_tokens, D)
    shape = _tiles(inputs, tile, D).product
    products.project[(len(inputs) // tile * cdiv(D, shape.columns),)](
        inputs, matrices, outputs, ends, n_experts, N, D, *matrices.stride()[1:], tile, **shape.options()
    )
    columns = min(next_power_of_2(D), 1024)
    products.combine[(n_tokens, cdiv(D, columns))](outputs, rows, y, D, K, columns, num_warps=max(1, columns // 256))
    return y


def _weight_gradient(
    out: Tensor, by_row: Tensor, by_token: Tensor, assignments: Tensor, ends: Tensor, top_k: int, tile: int
) -> None:
    """Fill out [E, N, D] with each expert's sum of outer products of its [R, N] rows and their [T, D] tokens."""
    n_experts, N, D = out.shape
    shape, height = _tiles(by_row, tile, D).weight_gradient, max(tile, 64)
    n_tiles = cdiv(N, height) * cdiv(D, shape.columns)
    # A few small experts have fewer tiles than the card has multiprocessors, so their rows are shared out as well.
    wanted = cdiv(2 * tiles.card(out.device).multiprocessors, n_tiles * n_experts)
    splits = max(1, min(wanted, len(by_row) // (n_experts * tile)))
    parts = out if splits == 1 else out.new_empty_strided((splits, *out.shape), (out.numel(), *out.stride()))
    products.weight_gradient[(n_tiles, splits, n_experts)](
        by_row, by_token, parts, assignments, ends, N, D, top_k, *out.stride()[1:], height, **shape.options()
    )
    if splits > 1:
        torch.sum(parts, 0, out=out)
