"""The mixture-of-experts layer."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from moelm.errors import MoelmError, suggest
from moelm.moe.grouped import grouped_experts
from moelm.moe.loop import loop_experts, swiglu
from moelm.moe.routing import Routing, route

BACKENDS = ("auto", "triton", "portable", "loop")


class Backend(NamedTuple):
    name: str
    reason: str


class MoE(nn.Module):
    """A softmax router over stacked SwiGLU experts, in place of an MLP.

    In training each expert keeps at most ceil(capacity_factor x top_k x tokens / n_experts) assignments, and the rest
    contribute nothing. With `capacity_factor=None`, and always in evaluation mode, nothing is dropped.
    """

    def __init__(
        self,
        d_model: int,
        d_expert: int,
        n_experts: int = 8,
        top_k: int = 2,
        capacity_factor: float | None = 1.25,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        for name, size in {"d_model": d_model, "d_expert": d_expert, "n_experts": n_experts, "top_k": top_k}.items():
            if size < 1:
                raise MoelmError(f"{name} must be at least 1, not {size}")
        if top_k > n_experts:
            raise MoelmError(f"top_k ({top_k}) cannot exceed n_experts ({n_experts})")
        if capacity_factor is not None and not capacity_factor > 0:
            raise MoelmError(f"capacity_factor must be positive, or None for dropless, not {capacity_factor}")
        if backend not in BACKENDS:
            raise MoelmError(f"unknown backend {backend!r}; {suggest(backend, BACKENDS)}")
        self.d_model, self.d_expert, self.n_experts, self.top_k = d_model, d_expert, n_experts, top_k
        self.capacity_factor, self.backend = capacity_factor, backend
        self.router = nn.Parameter(torch.empty(n_experts, d_model))
        self.gate_up = nn.Parameter(torch.empty(n_experts, 2 * d_expert, d_model))
        self.down = nn.Parameter(torch.empty(n_experts, d_model, d_expert))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Start each matrix as nn.Linear would."""
        for matrix in (self.router, self.gate_up, self.down):
            bound = matrix.shape[-1] ** -0.5
            nn.init.uniform_(matrix, -bound, bound)

    def forward(self, x: Tensor, mask: Tensor | None = None) -> tuple[Tensor, Routing]:
        """x is [..., D] and mask [...]. A token whose mask is false gives zeros and is counted nowhere."""
        if x.shape[-1] != self.d_model:
            raise MoelmError(f"the input's last dimension is {x.shape[-1]}, but d_model is {self.d_model}")
        tokens, device = x.reshape(-1, self.d_model), x.device.type
        if mask is not None:
            if mask.shape != x.shape[:-1]:
                raise MoelmError(f"the mask's shape is {tuple(mask.shape)}, but the tokens' is {tuple(x.shape[:-1])}")
            mask = mask.reshape(-1).bool()
            tokens = tokens.where(mask[:, None], 0)  # Padding may hold NaN, which would reach the router's gradient.
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype

        with torch.autocast(device, enabled=False):
            precise = torch.promote_types(x.dtype, torch.float32)
            scores = F.linear(tokens.to(precise), self.router.to(precise))
            routing = route(scores, self.top_k, self.capacity_factor if self.training else None, mask)
            y = self._experts(tokens.to(dtype), routing)
        return y.view(x.shape), routing

    def choose_backend(self, device: torch.device, dtype: torch.dtype) -> Backend:
        """The backend that runs the experts on this device in this dtype, and why."""
        if self.backend in ("portable", "loop"):
            return Backend(self.backend, "asked for by name")
        if self.backend == "auto":
            if self.n_experts == 1:
                return Backend("dense", "a single expert is a plain MLP")
            if device.type != "cuda" or torch.version.hip:
                return Backend("portable", "the Triton kernels are for NVIDIA GPUs")
        from moelm.moe.check import kernel_fault  # It imports torch's compiler, which takes seconds.

        fault = kernel_fault(device, dtype, self.d_model, self.d_expert, self.top_k)
        if fault and self.backend == "triton":
            raise MoelmError(f"backend triton was asked for, but {fault}")
        return Backend("portable", fault) if fault else Backend("triton", "checked against the portable path")

    def _experts(self, x: Tensor, routing: Routing) -> Tensor:
        backend = self.choose_backend(x.device, x.dtype).name
        if backend == "loop" or not x.shape[0]:
            return loop_experts(x, routing, self.gate_up, self.down)
        if backend == "dense":
            return swiglu(x, self.gate_up.squeeze(0), self.down.squeeze(0)) * (routing.weights * routing.kept).to(
                x.dtype
            )
        return grouped_experts(x, routing, self.gate_up, self.down, backend)

    def extra_repr(self) -> str:
        names = ("d_model", "d_expert", "n_experts", "top_k", "capacity_factor", "backend")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)
