"""Figures per layer, summed over traces. An expert's index means nothing across layers, so none is pooled."""

from math import comb
from typing import Any

import torch

from moelm.analysis.trace import Trace


class RoutingStatistics:
    def __init__(self, n_layers: int, n_experts: int, top_k: int) -> None:
        self.n_tokens = self.n_documents = 0
        self._n_pairs = 0
        self._counts = torch.zeros(n_layers, top_k, n_experts, dtype=torch.long)
        self._repeats = torch.zeros(n_layers, 2, dtype=torch.long)

    def add(self, trace: Trace) -> None:
        """Count one document. Pairs of neighbouring tokens never span two."""
        experts = trace.experts.permute(1, 2, 0)
        self._counts.scatter_add_(2, experts, torch.ones_like(experts))
        same = experts[:, :, None, 1:] == experts[:, None, :, :-1]
        self._repeats += torch.stack([same[:, 0, 0].sum(-1), same.any((1, 2)).sum(-1)], 1)
        self.n_documents += 1
        self.n_tokens += len(trace.tokens)
        self._n_pairs += same.shape[-1]

    def layers(self) -> list[dict[str, Any]]:
        """The figures that docs/analysis.md defines. Repetition is None if no document has two tokens."""
        figures = []
        for counts, (first, any_choice) in zip(self._counts.double(), self._repeats.tolist(), strict=True):
            top_k, n_experts = counts.shape
            load = counts.sum(0) / counts.sum()
            figures.append(
                {
                    "load": load.tolist(),
                    "imbalance": float(load.max() * n_experts),
                    "dead_experts": (load == 0).nonzero().flatten().tolist(),
                    "repeat_first": first / self._n_pairs if self._n_pairs else None,
                    "repeat_first_chance": float((counts[0] / counts[0].sum()).square().sum()),
                    "repeat_any": any_choice / self._n_pairs if self._n_pairs else None,
                    "repeat_any_chance": 1 - comb(n_experts - top_k, top_k) / comb(n_experts, top_k),
                }
            )
        return figures
