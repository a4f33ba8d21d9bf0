"""What the two fast backends share: the autograd function, and the operators that torch.compile calls.

A backend here is a module with `row_tile`, `dispatch`, `forward` and `backward`. It sorts the assignments into a buffer
of R rows, each expert's segment padded to a multiple of the row tile. R is the worst case, so no count has to reach the
host. `rows` [T, K] gives each assignment's row, or -1 if it was dropped; `assignments` [R] gives each row's
token x K + choice, or -1 for padding; and `ends` [E] says where each segment ends.
"""

from typing import Any

import torch
from torch import Tensor

from moelm.moe import portable
from moelm.moe.routing import Routing


def grouped_experts(x: Tensor, routing: Routing, gate_up: Tensor, down: Tensor, backend: str) -> Tensor:
    """The result of `loop_experts`, from rows grouped by expert. The products are in x's dtype."""
    decision = [routing.experts, routing.places, routing.kept, routing.filled]
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return _Experts.apply(x, routing.weights, gate_up, down, *decision, backend)
    # An operator's first call imports the compiler, which a short generation should not wait for.
    return _forward([x, routing.weights, gate_up.to(x.dtype), down.to(x.dtype)], decision, backend)[0]


def choose_in_triton(preferences: Tensor, mask: Tensor, top_k: int) -> tuple[Tensor, Tensor, Tensor]:
    return (_choose_op if torch.compiler.is_compiling() else _choose)(preferences, mask, top_k)


class _Experts(torch.autograd.Function):
    """Casts the matrices itself, so that a backend can write their gradients straight in the master dtype."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weights: Tensor,
        gate_up: Tensor,
        down: Tensor,
        experts: Tensor,
        places: Tensor,
        kept: Tensor,
        filled: Tensor,
        backend: str,
    ) -> Tensor:
        inputs = [x, weights, gate_up.to(x.dtype), down.to(x.dtype)]
        y, *saved = _forward_op(inputs, [experts, places, kept, filled], backend)
        ctx.save_for_backward(*inputs, *saved)
        ctx.backend, ctx.master_dtype = backend, gate_up.dtype
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        return *_backward_op(dy, list(ctx.saved_tensors), ctx.backend, ctx.master_dtype), None, None, None, None, None


def _module(backend: str) -> Any:
    if backend == "portable":
        return portable
    from moelm.kernels import experts  # Triton is absent on many machines.

    return experts


def _sizes(inputs: list[Tensor], backend: str) -> tuple[int, int]:
    """R, and the row tile."""
    x, weights, gate_up = inputs[:3]
    n_assignments, n_experts = weights.numel(), gate_up.shape[0]
    tile = _module(backend).row_tile(n_assignments, n_experts, x.dtype)
    return (n_assignments + min(n_experts, n_assignments) * (tile - 1)) // tile * tile, tile


def _contiguous(*tensors: Tensor) -> list[Tensor]:
    return [tensor.contiguous() for tensor in tensors]


def _forward(
    inputs: list[Tensor], decision: list[Tensor], backend: str
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    n_rows, tile = _sizes(inputs, backend)
    rows, assignments, ends = _module(backend).dispatch(*_contiguous(*decision), n_rows, tile)
    y, hidden = _module(backend).forward(*_contiguous(*inputs), rows, assignments, ends, tile)
    return y, hidden, rows, assignments, ends


_forward_op = torch.library.custom_op("moelm::experts", _forward, mutates_args=())


@_forward_op.register_fake
def _forward_shapes(inputs: list[Tensor], decision: list[Tensor], backend: str) -> tuple[Tensor, ...]:
    (x, weights, gate_up, down), (n_rows, _) = inputs, _sizes(inputs, backend)
    layout = (x.new_empty(shape, dtype=torch.int32) for shape in (weights.shape, (n_rows,), down.shape[:1]))
    return x.new_empty(x.shape[0], down.shape[1]), x.new_empty(n_rows, gate_up.shape[1]), *layout


@torch.library.custom_op("moelm::experts_backward", mutates_args=())
def _backward_op(
    dy: Tensor, saved: list[Tensor], backend: str, master_dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return _module(backend).backward(*_contiguous(dy, *saved), _sizes(saved, backend)[1], master_dtype)


@_backward_op.register_fake
def _backward_shapes(dy: Tensor, saved: list[Tensor], backend: str, master_dtype: torch.dtype) -> tuple[Tensor, ...]:
    dtypes = saved[0].dtype, saved[1].dtype, master_dtype, master_dtype
    return tuple(tensor.new_empty(tensor.shape, dtype=dtype) for tensor, dtype in zip(saved, dtypes, strict=False))


def _choose(preferences: Tensor, mask: Tensor, top_k: int) -> tuple[Tensor, Tensor, Tensor]:
    return _module("triton").choose(*_contiguous(preferences, mask), top_k)


_choose_op = torch.library.custom_op("moelm::choose", _choose, mutates_args=())


@_choose_op.register_fake
def _choose_shapes(preferences: Tensor, mask: Tensor, top_k: int) -> tuple[Tensor, Tensor, Tensor]:
    experts = preferences.new_empty(preferences.shape[0], top_k, dtype=torch.long)
    return experts, torch.empty_like(experts, dtype=torch.int32), experts.new_empty(preferences.shape[1])
