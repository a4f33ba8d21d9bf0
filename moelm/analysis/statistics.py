"""Figures per layer, each with its chance level; docs/analysis.md defines them.

An expert's index means nothing across layers, so none is pooled. A figure that the text cannot give is None.
"""

from math import comb, log
from typing import Any

import numpy as np

from moelm.analysis.counts import Counts

LEAST_COUNT = 20  # Occurrences of a token id, for vocabulary specialisation.


class RoutingStatistics(Counts):
    def layers(self) -> list[dict[str, Any]]:
        ids = [np.flatnonzero(table[:, 0].any(1)) for table in (self.by_input, self.by_next)]
        return [
            self._load(layer)
            | self._neighbours(layer)
            | self._domains(layer)
            | self._vocabulary(layer, self.by_input[ids[0], layer], self.by_next[ids[1], layer])
            | self._drops(layer)
            for layer in range(self.shape[0])
        ]

    def shares(self, layer: int) -> np.ndarray:
        """[E] The share of tokens whose set holds each expert."""
        return self.choices[layer].sum(0) / self.n_tokens

    def _load(self, layer: int) -> dict[str, Any]:
        _, E, K = self.shape
        load = self.shares(layer) / K
        even = np.random.default_rng(0).binomial(self.n_tokens, K / E, (200, E))
        return {
            "load": load.tolist(),
            "load_chance": 1 / E,
            "imbalance": float(load.max() * E),
            "imbalance_chance": float(_largest(even, self.n_tokens * K).mean() * E / (self.n_tokens * K)),
            "dead_experts": np.flatnonzero(load == 0).tolist(),
            "dead_experts_chance": E * (1 - K / E) ** self.n_tokens,
            "entropy": float(self.entropy[layer] / self.n_tokens),
            "entropy_chance": log(E),
        }

    def _neighbours(self, layer: int) -> dict[str, Any]:
        (L, E, K), last = self.shape, layer == self.shape[0] - 1
        firsts, together = self.choices[:, 0] / self.n_tokens, self.together[layer]
        pairs = together * (1 - np.eye(E)) / together.diagonal()[:, None].clip(1)
        return {
            "repeat_first": _ratio(self.repeats[0, layer], self.n_pairs),
            "repeat_first_chance": float(np.square(firsts[layer]).sum()),
            "repeat_any": _ratio(self.repeats[1, layer], self.n_pairs),
            "repeat_any_chance": 1 - comb(E - K, K) / comb(E, K),
            "coactivation": pairs.tolist(),
            "coactivation_chance": (K - 1) / max(1, E - 1),
            "flow": None if last else (self.flow[layer] / self.flow[layer].sum(1, keepdims=True).clip(1)).tolist(),
            "flow_chance": firsts[layer + 1].tolist() if layer + 1 < L else None,
        }

    def _domains(self, layer: int) -> dict[str, Any]:
        _, E, K = self.shape
        counts = {name: each[0, layer] for name, each in sorted(self.by_domain.items()) if each.any()}
        return {
            "domain_specialisation": {name: (each * K / each.sum()).tolist() for name, each in counts.items()},
            "domain_specialisation_chance": K / E,
        }

    def _vocabulary(self, layer: int, by_input: np.ndarray, by_next: np.ndarray) -> dict[str, Any]:
        """The arguments are [ids that occur, E]."""
        K, shares = self.shape[2], self.shares(layer)
        figures: dict[str, Any] = {}
        for name, table in {"vocabulary_input": by_input, "vocabulary_next": by_next}.items():
            table = table[table.sum(1) >= LEAST_COUNT * K]
            n = table.sum(1, dtype=np.int64) // K
            drawn = np.random.default_rng(0).binomial(n[:, None], shares, (1 + 2000 // (len(n) + 1), *table.shape))
            figures[name] = _ratio((table.max(1) / n).sum(), len(n))
            figures[f"{name}_chance"] = _ratio(
                (_largest(drawn, n * K, shares / K) / n).clip(max=1).mean(0).sum(), len(n)
            )
        # How much of an occurrence's set another occurrence of the same id shares. Leaving itself out removes the bias.
        table = by_input[by_input.sum(1) >= 2 * K].astype(np.float64)
        agreement = _ratio(((table * (table - 1)).sum(1) / (table.sum(1) / K - 1)).sum(), table.sum())
        chance = float(np.square(shares).sum() / K)
        explained = None if agreement is None else _ratio(agreement - chance, round(1 - chance, 9))
        return figures | {"token_explained": explained, "token_explained_chance": 0.0}

    def _drops(self, layer: int) -> dict[str, Any]:
        (_, E, K), (all_of_them, over) = self.shape, self.by_position[:, layer]
        places = int(np.ceil(self.capacity_factor * K * self.length / E))
        even = np.random.default_rng(0).binomial(self.length, K / E, 10_000)
        return {
            "dropped_as_one_batch": float((self.shares(layer) / K - self.capacity_factor / E).clip(0).sum()),
            "dropped": float(over.sum() / all_of_them.sum()),
            "dropped_chance": float((even - places).clip(0).sum() / even.sum().clip(1)),
            "dropped_by_position": [_ratio(*pair) for pair in zip(over, all_of_them, strict=True)],
            "dropped_by_domain": {
                name: _ratio(*each[::-1, layer].sum(1)) for name, each in sorted(self.by_domain.items())
            },
        }


def _largest(counts: np.ndarray, total: Any, load: np.ndarray | None = None) -> np.ndarray:
    """The largest of E independent counts, once they are made to add up to the total, as real ones do."""
    E = counts.shape[-1]
    expected = np.asarray(total)[..., None] * (np.full(E, 1 / E) if load is None else load)
    deviations = counts - expected
    return (expected + (deviations - deviations.mean(-1, keepdims=True)) * (E / max(1, E - 1)) ** 0.5).max(-1)


def _ratio(part: Any, whole: Any) -> float | None:
    return float(part / whole) if whole else None
