"""One pass over a text, and the experiments that follow it on a sample."""

import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from math import inf
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moelm.ablation import ablation
from moelm.analysis.health import health
from moelm.analysis.sample import Sample
from moelm.analysis.statistics import RoutingStatistics
from moelm.analysis.trace import Trace, trace
from moelm.checkpoint import LOG, Checkpoint, step_folders
from moelm.config import measure
from moelm.data.documents import grouped
from moelm.data.tokenizer import Tokenizer
from moelm.errors import MoelmError
from moelm.model import Transformer
from moelm.progress import Progress, counted, quiet

BATCH_ASSIGNMENTS = 1 << 18
SAMPLE_ASSIGNMENTS, SAMPLE_TOKENS = 4_000_000, 50_000
EXPERIMENT_TOKENS = 8192
ABLATION_FLOPS = {"cpu": 1.5e12, "cuda": 5e14}  # Some seconds' worth.


class Analysis:
    """`layers` has a dictionary of figures for each layer. `ablate` and `saturate` add theirs to it."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        model: Transformer,
        tokenizer: Tokenizer,
        traces: Iterable[Trace],
        capacity_factor: float | None = None,
        typed: bool = False,
    ) -> None:
        """If the first trace is of a `typed` text, reports start with it."""
        self.checkpoint, self.model, self.tokenizer, self.settings = checkpoint, model, tokenizer, model.settings
        if capacity_factor is not None and not 0 < capacity_factor < inf:
            raise MoelmError(f"the capacity factor must be positive and finite, not {capacity_factor}")
        self.counts = RoutingStatistics(self.settings, capacity_factor or self.settings.moe.capacity_factor or 1.25)
        n_layers, _, top_k = self.counts.shape
        self.sample, self.typed = Sample(min(SAMPLE_TOKENS, SAMPLE_ASSIGNMENTS // (n_layers * top_k))), typed
        for group in grouped(traces, lambda each: each.experts.numel() + 100, BATCH_ASSIGNMENTS):
            if not self.counts.n_documents:
                self.first = group[0]
            self.counts.add(group)
            for each in group:
                self.sample.add(each)
        if not self.counts.n_tokens:
            raise MoelmError("there is nothing to analyze: give a source, or a text that is not empty")
        self.layers = self.counts.layers()
        self.ablation_tokens = 0

    def ablate(self, max_tokens: int | None = None, progress: Progress = quiet) -> None:
        """Measure the loss with each expert switched off in turn, by default on as much text as some seconds allow.

        Nothing is added if every expert is always chosen, or if the default would be too little text to tell.
        """
        n_layers, n_experts, top_k = self.counts.shape
        if max_tokens is None:
            per_token = n_layers * (n_experts + 1) * measure(self.settings).flops_per_token / 3
            max_tokens = min(EXPERIMENT_TOKENS, int(ABLATION_FLOPS.get(self.model.device.type, 1e13) / per_token))
            max_tokens *= max_tokens >= min(256, self.counts.n_tokens)
        if top_k < n_experts and max_tokens:
            documents = self.sample.documents(max_tokens)
            self.ablation_tokens = sum(len(document.ids) for document in documents)
            for figures, found in zip(
                self.layers, ablation(self.model, documents, self.tokenizer, progress), strict=True
            ):
                figures["ablation"] = found

    def saturate(self, progress: Progress = quiet) -> None:
        """Compare the routing of the run's earlier checkpoints, if there are any, with this one's."""
        folder, (_, n_experts, top_k) = self.checkpoint.folder, self.counts.shape
        folders = step_folders(folder.parent) if self.checkpoint.training else []
        earlier = folders[: folders.index(folder)] if folder in folders else []
        documents = self.sample.documents(EXPERIMENT_TOKENS)

        def experts(model: Transformer) -> Tensor:
            return torch.cat([each.experts for each in trace(model, self.tokenizer, documents)])

        if earlier:
            final, overlaps = experts(self.model), {}
            for checkpoint in map(
                Checkpoint, counted(earlier[:: -(-len(earlier) // 12)], "earlier checkpoints", progress)
            ):
                model = checkpoint.model(self.model.device, self.model.head_weight.dtype)
                overlaps[checkpoint.training["record"]["step"]] = overlap(experts(model), final)
            for layer, figures in enumerate(self.layers):
                figures["saturation"] = [{"step": step, "overlap": found[layer]} for step, found in overlaps.items()]
                figures["saturation_chance"] = top_k / n_experts

    def log(self) -> list[dict[str, Any]]:
        """The run's records up to this checkpoint."""
        path, records = self.checkpoint.folder.parent / LOG, []
        for line in path.read_bytes().splitlines() if self.checkpoint.training and path.is_file() else []:
            with suppress(ValueError):  # The last line of a run that is still going may be cut short.
                records.append(json.loads(line))
        last = self.checkpoint.training.get("record", {})
        return [record for record in records if record["step"] <= last["step"]] if last in records else []

    def health(self) -> list[str]:
        """A few sentences on collapse, dead experts and drops, with what to change."""
        return health(self.layers, self.counts.n_tokens, self.settings, self.checkpoint.training.get("record", {}))

    def save_html(self, path: str | Path) -> None:
        """One page that needs no network."""
        from moelm.analysis.report import save_report

        save_report(self, Path(path))

    def save_charts(
        self, folder: str | Path, formats: Sequence[str] = ("svg", "png"), layer: int | None = None
    ) -> None:
        """Into a new folder. Charts of one layer show `layer`, by default the middle one."""
        from moelm.analysis.charts import save_charts

        save_charts(self, Path(folder), formats, len(self.layers) // 2 if layer is None else layer)


def overlap(first: Tensor, second: Tensor) -> list[float]:
    """Per layer, the mean share of a token's experts [T, L, K] that are the same in both."""
    return (first[..., None] == second[..., None, :]).any(-1).double().mean((0, 2)).tolist()
