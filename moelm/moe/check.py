"""A trial of the Triton kernels against the portable path, since they cannot be tested on every card."""

from functools import cache
from typing import Any

import torch
from torch import Tensor

from moelm.errors import first_line
from moelm.moe.grouped import choose_in_triton, grouped_experts
from moelm.moe.routing import choose, route

# The largest error allowed, relative to the result's norm. Rounding alone gives less than a third of it.
TOLERANCE = {torch.float32: 2e-3, torch.float16: 5e-3, torch.bfloat16: 3e-2}
RESULTS = ("output", "input's gradient", "router's gradient", "gate_up's gradient", "down's gradient")


@torch.compiler.assume_constant_result
def kernel_fault(device: torch.device, dtype: torch.dtype, *shape: int) -> str:
    """Why the kernels cannot serve a layer here; empty if they can. `shape` is as `_solve` unpacks it."""
    return _trial(device, dtype, *shape)


@cache
def _trial(device: torch.device, dtype: torch.dtype, *shape: int) -> str:
    if dtype not in TOLERANCE:
        return f"the Triton kernels do not take {dtype}"
    # The layer's own widths, so that the kernels tried are the ones that will run; a size for each row tile.
    for n_tokens in (13, 301):
        problem: tuple[Any, ...] = (device, dtype, n_tokens, *shape)
        try:
            results = _solve("triton", *problem)
        except Exception as error:  # Triton, the C compiler and the driver each raise their own kinds.
            return f"the Triton kernels do not build: {first_line(error)}"
        for name, result, expected in zip(RESULTS, results, _solve("portable", *problem), strict=True):
            gap = float((result.float() - expected.float()).norm() / expected.float().norm())
            if not gap <= TOLERANCE[dtype]:
                return f"the Triton kernels do not agree with the portable path: the {name} is off by {gap:.1e}"
    return ""


def _solve(backend: str, device: torch.device, dtype: torch.dtype, n_tokens: int, *shape: int) -> tuple[Tensor, ...]:
    """The RESULTS of a seeded problem with an empty expert and dropped assignments."""
    generator = torch.Generator(device).manual_seed(0)

    def normal(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device, dtype=torch.float32)

    # The first forward pass may come inside any of the caller's modes, activation checkpointing included.
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.autocast(device.type, enabled=False),
        torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach),
    ):
        d_model, d_hidden, d_expert, d_out, n_experts, top_k = shape
        x, scores = normal(n_tokens, d_model).to(dtype), normal(n_tokens, n_experts)
        # Beside the layer's own weights, many large experts might not fit in memory.
        n_used = min(n_experts, top_k + 2)
        scores[:, n_used:] = -100
        scores[:, 0] -= 50 * (n_used > max(2, top_k))
        gate_up, down = (
            normal(n_used, d_hidden, d_model) * d_model**-0.5,
            normal(n_used, d_out, d_expert) * d_expert**-0.5,
        )
        leaves = [tensor.requires_grad_() for tensor in (x, scores, gate_up, down)]
        factor, chooser = 0.9 * n_experts / n_used, choose_in_triton if backend == "triton" else choose
        routing = route(scores, top_k, factor, sigmoid=n_experts == 1, choose=chooser)
        y = grouped_experts(x, routing._replace(filled=routing.filled[:n_used]), gate_up, down, backend)
        return y.detach(), *torch.autograd.grad(y, leaves, normal(n_tokens, d_out).to(dtype))
