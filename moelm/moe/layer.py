"""The mixture-of-experts layer."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from moelm.errors import MoelmError
from moelm.moe.grouped import choose_in_triton, grouped_experts
from moelm.moe.loop import dense_experts, expert, loop_experts
from moelm.moe.routing import Routing, choose, hashed, route
from moelm.moe.steering import Steer
from moelm.variants import Activation, BackendName, Balance, Overflow, RouterName, Scoring, check_variant, renormalizes

Experts = Callable[[Tensor, Routing, Tensor, Tensor], Tensor]
"""A backend: from x, the routing, gate_up and down to y."""


class Backend(NamedTuple):
    name: str
    reason: str


class MoE(nn.Module):
    """A router over stacked experts, in place of an MLP. The defaults are Mixtral's; docs/moe.md has the options.

    In training each expert keeps at most ceil(capacity_factor x top_k x tokens / n_experts) assignments, and the rest
    contribute nothing. With `capacity_factor=None`, and always in evaluation mode, nothing is dropped.
    """

    router: nn.Parameter | nn.Module | None
    selection_bias: Tensor | None

    def __init__(
        self,
        d_model: int,
        d_expert: int,
        n_experts: int = 8,
        top_k: int = 2,
        capacity_factor: float | None = 1.25,
        backend: BackendName = "auto",
        *,
        router: RouterName | nn.Module = "learned",
        scoring: Scoring = "softmax",
        renormalize: bool | None = None,
        noise: float = 0.0,
        overflow: Overflow = "drop",
        balance: Balance = "loss",
        activation: Activation = "swiglu",
        d_shared: int = 0,
        d_out: int | None = None,
    ) -> None:
        check_variant(locals() | {"router": "learned" if isinstance(router, nn.Module) else router})
        super().__init__()
        self.d_model, self.d_expert, self.n_experts, self.top_k = d_model, d_expert, n_experts, top_k
        self.d_shared, self.d_out = d_shared, d_model if d_out is None else d_out
        self.capacity_factor, self.backend, self.activation = capacity_factor, backend, activation
        self.scoring, self.noise, self.overflow = scoring, noise, overflow
        self.renormalize = renormalizes(renormalize, top_k, router)
        for name, least in {"d_model": 1, "d_expert": 1, "top_k": 1, "d_out": 1, "d_shared": 0, "noise": 0}.items():
            if not getattr(self, name) >= least:
                raise MoelmError(f"{name} must be at least {least}, not {getattr(self, name)}")
        if capacity_factor is not None and not capacity_factor > 0:
            raise MoelmError(f"capacity_factor must be positive, or None for dropless, not {capacity_factor}")

        def matrix(*shape: int) -> nn.Parameter:
            return nn.Parameter(torch.empty(shape))

        parts = 2 if activation == "swiglu" else 1
        self.router = (
            router if isinstance(router, nn.Module) else None if router == "hash" else matrix(n_experts, d_model)
        )
        self.gate_up, self.down = matrix(n_experts, parts * d_expert, d_model), matrix(n_experts, self.d_out, d_expert)
        if d_shared:
            self.shared_router = matrix(1, d_model)
            self.shared_gate_up, self.shared_down = matrix(parts * d_shared, d_model), matrix(self.d_out, d_shared)
        self.register_buffer("selection_bias", torch.zeros(n_experts) if balance == "bias" else None)
        self.around_experts: Callable[[Experts, Tensor, Routing, Tensor, Tensor], Tensor] | None = None
        """If set, it is called with the backend and its arguments, in the backend's place."""
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Start each matrix as nn.Linear would."""
        for matrix in self.parameters(recurse=False):
            bound = matrix.shape[-1] ** -0.5
            nn.init.uniform_(matrix, -bound, bound)

    def forward(
        self, x: Tensor, mask: Tensor | None = None, token_ids: Tensor | None = None, steer: Steer | None = None
    ) -> tuple[Tensor, Routing]:
        """x is [..., D]; mask and token_ids are [...]. A masked token gives zeros and is counted nowhere."""
        if x.shape[-1] != self.d_model:
            raise MoelmError(f"the input's last dimension is {x.shape[-1]}, but d_model is {self.d_model}")
        for name, given in {"mask": mask, "token_ids": token_ids}.items():
            if given is not None and given.shape != x.shape[:-1]:
                raise MoelmError(f"{name} has the shape {tuple(given.shape)}, but the tokens {tuple(x.shape[:-1])}")
        tokens, device = x.reshape(-1, self.d_model), x.device.type
        if mask is not None:
            mask = mask.reshape(-1).bool()
            tokens = tokens.where(mask[:, None], 0)  # Padding may hold NaN, which would reach the router's gradient.
        dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
        backend = self.choose_backend(x.device, dtype).name

        with torch.autocast(device, enabled=False):
            routing = self._route(tokens, mask, token_ids, steer, backend)
            tokens, experts = tokens.to(dtype), partial(_experts, backend)
            if self.around_experts:
                experts = partial(self.around_experts, experts)
            y = experts(tokens, routing, self.gate_up, self.down)
            if self.d_shared:
                gate = _scores(tokens, self.shared_router).sigmoid().to(dtype)
                y = y + gate * expert(tokens, self.shared_gate_up, self.shared_down)
        return y.view(*x.shape[:-1], self.d_out), routing

    @torch.no_grad()
    def update_bias(self, demand: Tensor, rate: float | Tensor = 0.001) -> None:
        """With balance="bias", call it once per optimizer step, with the sum of that step's `routing.demand`."""
        if self.selection_bias is None:
            raise MoelmError('the layer has no selection bias; build it with balance="bias"')
        self.selection_bias += rate * (demand.sum() - demand * self.n_experts).sign()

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

        shape = self.d_model, self.gate_up.shape[1], self.d_expert, self.d_out, self.n_experts, self.top_k
        fault = kernel_fault(device, dtype, *shape)
        if fault and self.backend == "triton":
            raise MoelmError(f"backend triton was asked for, but {fault}")
        return Backend("portable", fault) if fault else Backend("triton", "checked against the portable path")

    def _route(
        self, x: Tensor, mask: Tensor | None, token_ids: Tensor | None, steer: Steer | None, backend: str
    ) -> Routing:
        bias, precise = self.selection_bias, torch.promote_types(x.dtype, torch.float32)
        if self.router is None:
            if token_ids is None:
                raise MoelmError("hash routing needs the tokens' ids: call the layer with token_ids=")
            # Equal scores give equal weights, and leave the whole choice to the bias.
            scores, bias = (
                x.new_zeros(len(x), self.n_experts, dtype=precise),
                hashed(token_ids.flatten(), self.n_experts),
            )
        elif isinstance(self.router, nn.Module):
            scores = self.router(x.to(next(self.router.parameters(), x).dtype)).to(precise)
            if scores.shape != (len(x), self.n_experts):
                raise MoelmError(f"the router gave {tuple(scores.shape)}, not scores of shape {len(x), self.n_experts}")
        else:
            scores = _scores(x, self.router)
        if self.noise and self.training:
            scores = scores + self.noise * torch.randn_like(scores)
        if steer:
            scores, push = steer(scores)
            bias = push if bias is None else bias + push
        return route(
            scores,
            self.top_k,
            self.capacity_factor if self.training else None,
            mask,
            sigmoid=self.scoring == "sigmoid",
            renormalize=self.renormalize,
            bias=bias,
            backup=self.overflow == "backup",
            choose=choose_in_triton if backend == "triton" and len(x) else choose,
        )

    def _apply(self, fn: Any, recurse: bool = True) -> Self:
        """The selection bias stays in fp32 when the layer is cast: its steps are too small for 16 bits."""
        bias = self.selection_bias
        super()._apply(fn, recurse)
        if bias is not None and self.selection_bias is not None and self.selection_bias.dtype != bias.dtype:
            self.selection_bias = bias.to(self.selection_bias.device)
        return self

    def extra_repr(self) -> str:
        names = ("d_model", "d_expert", "n_experts", "top_k", "capacity_factor", "backend")
        return ", ".join(f"{name}={getattr(self, name)}" for name in names)


def _scores(x: Tensor, router: Tensor) -> Tensor:
    precise = torch.promote_types(x.dtype, torch.float32)
    return F.linear(x.to(precise), router.to(precise))


def _experts(backend: str, x: Tensor, routing: Routing, gate_up: Tensor, down: Tensor) -> Tensor:
    if backend == "loop" or not x.shape[0]:
        return loop_experts(x, routing, gate_up, down)
    if backend == "dense":
        return dense_experts(x, routing, gate_up, down)
    return grouped_experts(x, routing, gate_up, down, backend)
