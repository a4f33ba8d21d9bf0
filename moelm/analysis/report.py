"""The report: one HTML file with its data, its script and the chart library inside."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import vl_convert
from jinja2 import Environment, PackageLoader

from moelm.analysis.analysis import Analysis
from moelm.analysis.charts import charts, largest_domains
from moelm.analysis.trace import Trace
from moelm.config import measure
from moelm.errors import MoelmError
from moelm.palette import colour
from moelm.storage import atomic

MARK = b'<meta name="generator" content="moelm">'
# What keeps the page small and quick, however long the text and however large the model.
SHOWN_TOKENS, SHOWN_ASSIGNMENTS, EXAMPLES, EXAMPLES_EACH, DOMAIN_CELLS = 3000, 120_000, 6000, 10, 40_000


def require_replaceable(path: Path) -> None:
    if path.is_dir() or (path.exists() and MARK not in path.read_bytes()[:400]):
        raise MoelmError(f"{path} exists and is not a routing report; choose another name")


def save_report(analysis: Analysis, path: Path) -> None:
    require_replaceable(path)
    L, E, K = analysis.counts.shape
    budget = min(SHOWN_TOKENS, SHOWN_ASSIGNMENTS // (L * K))
    passages = [analysis.first.part(0, budget)] * analysis.typed
    if (budget := budget - sum(len(each.tokens) for each in passages)) > 0:
        passages += [each for each in analysis.sample.passages(budget) if each.document or not analysis.typed]
    figures = charts(analysis, L // 2)
    data = {
        "layers": L,
        "choices": K,
        "colours": [colour(expert) for expert in range(E)],
        "passages": [_passage(each) for each in passages],
        "experts": [list(_experts(analysis, layer)) for layer in range(L)],
        "random": [round(each["ablation"]["random"]["loss"], 4) for each in analysis.layers if "ablation" in each],
        "charts": {chart.name: chart.spec for chart in figures},
    }
    environment = Environment(loader=PackageLoader("moelm.analysis", "page"), autoescape=True)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "ensure_ascii": False}
    page = environment.get_template("report.html").render(
        name=analysis.checkpoint.name,
        analysis=analysis,
        size=measure(analysis.settings),
        shown=sum(len(each.tokens) for each in passages),
        charts=figures,
        data=data,
        library=vl_convert.javascript_bundle().replace("</script", r"<\/script"),
    )
    with atomic(path) as partial:
        partial.write_text(page, encoding="utf-8", errors="replace")


def _passage(trace: Trace) -> dict[str, Any]:
    """Experts and weights are flat, in the order token, layer, choice. Weights are in percent."""
    return {
        "domain": trace.domain,
        "document": trace.document,
        "pieces": trace.pieces,
        "experts": trace.experts.flatten().tolist(),
        "weights": (trace.weights.flatten() * 100).round().int().tolist(),
        "loss": trace.loss.double().nan_to_num(-1).round(decimals=1).tolist(),
    }


def _experts(analysis: Analysis, layer: int) -> Iterator[dict[str, Any]]:
    figures, (L, E, _), passages = analysis.layers[layer], analysis.counts.shape, analysis.sample.passages()
    tokens, chosen = (
        torch.cat([p.tokens for p in passages]).numpy(),
        torch.cat([p.experts[:, layer] for p in passages]).numpy(),
    )
    weights = torch.cat([p.weights[:, layer] for p in passages]).numpy()
    places = [(passage, position) for passage in passages for position in range(len(passage.tokens))]
    ids, kinds = np.unique(tokens, return_inverse=True)
    counts = analysis.counts.by_input[ids, layer]
    totals, shares, domains = counts.sum(1) // chosen.shape[1], analysis.counts.shares(layer), largest_domains(analysis)
    for expert in range(E):
        # Typical tokens go to this expert more often than others do. The 20 holds back tokens that are merely rare.
        typicality = (counts[:, expert] - totals * shares[expert]) / (totals + 20)
        where, choice = np.nonzero(chosen == expert)
        where = where[np.argsort(-weights[where, choice], kind="stable")]
        present, first = np.unique(kinds[where], return_index=True)
        best = np.argsort(-typicality[present], kind="stable")[: max(1, min(EXAMPLES_EACH, EXAMPLES // (L * E)))]
        found = figures["ablation"]["experts"][expert] if "ablation" in figures else {"loss": None, "domains": {}}
        ranked = sorted(domains, key=lambda name: -figures["domain_specialisation"][name][expert])
        yield {
            "load": round(figures["load"][expert], 5),
            "cost": _rounded(found["loss"]),
            "domains": [
                [
                    name[:60],
                    round(figures["domain_specialisation"][name][expert], 3),
                    _rounded(found["domains"].get(name)),
                ]
                for name in ranked[: max(1, DOMAIN_CELLS // (2 * L * E))]
            ],
            "typical": [
                [*_in_context(*places[where[first[n]]]), int(counts[present[n], expert]), int(totals[present[n]])]
                for n in best
            ],
        }


def _in_context(passage: Trace, position: int) -> Sequence[str]:
    """The text before a token, the token, and the text after it. Part of a character stands for the whole."""
    pieces = passage.pieces
    end = next((n for n in range(position, len(pieces)) if pieces[n]), position) + 1
    return (
        "".join(pieces[max(0, position - 8) : position])[-24:],
        "".join(pieces[position:end])[:40],
        "".join(pieces[end : end + 6])[:16],
    )


def _rounded(value: float | None) -> float | None:
    return None if value is None else round(value, 4)
