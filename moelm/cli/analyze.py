from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from moelm.cli.colours import load_shares, painted
from moelm.cli.options import (
    SOURCE_HELP,
    AsJson,
    CheckpointPath,
    Device,
    Dtype,
    Encoding,
    Layer,
    MaxBytes,
    TextFields,
    layer_of,
)
from moelm.cli.output import console, print_json, print_table, progress_bar, say
from moelm.errors import MoelmError
from moelm.storage import require_free

if TYPE_CHECKING:
    from moelm.analysis import Analysis

SHOWN_TOKENS = 100
COLUMNS = {
    "imbalance": ("imbalance", ".2f"),
    "entropy": ("entropy", ".2f"),
    "repeat_first": ("repeat first", ".0%"),
    "repeat_any": ("repeat any", ".0%"),
    "vocabulary_input": ("by token", ".0%"),
    "dropped": ("dropped", ".0%"),
}


def analyze(
    checkpoint: CheckpointPath,
    sources: Annotated[
        list[str] | None, Argument(metavar="[SOURCE]...", help=f"{SOURCE_HELP} Or a prepared folder.")
    ] = None,
    text: Annotated[str | None, Option("--text", metavar="TEXT", help="A text to analyze.")] = None,
    html: Annotated[Path | None, Option(metavar="FILE", help="Write the report, one offline page.")] = None,
    table: Annotated[Path | None, Option(metavar="FILE.parquet", help="Write a row per assignment.")] = None,
    charts: Annotated[Path | None, Option(metavar="DIR", help="Write the report's charts as SVG and PNG.")] = None,
    full: Annotated[
        bool, Option("--full", help="Also measure ablation and saturation, as --html and --charts do.")
    ] = False,
    ablation_tokens: Annotated[
        int | None, Option(metavar="N", min=0, help="The sample on which each expert is switched off; 0 for none.")
    ] = None,
    capacity_factor: Annotated[float | None, Option(metavar="X", help="For the drops; by default the model's.")] = None,
    layer: Layer = None,
    text_fields: TextFields = None,
    encoding: Encoding = None,
    max_bytes: MaxBytes = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    as_json: AsJson = False,
) -> None:
    """Show which experts a text's tokens go to, layer by layer."""
    if not sources and not text:
        raise MoelmError("there is nothing to analyze: give a source, or --text with some text")
    from moelm.api import load

    if html:
        from moelm.analysis.report import require_replaceable

        require_replaceable(html)
    if charts:
        require_free(charts)
    lm = load(checkpoint, device, dtype)
    chosen = layer_of(lm.settings.model.n_layers, layer)
    with progress_bar() as progress:
        reading = {"text_fields": text_fields or (), "encoding": encoding, "max_bytes": max_bytes, "progress": progress}
        analysis = lm.analyze(*sources or (), text=text, table=table, capacity_factor=capacity_factor, **reading)
        if full or html or charts or ablation_tokens:
            analysis.ablate(ablation_tokens, progress)
            analysis.saturate(progress)
    if html:
        analysis.save_html(html)
    if charts:
        analysis.save_charts(charts, layer=chosen)
    if as_json:
        print_json(_as_data(analysis))
    else:
        _show(analysis, range(len(analysis.layers)) if layer is None else [layer])
    for path in filter(None, (table, html, charts)):
        say(f"wrote {path}")


def _as_data(analysis: "Analysis") -> dict[str, Any]:
    counts, first = analysis.counts, analysis.first
    result = {"documents": counts.n_documents, "tokens": counts.n_tokens, "health": analysis.health()}
    tensors = {key: getattr(first, key).tolist() for key in ("tokens", "experts", "weights") if analysis.typed}
    return result | {"layers": analysis.layers} | ({"trace": {"pieces": first.pieces, **tensors}} if tensors else {})


def _show(analysis: "Analysis", layers: Any) -> None:
    screen, first = console(), analysis.first
    shown = first if analysis.typed else first.part(0, SHOWN_TOKENS)
    part = f" (the first {SHOWN_TOKENS} tokens)" * (len(shown.tokens) < len(first.tokens))
    print(f"Each token's first expert{part}, under each expert's load over all {analysis.counts.n_tokens:,} tokens.")
    for layer in layers:
        screen.print(f"\nlayer {layer} ", load_shares(analysis.layers[layer]["load"]))
        screen.print(painted(shown.pieces, shown.experts[:, layer, 0].tolist()), soft_wrap=True)

    def row(layer: int, figures: dict[str, Any]) -> list[str]:
        cells = [
            "-" if figures[key] is None else f"{figures[key]:{form}} ({figures[f'{key}_chance']:{form}})"
            for key, (_, form) in COLUMNS.items()
        ]
        if found := figures.get("ablation"):
            cells.append(f"{max(each['loss'] for each in found['experts']):+.3f} ({found['random']['loss']:+.3f})")
        return [str(layer), *cells]

    print("\nChance levels are in brackets.")
    headings = [heading for heading, _ in COLUMNS.values()] + ["worst ablation (random)"] * bool(
        analysis.ablation_tokens
    )
    print_table(["layer", *headings], [row(layer, figures) for layer, figures in enumerate(analysis.layers)])
    if "saturation" in analysis.layers[0]:
        print(f"\nOverlap with earlier steps; chance is {analysis.layers[0]['saturation_chance']:.0%}.")
        print_table(
            ["layer", *(f"step {each['step']:,}" for each in analysis.layers[0]["saturation"])],
            [(str(n), *(f"{each['overlap']:.0%}" for each in f["saturation"])) for n, f in enumerate(analysis.layers)],
        )
    print("", *analysis.health(), sep="\n")
