"""The specification: what the experts compute, one at a time. Every other backend is tested against it."""

import torch
from torch import Tensor
from torch.nn import functional as F

from moelm.moe.routing import Routing


def expert(x: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """One expert on x [T, D], with down [D, F]. SwiGLU's gate_up is [2F, D], the gate's rows first; GELU's, [F, D]."""
    hidden = F.linear(x, gate_up.to(x.dtype))
    if len(gate_up) == down.shape[1]:
        return F.linear(F.gelu(hidden), down.to(x.dtype))
    gate, up = hidden.chunk(2, dim=-1)
    return F.linear(F.silu(gate) * up, down.to(x.dtype))


def loop_experts(x: Tensor, routing: Routing, gate_up: Tensor, down: Tensor) -> Tensor:
    """Each token's output is the weighted sum of the experts that kept it."""
    y = routing.weights.new_zeros(len(x), down.shape[1])
    for number, matrices in enumerate(zip(gate_up, down, strict=True)):
        tokens, choices = torch.where((routing.experts == number) & routing.kept)
        y = y.index_add(0, tokens, routing.weights[tokens, choices, None] * expert(x[tokens], *matrices))
    return y.to(x.dtype)


def dense_experts(x: Tensor, routing: Routing, gate_up: Tensor, down: Tensor) -> Tensor:
    """A single expert is a plain MLP."""
    return expert(x, gate_up.squeeze(0), down.squeeze(0)) * (routing.weights * routing.kept).to(x.dtype)
