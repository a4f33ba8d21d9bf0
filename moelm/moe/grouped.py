"""What the two fast backends share: the dispatch, the autograd function, and the operators that torch.compile calls.

A backend here is a module with `row_tile`, `forward` and `backward`.
"""

from typing import Any

import torch
from torch import Tensor

from moelm.moe import portable
from moelm.moe.dispatch import dispatch
from moelm.moe.routing import Routing


def grouped_experts(x: Tensor, routing: Routing, gate_up: Tensor, down: Tensor, backend: str) -> Tensor:
    """The result of `loop_experts`, from rows grouped by expert. The products are in x's dtype."""
    tile = _module(backend).row_tile(routing.experts.numel(), len(gate_up), x.dtype)
    layout = dispatch(routing, tile)
    if torch.is_grad_enabled() or torch.compiler.is_compiling():
        return _Experts.apply(x, routing.weights, gate_up, down, *layout, tile, backend)
    # An operator's first call imports the compiler, which a short generation should not wait for.
    return _forward([x, routing.weights, gate_up.to(x.dtype), down.to(x.dtype), *layout], tile, backend)[0]


class _Experts(torch.autograd.Function):
    """Casts the matrices itself, so that a backend can write their gradients straight in the master dtype."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weights: Tensor,
        gate_up: Tensor,
        down: Tensor,
        rows: Tensor,
        assignments: Tensor,
        ends: Tensor,
        tile: int,
        backend: str,
    ) -> Tensor:
        inputs = [x, weights, gate_up.to(x.dtype), down.to(x.dtype), rows, assignments, ends]
        y, hidden = _forward_op(inputs, tile, backend)
        ctx.save_for_backward(hidden, *inputs)
        ctx.tile, ctx.backend, ctx.master_dtype = tile, backend, gate_up.dtype
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        hidden, *inputs = ctx.saved_tensors
        gradients = _backward_op(dy, hidden, inputs, ctx.tile, ctx.backend, ctx.master_dtype)
        return *gradients, None, None, None, None, None


def _module(backend: str) -> Any:
    if backend == "portable":
        return portable
    from moelm.kernels import experts  # Triton is absent on many machines.

    return experts


def _forward(inputs: list[Tensor], tile: int, backend: str) -> tuple[Tensor, Tensor]:
    return _module(backend).forward(*(tensor.contiguous() for tensor in inputs), tile)


_forward_op = torch.library.custom_op("moelm::experts", _forward, mutates_args=())


@_forward_op.register_fake
def _forward_shapes(inputs: list[Tensor], tile: int, backend: str) -> tuple[Tensor, Tensor]:
    x, _, gate_up, _, _, assignments, _ = inputs
    return x.new_empty(x.shape), x.new_empty(assignments.shape[0], gate_up.shape[1])


@torch.library.custom_op("moelm::experts_backward", mutates_args=())
def _backward_op(
    dy: Tensor, hidden: Tensor, inputs: list[Tensor], tile: int, backend: str, master_dtype: torch.dtype
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    return _module(backend).backward(*(tensor.contiguous() for tensor in (dy, hidden, *inputs)), tile, master_dtype)


@_backward_op.register_fake
def _backward_shapes(
    dy: Tensor, hidden: Tensor, inputs: list[Tensor], tile: int, backend: str, master_dtype: torch.dtype
) -> tuple[Tensor, ...]:
    dtypes = inputs[0].dtype, inputs[1].dtype, master_dtype, master_dtype
    return tuple(tensor.new_empty(tensor.shape, dtype=dtype) for tensor, dtype in zip(inputs, dtypes, strict=False))
