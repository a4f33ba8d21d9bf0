"""The `moelm` command: the only place that prints. Commands import torch and the rest when they run."""

import sys

import typer

from moelm.cli import analyze, bench, evaluate, generate, inspect, prepare, quickstart, train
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
app.command()(bench.bench)


def main(args: list[str] | None = None) -> None:
    try:
        app(args, prog_name="moelm")
    except (MoelmError, OSError) as error:
        sys.exit(f"error: {printable(' '.join(str(error).splitlines()))}")
    except (MemoryError, RuntimeError) as error:
        if not isinstance(error, MemoryError) and not any(sign in str(error) for sign in ("out of memory", "allocate")):
            raise
        sys.exit(f"error: out of memory; in training, lower train.micro_batch_size ({first_line(error)[:120]})")
