from typing import Annotated, Any

from typer import Argument

from moelm.cli.options import (
    SOURCE_HELP,
    AsJson,
    CheckpointPath,
    Device,
    Disabled,
    Dtype,
    Encoding,
    Forced,
    MaxBytes,
    TextFields,
    experts,
)
from moelm.cli.output import print_json, print_table, progress_bar


def evaluate(
    checkpoint: CheckpointPath,
    sources: Annotated[list[str], Argument(metavar="SOURCE...", help=f"{SOURCE_HELP} Or a prepared folder.")],
    disable: Disabled = None,
    force: Forced = None,
    max_bytes: MaxBytes = None,
    text_fields: TextFields = None,
    encoding: Encoding = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    as_json: AsJson = False,
) -> None:
    """Measure loss and bits per byte on a text, or on a prepared folder's held-out part."""
    from moelm.api import load

    lm = load(checkpoint, device, dtype).steered(experts(disable), experts(force))
    with progress_bar() as progress:
        figures = lm.evaluate(
            *sources, text_fields=text_fields or (), encoding=encoding, max_bytes=max_bytes, progress=progress
        )
    (print_json if as_json else print_scores)(figures)


def print_scores(figures: dict[str, Any]) -> None:
    scores = [*figures["domains"].items(), ("all", figures)]
    rows = [(name, f"{s['loss']:.4f}", f"{s['bits_per_byte']:.4f}", f"{s['tokens']:,}") for name, s in scores]
    print_table(["domain", "loss", "bits per byte", "tokens"], rows)
