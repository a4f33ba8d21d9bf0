from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from moelm.cli.colours import load_shares, painted
from moelm.cli.options import SOURCE_HELP, AsJson, CheckpointPath, Device, Dtype, Encoding, TextFields
from moelm.cli.output import console, print_json, print_table, say, with_progress
from moelm.errors import MoelmError

if TYPE_CHECKING:
    from moelm.analysis import Trace

SHOWN_TOKENS = 100


def analyze(
    checkpoint: CheckpointPath,
    sources: Annotated[
        list[str] | None, Argument(metavar="[SOURCE]...", help=f"{SOURCE_HELP} Or a prepared folder.")
    ] = None,
    text: Annotated[str | None, Option("--text", metavar="TEXT", help="A text to analyze.")] = None,
    table: Annotated[Path | None, Option(metavar="FILE.parquet", help="Write a row per assignment.")] = None,
    text_fields: TextFields = None,
    encoding: Encoding = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    as_json: AsJson = False,
) -> None:
    """Show which experts a text's tokens go to, layer by layer."""
    if not sources and not text:
        raise MoelmError("there is nothing to analyze: give a source, or --text with some text")
    from itertools import chain

    from moelm.analysis import RoutingStatistics, trace
    from moelm.api import load
    from moelm.data.documents import Document, tokenize

    lm = load(checkpoint, device, dtype)
    typed = tokenize([Document(text, "text")] if text else [], lm.tokenizer)
    read = with_progress(lm.documents(sources, text_fields or (), encoding), "analyzing") if sources else ()
    traces = trace(lm.model, lm.tokenizer, chain(typed, read))
    if table:
        from moelm.analysis.table import tabulated

        traces = tabulated(traces, table)
    statistics = RoutingStatistics(lm.settings.model.n_layers, lm.settings.moe.n_experts, lm.settings.moe.top_k)
    first = next(traces)
    for each in chain([first], traces):
        statistics.add(each)
    if table:
        say(f"wrote {table}")

    if as_json:
        result = {"documents": statistics.n_documents, "tokens": statistics.n_tokens, "layers": statistics.layers()}
        print_json(result | ({"trace": _as_data(first)} if text else {}))
    else:
        _show(first, len(first.tokens) if text else SHOWN_TOKENS, statistics.layers(), statistics.n_tokens)


def _as_data(trace: "Trace") -> dict[str, Any]:
    return {"pieces": trace.pieces} | {key: getattr(trace, key).tolist() for key in ("tokens", "experts", "weights")}


def _show(trace: "Trace", n_shown: int, layers: list[dict[str, Any]], n_tokens: int) -> None:
    screen = console()
    part = f" (the first {n_shown} tokens)" if n_shown < len(trace.tokens) else ""
    print(f"Each token's first expert{part}, under each expert's load over all {n_tokens:,} tokens.")
    for layer, figures in enumerate(layers):
        screen.print(f"\nlayer {layer} ", load_shares(figures["load"]))
        screen.print(painted(trace.pieces[:n_shown], trace.experts[:n_shown, layer, 0].tolist()), soft_wrap=True)

    def repeat(figures: dict[str, Any], key: str) -> str:
        return "-" if figures[key] is None else f"{figures[key]:.0%} ({figures[f'{key}_chance']:.0%})"

    print()
    print_table(
        ["layer", "imbalance", "unused", "repeat first (chance)", "repeat any (chance)"],
        [
            (
                str(n),
                f"{f['imbalance']:.2f}",
                str(len(f["dead_experts"])),
                repeat(f, "repeat_first"),
                repeat(f, "repeat_any"),
            )
            for n, f in enumerate(layers)
        ],
    )
