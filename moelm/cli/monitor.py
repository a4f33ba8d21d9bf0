"""Following a run: what it chose, then a live display in a terminal or plain lines elsewhere."""

import signal
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from time import monotonic
from typing import Any

from rich.columns import Columns
from rich.console import Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from moelm.cli.colours import load_bars
from moelm.cli.inspect import short
from moelm.cli.output import LINE_SECONDS, console, say
from moelm.config import measure
from moelm.hardware import DTYPE_NAMES, processor
from moelm.train import Trainer, Update
from moelm.train.board import logged


def follow(trainer: Trainer, tensorboard: bool = False) -> int:
    """Train to the end. Returns the number of the signal that stopped the run early, or 0."""
    updates = logged(trainer) if tensorboard and trainer.world.rank == 0 else iter(trainer)
    _introduce(trainer)
    screen, last_line = console(stderr=True), -float("inf")
    live = Live(console=screen, auto_refresh=False, transient=True, redirect_stdout=False)
    with _stop_on_signals(trainer) as received, live:
        refreshed = 0.0
        for update in updates:
            now, record = monotonic(), update.record
            if screen.is_terminal and "load" in trainer.record and now - refreshed > 0.25:
                live.update(_display(trainer, update), refresh=True)
                refreshed = now
            if record and "val_loss" in record:
                figures = f"{record['val_loss']:.4f}, {record['val_bits_per_byte']:.4f} bits per byte"
                say(f"{_status(trainer)}  held-out loss {figures}")
            elif record and not screen.is_terminal and now - last_line > LINE_SECONDS:
                say(_status(trainer))
                last_line = now
    return received[0] if received and trainer.done < 1 else 0


def _introduce(trainer: Trainer) -> None:
    settings, step, world = trainer.settings, trainer.train_step, trainer.world
    size, train, n_tokens = measure(settings), settings.train, trainer.data.n_tokens("train")
    say(f"model    {short(size.total_parameters)} parameters, {short(size.active_parameters)} active")
    say(f"data     {n_tokens:,} training tokens, a vocabulary of {trainer.data.tokenizer.size:,}")
    if not trainer.data.n_tokens("val"):
        say("         none of it is held out, so there will be no held-out loss")
    lengths = [f"{train.minutes:g} minutes"] if train.minutes else []
    if trainer.last_step:
        passes = trainer.last_step * train.tokens_per_step / n_tokens
        lengths.insert(0, f"{trainer.last_step:,} steps ({passes:.2f} passes)")
    split = f", {train.micro_batch_size} at a time" if train.micro_batch_size != train.batch_size // world.size else ""
    say(f"length   {' or '.join(lengths)}; {train.batch_size} sequences of {train.seq_len} tokens a step{split}")
    mode = "compiled" if step.compiled else f"uncompiled ({step.compile_fault or 'train.compile=true compiles'})"
    say(f"device   {processor(trainer.model.device)}; {DTYPE_NAMES[step.dtype]}; {mode}{'; CUDA graph' * step.graphed}")
    if world.size > 1:
        parallel = settings.parallel
        layout = (
            "sharded"
            if parallel.shard
            else f"experts over {parallel.experts}"
            if parallel.experts > 1
            else "replicated"
        )
        say(f"ranks    {world.size}, {layout}")
    say(f"backend  {step.backend.name} ({step.backend.reason})")
    if trainer.step:
        say(f"resumed  at step {trainer.step:,}{''.join(f'; {change}' for change in trainer.changes)}")
    if trainer.done >= 1:
        say("this run has finished; a larger train.steps extends it")


def _status(trainer: Trainer) -> str:
    record: dict[str, Any] = trainer.record
    parts = [
        f"step {trainer.step:,}" + (f"/{trainer.last_step:,}" if trainer.last_step else ""),
        "loss not finite" if record["loss"] is None else f"loss {record['loss']:.4f}",
        f"dropped {record['dropped_share']:.1%}",
        f"top load {max(map(max, record['load'])):.0%}",
    ]
    if record["seconds_left"] is not None:
        parts += [
            f"{record['tokens_per_second']:,.0f} tokens/s",
            f"{timedelta(seconds=round(record['seconds_left']))} left",
        ]
    return "  ".join(parts)


def _display(trainer: Trainer, update: Update) -> Group:
    loads = [
        Text.assemble(f"layer {layer} ", load_bars(load if len(load) <= 64 else sorted(load)[:: len(load) // 32]))
        for layer, load in enumerate(trainer.record["load"])
    ]
    return Group(ProgressBar(1, update.done, width=72), Text(), Text(_status(trainer)), Columns(loads, padding=(0, 2)))


@contextmanager
def _stop_on_signals(trainer: Trainer) -> Iterator[list[int]]:
    """The first Ctrl-C or SIGTERM lets the step finish and saves. A second one acts as usual."""
    received: list[int] = []

    def handle(number: int, frame: object) -> None:
        received.append(number)
        trainer.stop()
        restore()

    def restore() -> None:
        for number, handler in previous.items():
            signal.signal(number, handler)

    previous = {number: signal.signal(number, handle) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        yield received
    finally:
        restore()
