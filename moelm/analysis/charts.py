"""The charts, as Vega-Lite specifications: the page draws them, and the same ones are saved as SVG or PNG."""

from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import vl_convert

from moelm.analysis.analysis import Analysis
from moelm.errors import MoelmError, suggest
from moelm.palette import PALETTE
from moelm.storage import atomic_folder

Spec = dict[str, Any]
MOST_DOMAINS, MOST_PAIRED, MOST_STEPS, MOST_CELLS = 16, 24, 60, 100_000
FORMATS = ("svg", "png")
OF_LAYER = {"filter": "datum.layer == layer"}
STYLE = {
    "font": "system-ui, Helvetica, Arial, DejaVu Sans, sans-serif",
    "view": {"stroke": None},
    "axis": {
        "labelFontSize": 11,
        "titleFontSize": 12,
        "titleFontWeight": "normal",
        "gridColor": "#eee",
        "domain": False,
    },
    "legend": {"orient": "bottom", "titleFontWeight": "normal", "gradientThickness": 8, "titleLimit": 300},
    "range": {"category": ["#0072b2", PALETTE[0], "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#666"]},
}


class Chart(NamedTuple):
    name: str
    title: str
    caption: str
    spec: Spec

    @property
    def per_layer(self) -> bool:
        return OF_LAYER in self.spec.get("transform", [])


def charts(analysis: Analysis, layer: int) -> list[Chart]:
    """Those for which there are figures."""
    found = [*_load(analysis), *_tokens(analysis), *_pairs(analysis), *_training(analysis)]
    for chart in found:
        chart.spec.update(config=STYLE, params=[{"name": "layer", "value": layer}], background="white")
    return found


def save_charts(analysis: Analysis, folder: Path, formats: Sequence[str], layer: int) -> None:
    for name in set(formats) - set(FORMATS):
        raise MoelmError(f"unknown chart format {name!r}; {suggest(name, FORMATS)}")
    with atomic_folder(folder) as partial:
        for chart in charts(analysis, layer):
            spec = chart.spec | {"width": 440, "title": chart.title + f", layer {layer}" * chart.per_layer}
            svg = vl_convert.vegalite_to_svg(spec, allowed_base_urls=[])
            for name in formats:
                (partial / f"{chart.name}.{name}").write_bytes(
                    svg.encode() if name == "svg" else vl_convert.svg_to_png(svg, 3)
                )


def largest_domains(analysis: Analysis) -> list[str]:
    sizes = {name: counts[0, 0].sum() for name, counts in analysis.counts.by_domain.items() if counts.any()}
    return sorted(sorted(sizes, key=lambda name: -sizes[name])[:MOST_DOMAINS])


def _load(analysis: Analysis) -> Iterator[Chart]:
    layers, (L, E, K) = analysis.layers, analysis.counts.shape
    rows = [_row(number, np.array(figures["load"]) * E) for number, figures in enumerate(layers)]
    yield Chart(
        "load", "Load", "Each expert's assignments as a multiple of an even share. Chance is 1.",
        _heat(rows, "expert", "layer", "times an even share", L, centre=1),
    )  # fmt: skip
    domains = largest_domains(analysis)[: max(2, MOST_CELLS // (L * E))]
    rows = [
        _row(name, figures["domain_specialisation"][name], layer=number)
        for number, figures in enumerate(layers)
        for name in domains
    ]
    which = f" The {len(domains)} largest domains are shown." * (len(domains) < len(analysis.counts.by_domain))
    yield Chart(
        "domains", "Domain by expert",
        f"The share of a domain's tokens that use the expert. Chance is {100 * K / E:.3g}%.{which}",
        _heat(rows, "expert", "domain", "share of tokens", len(domains), centre=K / E, form=".0%"),
    )  # fmt: skip
    if analysis.ablation_tokens:
        rows = [_row(n, [each["loss"] for each in figures["ablation"]["experts"]]) for n, figures in enumerate(layers)]
        controls = [figures["ablation"]["random"]["loss"] for figures in layers]
        yield Chart(
            "ablation", "The cost of switching an expert off",
            f"The rise in loss on {analysis.ablation_tokens:,} sampled tokens. As a control, routing one whole "
            f"layer at random costs from {min(controls):.3f} to {max(controls):.3f}.",
            _heat(rows, "expert", "layer", "nats per token", L, centre=0, form=".3f"),
        )  # fmt: skip


def _tokens(analysis: Analysis) -> Iterator[Chart]:
    def by_layer(**names: str) -> Spec:
        points = (
            (number, figures[key + suffix], name, kind)
            for number, figures in enumerate(analysis.layers)
            for key, name in names.items()
            for suffix, kind in (("", "measured"), ("_chance", "chance"))
        )
        return _lines(points, "layer", "share", x_type="ordinal")

    yield Chart(
        "repetition", "Repetition", "How often two neighbouring tokens use the same expert. Dashed lines are chance.",
        by_layer(repeat_first="first choice", repeat_any="any choice"),
    )  # fmt: skip
    yield Chart(
        "vocabulary", "How much the token decides",
        "The share of a frequent token's occurrences that go to its favourite expert, by the token itself and by the "
        "next one; and the share of all routing that the token id explains. Dashed lines are chance.",
        by_layer(vocabulary_input="input", vocabulary_next="next", token_explained="explained"),
    )  # fmt: skip
    counts = analysis.counts
    points = (
        ((place + 0.5) * counts.length / counts.by_position.shape[2], share, "dropped", "measured", number)
        for number, figures in enumerate(analysis.layers)
        for place, share in enumerate(figures["dropped_by_position"])
    )
    yield Chart(
        "drops", "Drops by position",
        f"What capacity factor {counts.capacity_factor:g} would drop if each sequence of {counts.length} tokens were a "
        f"batch of its own; larger batches drop less. Chance is {analysis.layers[0]['dropped_chance']:.1%} overall.",
        _lines(points, "position", "share of assignments") | {"transform": [OF_LAYER]},
    )  # fmt: skip


def _pairs(analysis: Analysis) -> Iterator[Chart]:
    layers, (L, E, K) = analysis.layers, analysis.counts.shape
    busiest = [np.sort(np.argsort(figures["load"])[-MOST_PAIRED:]).tolist() for figures in layers]
    which = f" The {MOST_PAIRED} busiest experts are shown." * (E > MOST_PAIRED)

    def heat(key: str, x: str, step: int) -> Spec:
        rows = [
            _row(expert, np.array(layers[n][key][expert])[busiest[n + step]], layer=n, column=busiest[n + step])
            for n in range(L - step)
            for expert in busiest[n]
        ]
        # Among a choice of experts, a missing label could not be guessed.
        return _heat(rows, x, "expert", "share of tokens", len(busiest[0]), form=".0%", every_label=E > MOST_PAIRED)

    if K > 1:
        chance = layers[0]["coactivation_chance"]
        yield Chart(
            "coactivation", "Co-activation",
            f"The share of a row's tokens that also use the column. Chance is {100 * chance:.3g}%.{which}",
            heat("coactivation", "with expert", 0),
        )  # fmt: skip
    if L > 1:
        yield Chart(
            "flow", "Flow to the next layer",
            f"Where an expert's tokens go next, by first choice. Chance is {100 / E:.3g}% at even load. "
            f"The last layer has none.{which}",
            heat("flow", "next expert", 1),
        )  # fmt: skip


def _training(analysis: Analysis) -> Iterator[Chart]:
    log, (L, E, _) = analysis.log(), analysis.counts.shape
    if log:
        log = log[len(log) // 50 :]  # The first steps' losses would flatten all the others.
        training = [(record["step"], record["loss"], "training", "measured") for record in log[:: -(-len(log) // 400)]]
        held = [(r["step"], r["val_loss"], "held out", "measured") for r in log if "val_loss" in r][-400:]
        losses = _lines(training + held, "step", "loss", form="~g", dense="training")
        yield Chart("loss", "Loss over training", "In nats per token.", losses)
        shown = log[:: -(-len(log) // max(2, min(MOST_STEPS, MOST_CELLS // (L * E))))]
        rows = [
            _row(expert, np.array(loads) * E, layer=layer)
            for layer in range(L)
            for expert, loads in enumerate(zip(*(record["load"][layer] for record in shown), strict=True))
        ]
        steps = [record["step"] for record in shown]
        yield Chart(
            "load-over-training", "Load over training", "Each expert's assignments as a multiple of an even share.",
            _heat(rows, "step", "expert", "times an even share", E, centre=1, columns=steps),
        )  # fmt: skip
    if "saturation" in analysis.layers[0]:
        points = [
            (each["step"], value, "overlap", kind, number)
            for number, figures in enumerate(analysis.layers)
            for each in figures["saturation"]
            for value, kind in ((each["overlap"], "measured"), (figures["saturation_chance"], "chance"))
        ]
        yield Chart(
            "saturation", "Saturation",
            "How much of this checkpoint's routing the run's earlier ones already had. The dashed line is chance.",
            _lines(points, "step", "overlap", x_scale="log") | {"transform": [OF_LAYER]},
        )  # fmt: skip


def _row(label: Any, values: Any, **more: Any) -> Spec:
    """A heat map's row as one record, which keeps the page small."""
    return {"row": label, "value": [float(f"{value:.3g}") for value in values], **more}


def _heat(
    rows: list[Spec],
    x: str,
    y: str,
    legend: str,
    n_rows: int,
    centre: float | None = None,
    form: str = ".2f",
    columns: list[int] | None = None,
    every_label: bool = False,
) -> Spec:
    numbered = (
        [] if "column" in rows[0] else [{"calculate": str(columns or "sequence(length(datum.value))"), "as": "column"}]
    )
    axis = {"labelOverlap": "greedy", "labelSeparation": 6, "ticks": False, "labelAngle": 0, "labelLimit": 110}
    x_axis = axis
    if every_label:
        axis = axis | {"labelOverlap": False, "labelFontSize": 9}
        x_axis = axis | {"labelAngle": -90}
    top = max(max(row["value"]) for row in rows)
    scale: Spec = {"scheme": "blues", "zero": True}
    if centre is not None:  # Orange and purple, which colour-blind readers tell apart, with white at chance.
        top = max(2 * centre, top, 1e-3)
        scale = {
            "domain": [0 if centre else -top, centre, top],
            "range": ["#5e3c99", "#f7f7f7", "#e66101"],
            "interpolate": "rgb",
        }
    value = {"field": "value", "type": "quantitative", "title": legend}
    return {
        "data": {"values": rows},
        "transform": [*[OF_LAYER] * ("layer" in rows[0]), *numbered, {"flatten": ["column", "value"]}],
        "height": min(320, max(190, 22 * n_rows)),
        "mark": "rect",
        "encoding": {
            "x": {"field": "column", "type": "ordinal", "title": x, "axis": x_axis},
            "y": {"field": "row", "type": "ordinal", "title": y, "axis": axis},
            "color": value | {"scale": scale, "legend": {"format": form}},
            "tooltip": [{"field": "row", "title": y}, {"field": "column", "title": x}, value | {"format": form}],
        },
    }


def _lines(
    points: Iterable[tuple[Any, ...]],
    x: str,
    y: str,
    form: str = ".0%",
    x_type: str = "quantitative",
    x_scale: str = "linear",
    dense: str = "",
) -> Spec:
    """Each point is x, y, its series, whether it is measured or chance, and perhaps its layer.

    The series named by `dense` gets small dots.
    """
    keys = "x", "y", "series", "kind", "layer"
    values = [dict(zip(keys, (a, round(b, 4), *rest), strict=False)) for a, b, *rest in points if b is not None]
    legend = {"title": None} if len({value["series"] for value in values}) > 1 else None
    horizontal: Spec = {
        "field": "x",
        "type": x_type,
        "title": x,
        "axis": {"labelAngle": 0, "labelOverlap": "greedy", "tickCount": 5},
    }
    return {
        "data": {"values": values},
        "height": 190,
        "mark": {"type": "line", "point": {"size": {"expr": f"datum.series == '{dense}' ? 4 : 30"}}, "strokeWidth": 2},
        "encoding": {
            "x": horizontal | ({"scale": {"type": x_scale, "nice": False}} if x_type == "quantitative" else {}),
            "y": {
                "field": "y",
                "type": "quantitative",
                "title": y,
                "axis": {"format": form},
                "scale": {"zero": "%" in form},
            },
            "color": {"field": "series", "legend": legend, "sort": None},
            "strokeDash": {"field": "kind", "scale": {"domain": ["measured", "chance"]}, "legend": None},
            "tooltip": [{"field": "series"}, {"field": "kind"}, {"field": "x", "title": x}, {"field": "y", "title": y}],
        },
    }
