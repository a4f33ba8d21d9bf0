"""The training loop, as an iterator over its steps."""

import math
from collections.abc import Iterator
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
from moelm.train.folder import append_log, rewind_log, thin
from moelm.train.plan import last_step
from moelm.train.recipe import schedule
from moelm.train.step import TrainStep

MAX_FAILURES = 25  # Steps in a row without a finite gradient. An fp16 run needs a few to find its loss scale.


class Update(NamedTuple):
    step: int
    done: float
    """The share of the run that is over."""
    record: dict[str, Any] | None
    """The log's new line, on the steps that write one."""


class Trainer:
    def __init__(self, train_step: TrainStep, data: TokenData, folder: Path, resumed: Checkpoint | None = None) -> None:
        self.train_step, self.data, self.folder = train_step, data, folder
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

    @property
    def done(self) -> float:
        minutes = self.settings.train.minutes
        return min(1.0, max(self.step / (self.last_step or math.inf), self.seconds / 60 / (minutes or math.inf)))

    def stop(self) -> None:
        """Save and end after the current step. It is safe to call from a signal handler."""
        self._stopping = True

    def __iter__(self) -> Iterator[Update]:
        train = self.settings.train
        rewind_log(self.folder, self.step)
        ticked = since = perf_counter()
        ending = self.done >= 1
        while not ending:
            steady, lr_factor = self.train_step.warm, schedule(train, self.step, self.done)
            self.train_step(self._batches[self.step], lr_factor)
            self.step += 1
            before, ticked = ticked, perf_counter()
            self.seconds += (ticked - before) * steady

            ending = self.done >= 1 or self._stopping
            evaluating = self.done >= 1 or self.step % train.eval_every == 0
            saving = ending or self.step % train.save_every == 0
            if not (evaluating or saving or not steady or self.step % train.log_every == 0):
                yield Update(self.step, self.done, None)
                continue
            metrics = self.train_step.take_metrics()
            self.record = self._timing(perf_counter() - since, steady) | {"lr_factor": lr_factor} | metrics
            if evaluating:
                self.record |= self._evaluate()
            self._require_health()
            append_log(self.folder, self.record)
            # Weights whose last gradient was not finite may be past saving, and must not push out good ones.
            if saving and (ending or not self.train_step.optimizer.state["failures"]):
                self._save()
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
        """On a fixed sample of the held-out documents, and on all of them at the end."""
        if not self.data.n_tokens("val"):
            return {}
        documents = self.data.documents("val", None if self.done >= 1 else self.settings.train.eval_tokens)
        self.model.eval()
        try:
            # The windows' shapes vary, and each would be compiled anew.
            with self.train_step.autocast(), torch.compiler.set_stance("force_eager"):
                figures = evaluate(self.model, documents, self.data.tokenizer.end_of_text)
        finally:
            self.model.train()
        return {f"val_{name}": value for name, value in figures.items()}

    def _require_health(self) -> None:
        if self.train_step.optimizer.state["failures"] >= MAX_FAILURES or not math.isfinite(
            self.record.get("val_loss", 0)
        ):
            saved = f"; the last good checkpoint is {self.checkpoint}" if self.checkpoint else ""
            raise MoelmError(
                f"training diverged: the loss is not finite at step {self.step}; lower the learning rates{saved}"
            )

    def _save(self) -> None:
        training = {
            "record": self.record,
            "data": self.data.fingerprint,
            "dtype": DTYPE_NAMES[self.train_step.dtype],
            "hardware": processor(self.model.device),
        }
        folder = step_folder(self.folder, self.step)
        save_checkpoint(folder, self.model, self.data.tokenizer, training, self.train_step.optimizer.state)
        self.checkpoint = folder
        thin(self.folder, self.settings.train.keep_checkpoints)
