"""The specification: what the experts compute, one at a time. Every other backend is tested against it."""

import torch
from torch import Tensor
from torch.nn import functional as F

from moelm.moe.routing import Routing


def swiglu(x: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """One expert: x [T, D], gate_up [2F, D] with the gate's rows first, down [D, F]."""
    gate, up = F.linear(x, gate_up.to(x.dtype)).chunk(2, dim=-1)
    return F.linear(F.silu(gate) * up, down.to(x.dtype))


def loop_experts(x: Tensor, routing: Routing, gate_up: Tensor, down: Tensor) -> Tensor:
    """Each token's output is the weighted sum of the experts that kept it."""
    y = torch.zeros_like(x, dtype=routing.weights.dtype)
    for expert, matrices in enumerate(zip(gate_up, down, strict=True)):
        tokens, choices = torch.where((routing.experts == expert) & routing.kept)
        y = y.index_add(0, tokens, routing.weights[tokens, choices, None] * swiglu(x[tokens], *matrices))
    return y.to(x.dtype)
