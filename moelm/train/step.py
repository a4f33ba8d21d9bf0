"""One optimizer step: micro-batches, mixed precision, torch.compile and the CUDA graph."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from moelm.errors import first_line
from moelm.model import Transformer
from moelm.train.loss import losses
from moelm.train.optimizer import Optimizer

STEPS_BEFORE_CAPTURE = 2


class TrainStep:
    """Call it with a batch to train on it. Nothing waits for the device until `take_metrics`."""

    def __init__(self, model: Transformer, dtype: torch.dtype) -> None:
        settings, device = model.settings, model.device
        self.model, self.dtype, self.optimizer = model, dtype, Optimizer(model, dtype)
        self.backend = model.moe_layers[0].choose_backend(device, dtype)
        # The other backends read the segments' sizes on the host, which a graph cannot hold.
        self.graphed = settings.train.cuda_graph and device.type == "cuda" and self.backend.name in ("triton", "dense")
        self._losses: Callable[..., Tensor] = losses
        self.compile_fault = _compile_fault(device) if settings.train.compile else ""
        self.compiled = bool(settings.train.compile) and not self.compile_fault
        if self.compiled:
            self._compile()

        train, moe = settings.train, settings.moe
        self._batch = torch.zeros(train.batch_size, train.seq_len + 1, dtype=torch.long, device=device)
        self._micro_batches = self._batch.split(train.micro_batch_size or train.batch_size)
        self._loss_weights = torch.tensor([1, moe.aux_loss_weight, moe.z_loss_weight], device=device)
        self._sums = torch.zeros(4, device=device)  # The three losses and the gradient's norm, over finite steps.
        self._finite_steps = torch.zeros((), dtype=torch.long, device=device)
        self._counts = torch.zeros(2, len(model.blocks), moe.n_experts, dtype=torch.long, device=device)
        self._calls = self._calls_reported = 0
        self._graph: torch.cuda.CUDAGraph | None = None
        self._stream = torch.cuda.Stream(device) if self.graphed else None

    @property
    def warm(self) -> bool:
        """Whether compiling and capturing are over."""
        return self._calls > (STEPS_BEFORE_CAPTURE if self.graphed else 0)

    def autocast(self) -> AbstractContextManager[Any]:
        return torch.autocast(self.model.device.type, self.dtype, self.dtype != torch.float32, cache_enabled=False)

    def __call__(self, batch: np.ndarray, lr_factor: float) -> None:
        source = torch.from_numpy(batch)
        if self._batch.is_cuda:
            self._batch.copy_(source.pin_memory(), non_blocking=True)
        else:
            self._batch.copy_(source)
        self.optimizer.lr_factor.fill_(lr_factor)
        if self._stream is None:
            self._step()
        else:
            with torch.cuda.device(self.model.device):
                self._graphed_step(self._stream)
        self._calls += 1

    def take_metrics(self) -> dict[str, Any]:
        """Means since the last call. The losses are None if every step since then was skipped."""
        n_steps, self._calls_reported = self._calls - self._calls_reported, self._calls
        n_finite, (demand, filled) = int(self._finite_steps), self._counts.cpu().double()
        means = [total / n_finite if n_finite else None for total in self._sums.tolist()]
        for accumulator in (self._sums, self._finite_steps, self._counts):
            accumulator.zero_()
        return dict(zip(("loss", "balance_loss", "z_loss", "grad_norm"), means, strict=True)) | {
            "skipped_steps": n_steps - n_finite,
            "dropped_share": float(1 - filled.sum() / demand.sum()),
            "load": (demand / demand.sum(1, keepdim=True)).round(decimals=5).tolist(),
        }

    def accumulate_gradients(self) -> Tensor:
        """Forward and backward over the batch. Returns its three losses."""
        means = []
        for tokens in self._micro_batches:
            with self.autocast():
                hidden, routings = self.model.hidden_states(tokens[:, :-1])
            parts = self._losses(hidden.to(self.dtype), self.model.head.weight, tokens[:, 1:].contiguous(), routings)
            parts.backward(self._loss_weights * (self.optimizer.state["loss_scale"] / len(self._micro_batches)))
            means.append(parts.detach())
            self._counts[0] += torch.stack([routing.demand for routing in routings])
            self._counts[1] += torch.stack([routing.filled for routing in routings])
        return torch.stack(means).mean(0)

    def _step(self) -> None:
        parts = self.accumulate_gradients()
        norm = self.optimizer.step()
        self._sums += torch.cat([parts, norm[None]]).where(norm.isfinite(), 0)
        self._finite_steps += norm.isfinite()

    def _graphed_step(self, stream: torch.cuda.Stream) -> None:
        """The first steps run as usual, on the stream of the capture, so that all lazy set-up is done by then."""
        if self._calls < STEPS_BEFORE_CAPTURE:
            stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(stream):
                self._step()
            torch.cuda.current_stream().wait_stream(stream)
            return
        if self._graph is None:
            self._graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(self._graph, stream=stream):
                self._step()
        self._graph.replay()

    def _compile(self) -> None:
        """Block by block: they all share one compiled program, so the wait does not grow with depth."""
        for block in self.model.blocks:
            block.compile(dynamic=False)
        if self.model.device.type == "cuda":  # On a CPU these two are all matrix products, and gain nothing.
            self._losses = torch.compile(losses, dynamic=False)
            self.optimizer.muon_step = torch.compile(self.optimizer.muon_step, dynamic=False)


def _compile_fault(device: torch.device) -> str:
    """Why torch.compile does not work here, as without a C++ compiler; empty if it does."""
    try:
        torch.compile(lambda x: x.sin() + 1, dynamic=False)(torch.zeros(64, device=device))
    except Exception as error:  # The compiler and the tools that it calls each raise their own kinds.
        return first_line(error)
    return ""
