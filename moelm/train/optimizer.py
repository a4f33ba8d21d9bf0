"""Clipping, loss scaling, Muon and AdamW. All state is in tensors, and no decision is taken on the host."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import get_total_norm
from torch.optim.adamw import adamw

from moelm.model import Transformer
from moelm.parallel import fill, is_sharded, local, whole
from moelm.train.muon import muon_step
from moelm.train.recipe import Role, learning_rates, muon_factor, muon_roles, role

BETAS = (0.8, 0.95)
LOSS_SCALE_DOUBLING = 1000  # Steps without an overflow in which the fp16 loss scale doubles.


class Optimizer:
    def __init__(
        self, model: Transformer, dtype: torch.dtype, norm: Callable[[list[Tensor]], Tensor] = get_total_norm
    ) -> None:
        self._settings, self._dtype, self._norm = model.settings.train, dtype, norm
        self._parameters = dict(model.named_parameters())
        self._rates = learning_rates(model.settings)
        self._under_muon = muon_roles(model.settings)
        self.muon_step: Callable[..., None] = muon_step
        self.lr_factor = torch.ones((), device=model.device)
        self.state = {
            "loss_scale": torch.ones_like(self.lr_factor),
            "failures": torch.zeros_like(self.lr_factor),  # Steps in a row whose gradient was not finite.
        }
        for name, parameter in self._parameters.items():
            self.state[f"{name}.momentum"] = torch.zeros_like(parameter)
            if role(name) not in self._under_muon:
                self.state[f"{name}.variance"] = torch.zeros_like(parameter)
                self.state[f"{name}.step"] = torch.zeros_like(self.lr_factor)
            elif role(name) == "head":
                self.state[f"{name}.variance"] = torch.zeros(len(parameter), 1, device=model.device)
        self.reset_loss_scale()

    def reset_loss_scale(self) -> None:
        self.state["loss_scale"].fill_(2**14 if self._dtype == torch.float16 else 1)

    @torch.no_grad()
    def step(self) -> Tensor:
        """Apply the gradients of loss x loss_scale, unless one is not finite. Returns their unscaled norm."""
        scale, clip = self.state["loss_scale"], self._settings.grad_clip
        gradients: dict[str, Any] = {name: parameter.grad for name, parameter in self._parameters.items()}
        norm = self._norm(list(gradients.values())) / scale
        finite = norm.isfinite()
        # Unscaling and clipping are one division, which each update does as it reads its gradient.
        divisor = (scale * (norm / clip).clamp(min=1) if clip else scale).where(finite, torch.nan)
        for kind, rate in self._rates.items():
            self._update(kind, gradients, self.lr_factor * rate, divisor)
        self.state["failures"].add_(1).mul_(~finite)
        if self._dtype == torch.float16:
            scale.mul_(torch.where(finite, 2 ** (1 / LOSS_SCALE_DOUBLING), 0.5))
        for parameter in self._parameters.values():
            parameter.grad = None
        return norm

    def _update(self, kind: Role, gradients: dict[str, Tensor], lr: Tensor, divisor: Tensor) -> None:
        names = [name for name in self._parameters if role(name) == kind]
        weights = [self._parameters[name].detach() for name in names]
        grads, momenta = [gradients[name] for name in names], [self.state[f"{name}.momentum"] for name in names]
        decay = self._settings.weight_decay if kind == "matrix" else 0.0
        if kind in self._under_muon:
            for name, *tensors in zip(names, weights, grads, momenta, strict=True):
                # Ranks divide a stack between its matrices, but a lone matrix by rows, and Muon needs it whole.
                gathered = tensors[0].ndim == 2 and is_sharded(tensors[0])
                weight, gradient, momentum = map(whole if gathered else local, tensors)
                variance, rate = self.state.get(f"{name}.variance"), lr * muon_factor(name)
                self.muon_step(weight, gradient, momentum, variance, rate, decay, divisor, self._dtype)
                if gathered:
                    fill(tensors[0], weight)
                    fill(tensors[2], momentum)
            return
        if not names:
            return
        weights, grads, momenta = (list(map(local, tensors)) for tensors in (weights, grads, momenta))
        scaling: dict[str, Any] = {"grad_scale": divisor, "found_inf": divisor.isnan().float()}
        if divisor.device.type not in ("cpu", "cuda"):  # Only these two are known to honour the arguments above.
            if divisor.isnan():
                return
            grads, scaling = [gradient / divisor for gradient in grads], {}
        variances, steps = ([local(self.state[f"{name}.{key}"]) for name in names] for key in ("variance", "step"))
        adamw(
            weights, grads, momenta, variances, [], steps, fused=True, **scaling,
            lr=lr, beta1=BETAS[0], beta2=BETAS[1], weight_decay=decay, eps=1e-10, amsgrad=False, maximize=False,
        )  # fmt: skip
