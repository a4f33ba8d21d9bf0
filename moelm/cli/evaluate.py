from typing import Annotated, Any

from typer import Argument

from moelm.cli.options import SOURCE_HELP, AsJson, CheckpointPath, Device, Dtype, Encoding, TextFields
from moelm.cli.output import print_json, print_table, with_progress


def evaluate(
    checkpoint: CheckpointPath,
    sources: Annotated[list[str], Argument(metavar="SOURCE...", help=f"{SOURCE_HELP} Or a prepared folder.")],
    text_fields: TextFields = None,
    encoding: Encoding = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    as_json: AsJson = False,
) -> None:
    """Measure loss and bits per byte on a text, or on a prepared folder's held-out part."""
    from moelm.api import load
    from moelm.evaluate import evaluate

    lm = load(checkpoint, device, dtype)
    documents = with_progress(lm.documents(sources, text_fields or (), encoding), "evaluating")
    (print_json if as_json else print_scores)(evaluate(lm.model, documents, lm.tokenizer.end_of_text))


def print_scores(figures: dict[str, Any]) -> None:
    scores = [*figures["domains"].items(), ("all", figures)]
    rows = [(name, f"{s['loss']:.4f}", f"{s['bits_per_byte']:.4f}", f"{s['tokens']:,}") for name, s in scores]
    print_table(["domain", "loss", "bits per byte", "tokens"], rows)
