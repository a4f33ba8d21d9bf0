"""One optimizer step: micro-batches, mixed precision, torch.compile and the CUDA graph."""

import gc
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from moelm.errors import first_line
from moelm.graphs import Graphed
from moelm.model import Transformer
from moelm.parallel import Spread, World
from moelm.train.loss import losses
from moelm.train.optimizer import Optimizer


class TrainStep:
    """Call it with a batch to train on it. Nothing waits for the device until `take_metrics`."""

    def __init__(self, model: Transformer, dtype: torch.dtype, spread: Spread | None = None) -> None:
        settings, device = model.settings, model.device
        if device.type == "cuda":
            gc.collect()  # An earlier step and its graph refer to each other, and hold their memory until then.
        self.spread = spread or Spread(model, World(device))
        self.model, self.dtype, self.world = model, dtype, self.spread.world
        self.optimizer = Optimizer(model, dtype, self.spread.norm)
        self.backend = model.moe_layers[0].choose_backend(device, dtype)
        # The other backends, and the exchange of rows, read sizes on the host, which a graph cannot hold.
        self.graphed = (
            settings.train.cuda_graph
            and device.type == "cuda"
            and self.backend.name in ("triton", "dense")
            and self.world.size == 1
        )
        self._run = Graphed(self._step, device, self.graphed)
        self._losses: Callable[..., Tensor] = losses
        self.compile_fault = _compile_fault(device) if settings.train.compile else ""
        self.compiled = bool(settings.train.compile) and not self.compile_fault
        if self.compiled:
            self._compile()

        train, moe = settings.train, settings.moe
        self._batch = torch.zeros(
            train.batch_size // self.world.size, train.seq_len + 1, dtype=torch.long, device=device
        )
        self._micro_batches = self._batch.split(train.micro_batch_size or train.batch_size)
        share = self.spread.loss_share / len(self._micro_batches)
        self._loss_weights = torch.tensor([1, moe.balance_weight, moe.z_loss_weight], device=device) * share
        self._sums = torch.zeros(4, device=device)  # The three losses and the gradient's norm, over finite steps.
        self._finite_steps = torch.zeros((), dtype=torch.long, device=device)
        self._counts = torch.zeros(2, len(model.blocks), moe.n_experts, dtype=torch.long, device=device)
        self._calls_reported = 0

    @property
    def warm(self) -> bool:
        """Whether compiling and capturing are over."""
        return self._run.warm

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.model.device.type, self.dtype, self.dtype != torch.float32, cache_enabled=False)

    def __call__(self, batch: np.ndarray, lr_factor: float, number: int = 0) -> None:
        """`batch` is that of all ranks. The routers' noise, if any, is a function of the seed and the step's number."""
        source, device = torch.from_numpy(batch).chunk(self.world.size)[self.world.rank], self.model.device
        self._batch.copy_(source.pin_memory() if self._batch.is_cuda else source, non_blocking=self._batch.is_cuda)
        self.optimizer.lr_factor.fill_(lr_factor)
        noisy = self.model.settings.moe.noise > 0
        with torch.random.fork_rng([device] * (device.type == "cuda"), enabled=noisy):
            if noisy:
                seeds = np.random.SeedSequence([self.model.settings.train.seed, number, self.world.rank])
                torch.manual_seed(int(seeds.generate_state(1)[0]))
            self._run()

    def take_metrics(self) -> dict[str, Any]:
        """Means since the last call. The losses are None if every step since then was skipped."""
        n_steps, self._calls_reported = self._run.calls - self._calls_reported, self._run.calls
        n_finite, (demand, filled) = int(self._finite_steps), self._counts.cpu().double()
        sums = (self.world.sum(self._sums) / self.world.size).tolist()
        for accumulator in (self._sums, self._finite_steps, self._counts):
            accumulator.zero_()
        names = ("loss", "balance_loss", "z_loss", "grad_norm")
        return {name: total / n_finite if n_finite else None for name, total in zip(names, sums, strict=True)} | {
            "skipped_steps": n_steps - n_finite,
            "dropped_share": float(1 - filled.sum() / demand.sum()),
            "load": (demand / demand.sum(1, keepdim=True)).round(decimals=5).tolist(),
        }

    def _step(self) -> None:
        with _attention_order(self.model.device):
            parts, counts = (torch.stack(each) for each in zip(*map(self._backward, self._micro_batches), strict=True))
        self.spread.add_gradients()
        norm = self.optimizer.step()
        finite, counts, moe = norm.isfinite(), counts.sum(0), self.model.settings.moe
        if moe.balance == "bias":
            for layer, demand in zip(self.model.moe_layers, counts[0], strict=True):
                layer.update_bias(demand, moe.bias_rate * finite)
        self._sums += torch.cat([parts.mean(0), norm[None]]).where(finite, 0)
        self._finite_steps += finite
        self._counts += counts

    def _backward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Add a micro-batch's gradients. Returns its three losses, and all ranks' demand and filled [2, L, E]."""
        with self.autocast():
            hidden, routings = self.model.hidden_states(tokens[:, :-1])
        counts = torch.stack([r.demand for r in routings] + [r.filled for r in routings]).unflatten(0, (2, -1))
        routings = [r._replace(demand=demand) for r, demand in zip(routings, self.world.sum(counts)[0], strict=True)]
        parts = self._losses(hidden.to(self.dtype), self.model.head_weight, tokens[:, 1:].contiguous(), routings)
        parts.backward(self._loss_weights * self.optimizer.state["loss_scale"])
        return parts.detach(), counts

    def _compile(self) -> None:
        """Block by block: they all share one compiled program, so the wait does not grow with depth."""
        for block in self.model.blocks:
            block.compile(dynamic=False)
        if self.model.device.type == "cuda":  # On a CPU these two are all matrix products, and gain nothing.
            self._losses = torch.compile(losses, dynamic=False)
            self.optimizer.muon_step = torch.compile(self.optimizer.muon_step, dynamic=False)


def _attention_order(device: torch.device) -> AbstractContextManager[Any]:
    """cuDNN's attention is published as about twice as fast as the flash kernel from Hopper on, and slower before."""
    if device.type != "cuda" or torch.cuda.get_device_capability(device)[0] not in (9, 10):
        return nullcontext()
    order = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]
    return sdpa_kernel(order, set_priority=True)


def _compile_fault(device: torch.device) -> str:
    """Why torch.compile does not work here, as without a C++ compiler; empty if it does."""
    try:
        torch.compile(lambda x: x.sin() + 1, dynamic=False)(torch.zeros(64, device=device))
    except Exception as error:  # The compiler and the tools that it calls each raise their own kinds.
        return first_line(error)
    return ""
