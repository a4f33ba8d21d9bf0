"""The `moelm` command: the only place that prints. Commands import torch and the rest when they run."""

import io
import os
import signal
import sys
import time
from contextlib import redirect_stderr, redirect_stdout

import typer

from moelm.cli import analyze, bench, convert, evaluate, experts, generate, inspect, prepare, quickstart, train
from moelm.cli.output import printable
from moelm.errors import MoelmError, first_line

app = typer.Typer(
    help="Pretrain a small Mixtral-style language model, generate from it, and see its routing.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
app.command()(quickstart.quickstart)
app.command()(prepare.prepare)
app.command()(train.train)
app.command("eval")(evaluate.evaluate)
app.command()(generate.generate)
app.command()(analyze.analyze)
app.command()(inspect.inspect)
app.command()(convert.export)
app.command("import")(convert.import_model)
app.command()(experts.experts)
app.command()(bench.bench)


def main(args: list[str] | None = None) -> None:
    if os.environ.get("RANK", "0") == "0" or "WORLD_SIZE" not in os.environ:
        return _run(args)
    try:
        with redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
            _run(args)
    except SystemExit as stopped:
        if not isinstance(stopped.code, str):
            raise
        # If the first rank has met the same fault, it reports it, and torchrun ends this one meanwhile.
        time.sleep(10)
        sys.exit(f"rank {os.environ['RANK']}: {stopped.code}")


def _run(args: list[str] | None) -> None:
    signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))  # So that half-written output goes.
    try:
        app(args, prog_name="moelm")
    except (MoelmError, OSError) as error:
        sys.exit(f"error: {printable(' '.join(str(error).splitlines()))}")
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and not any(sign in str(error) for sign in ("out of memory", "allocate")):
            raise
        sys.exit(f"error: out of memory; in training, lower train.micro_batch_size ({first_line(error)[:120]})")
