"""Passages drawn from the traces as they go by, to show and to experiment on."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import zip_longest
from random import Random

import numpy as np

from moelm.analysis.trace import Trace
from moelm.data.documents import Tokenized

PASSAGE = 160


class Sample:
    """Every passage draws a lot, and each domain keeps its lowest. The domains take turns in the result."""

    def __init__(self, max_tokens: int) -> None:
        self._max_tokens, self._n_tokens, self._random = max_tokens, 0, Random(0)
        self._kept: dict[str, list[tuple[float, Trace]]] = defaultdict(list)
        self._bars: dict[str, float] = {}  # A domain's lowest lot that has been thrown out.

    def add(self, trace: Trace) -> None:
        for start in range(0, len(trace.tokens), PASSAGE):
            if (lot := self._random.random()) < self._bars.get(trace.domain, 1):
                self._kept[trace.domain].append((lot, trace.part(start, start + PASSAGE)))
                self._n_tokens += min(PASSAGE, len(trace.tokens) - start)
            if self._n_tokens > 2 * self._max_tokens:
                self._thin()

    def passages(self, max_tokens: int | None = None) -> list[Trace]:
        return [passage for _, passage in self._in_turns(max_tokens or self._max_tokens)]

    def documents(self, max_tokens: int) -> list[Tokenized]:
        """Passages as documents of their own."""
        return [
            Tokenized(np.array(each.tokens.tolist()), max(1, len("".join(each.pieces).encode())), each.domain)
            for each in self.passages(max_tokens)
        ]

    def _in_turns(self, max_tokens: int) -> Iterator[tuple[float, Trace]]:
        ranked = (sorted(entries, key=lambda entry: entry[0]) for _, entries in sorted(self._kept.items()))
        for turn in zip_longest(*ranked):
            for entry in filter(None, turn):
                if max_tokens <= 0:
                    return
                max_tokens -= len(entry[1].tokens)
                yield entry

    def _thin(self) -> None:
        lots = {lot: len(passage.tokens) for lot, passage in self._in_turns(self._max_tokens)}
        for domain, entries in self._kept.items():
            self._bars[domain] = min([self._bars.get(domain, 1), *(lot for lot, _ in entries if lot not in lots)])
            entries[:] = [entry for entry in entries if entry[0] in lots]
        self._n_tokens = sum(lots.values())
