"""The training loop, as an iterator over its steps."""

import math
from collections import deque
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from time import perf_counter
from typing import Any, NamedTuple

import torch

from moelm.checkpoint import Checkpoint, save_checkpoint, step_folder
from moelm.config import differences
from moelm.data.store import TokenData
from moelm.errors import MoelmError
from moelm.evaluate import evaluate
from moelm.hardware import DTYPE_NAMES, processor
from moelm.parallel import whole
from moelm.train.folder import append_log, best_checkpoint, rewind_log, thin
from moelm.train.plan import last_step
from moelm.train.recipe import schedule
from moelm.train.step import TrainStep

MAX_FAILURES = 25  # Steps in a row without a finite gradient. An fp16 run needs a few to find its loss scale.
SNAPSHOTS = (0.01, 0.03, 0.1, 0.3)  # Shares of the run at which the weights are kept, for the saturation figure.
FIRST_SNAPSHOT = 10
OVERFITTED = 0.02  # Nats per token above the best checkpoint.


class Update(NamedTuple):
    step: int
    done: float
    """The share of the run that is over."""
    record: dict[str, Any] | None
    """The log's new line, on the steps that write one."""


class Trainer:
    def __init__(
        self, train_step: TrainStep, data: TokenData, folder: Path, resumed: Checkpoint | None, origin: str | None
    ) -> None:
        self.train_step, self.data, self.folder, self._origin = train_step, data, folder, origin
        self.world = train_step.world
        self.model, self.settings = train_step.model, train_step.model.settings
        train = self.settings.train
        self._batches = data.batches(train.batch_size, train.seq_len, train.seed)
        self.last_step = last_step(self.settings, data.n_tokens("train"))
        self.changes = list(differences(resumed.settings, self.settings).values()) if resumed else []
        self.checkpoint = resumed.folder if resumed else None
        self.record: dict[str, Any] = resumed.training["record"] if resumed else {"step": 0, "seconds": 0.0}
        self.step: int = self.record["step"]
        self.seconds: float = self.record["seconds"]
        """On the run's clock, which leaves out the first steps of each process: they compile."""
        self._steady_steps, self._steady_seconds = 0, 0.0
        self._stopping = False
        best = best_checkpoint(folder)
        self._best_loss: float = best.training["record"]["val_sample_loss"] if best else math.inf

    @property
    def passes(self) -> float:
        return self.step * self.settings.train.tokens_per_step / self.data.n_tokens("train")

    @property
    def overfitted(self) -> bool:
        """Whether an earlier checkpoint is clearly better on held-out text."""
        return self.record.get("val_sample_loss", 0) > self._best_loss + OVERFITTED

    @property
    def done(self) -> float:
        minutes = self.settings.train.minutes
        return min(1.0, max(self.step / (self.last_step or math.inf), self.seconds / 60 / (minutes or math.inf)))

    def stop(self) -> None:
        """Save and end after the current step. It is safe to call from a signal handler."""
        self._stopping = True

    def __iter__(self) -> Iterator[Update]:
        train = self.settings.train
        self.world.first(lambda: rewind_log(self.folder, self.step))
        ticked = since = perf_counter()
        ending = self.done >= 1
        while not ending:
            steady, was_done = self.train_step.warm, self.done
            lr_factor = schedule(train, self.step, was_done)
            self.train_step(self._batches[self.step], lr_factor, self.step)
            self.step += 1
            before, ticked = ticked, perf_counter()
            self.seconds, stopping = self.world.largest(self.seconds + (ticked - before) * steady, self._stopping)

            ending = self.done >= 1 or bool(stopping)
            # Only a run that repeats its text can overfit. It is watched at every tenth, and its best is saved.
            watching = self.passes > 1 and int(10 * self.done) > int(10 * was_done)
            evaluating = self.done >= 1 or watching or self.step % train.eval_every == 0
            snapshot = self.step >= FIRST_SNAPSHOT and any(was_done < share <= self.done for share in SNAPSHOTS)
            saving = ending or snapshot or self.step % train.save_every == 0
            if not (evaluating or saving or not steady or self.step % train.log_every == 0):
                yield Update(self.step, self.done, None)
                continue
            metrics = self.train_step.take_metrics()
            self.record = self._timing(perf_counter() - since, steady) | {"lr_factor": lr_factor} | metrics
            if evaluating:
                self.record |= self._evaluate()
            self._require_health()
            self.world.first(lambda: append_log(self.folder, self.record))
            saving |= self.passes > 1 and self.record.get("val_sample_loss", math.inf) < self._best_loss
            # Weights whose last gradient was not finite may be past saving, and must not push out good ones.
            if saving and (ending or not self.train_step.optimizer.state["failures"]):
                self._save(snapshot)
            yield Update(self.step, self.done, self.record)
            since = perf_counter()

    def _timing(self, seconds: float, steady: bool) -> dict[str, Any]:
        """The start of a record, for the steps since the last one, which took `seconds`."""
        n_steps, per_step = self.step - self.record["step"], self.settings.train.tokens_per_step
        if steady:
            self._steady_steps += n_steps
            self._steady_seconds += seconds
            n_steps, seconds = self._steady_steps, self._steady_seconds
        minutes = self.settings.train.minutes or math.inf
        left = min(((self.last_step or math.inf) - self.step) * seconds / n_steps, 60 * minutes - self.seconds)
        return {
            "step": self.step,
            "tokens": self.step * per_step,
            "seconds": self.seconds,
            "seconds_left": max(0, left) if steady else None,
            "tokens_per_second": n_steps * per_step / seconds,
        }

    def _evaluate(self) -> dict[str, Any]:
        """On a fixed sample of the held-out documents, and on all of them at the end. Every rank does all of it."""
        n_tokens, n_sampled = self.data.n_tokens("val"), self.settings.train.eval_tokens
        if not n_tokens:
            return {}

        def score(max_tokens: int | None) -> dict[str, Any]:
            # The windows' shapes vary, and each would be compiled anew.
            with self.train_step.autocast(), torch.compiler.set_stance("force_eager"):
                return evaluate(self.model, self.data.documents("val", max_tokens), self.data.tokenizer)

        self.model.eval()
        try:
            sample = score(n_sampled)
            figures = score(None) if self.done >= 1 and n_tokens >= n_sampled else sample
        finally:
            self.model.train()
            self.train_step.spread.reshard()
        return {f"val_{name}": value for name, value in figures.items()} | {"val_sample_loss": sample["loss"]}

    def _require_health(self) -> None:
        weights_norm = self.train_step.spread.norm([parameter.detach() for parameter in self.model.parameters()])
        finite = math.isfinite(float(weights_norm) + self.record.get("val_loss", 0))
        if not finite or self.train_step.optimizer.state["failures"] >= MAX_FAILURES:
            saved = f"; the last good checkpoint is {self.checkpoint}" if self.checkpoint else ""
            raise MoelmError(
                f"training diverged: the loss is not finite at step {self.step}; lower the learning rates{saved}"
            )

    def _save(self, snapshot: bool) -> None:
        training = {
            "record": self.record,
            "snapshot": snapshot,
            "data": self.data.fingerprint,
            "dtype": DTYPE_NAMES[self.train_step.dtype],
            "hardware": processor(self.model.device),
            "ranks": self.world.size,
        }
        folder = step_folder(self.folder, self.step)
        weights, state = (
            ((name, whole(tensor)) for name, tensor in tensors.items())
            for tensors in (self.model.state_dict(), self.train_step.optimizer.state)
        )
        if self.world.rank == 0:
            save_checkpoint(folder, self.settings, weights, self.data.tokenizer, self._origin, training, state)
        deque(chain(weights, state), maxlen=0)  # The other ranks send their parts.
        self.world.first(lambda: thin(self.folder, self.settings.train.keep_checkpoints))
        self.checkpoint, self._best_loss = folder, min(self._best_loss, self.record.get("val_sample_loss", math.inf))
