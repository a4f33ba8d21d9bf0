"""The counts behind the figures. Their size depends on the model alone, never on the length of the corpus."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
import torch

from moelm.analysis.trace import Trace
from moelm.config import Settings
from moelm.moe.routing import capacity

POSITION_BINS = 16


class Counts:
    def __init__(self, settings: Settings, capacity_factor: float) -> None:
        L, E, K = self.shape = settings.model.n_layers, settings.moe.n_experts, settings.moe.top_k
        self.capacity_factor, self.length = capacity_factor, settings.train.seq_len
        self.n_documents = self.n_tokens = self.n_pairs = 0
        self.entropy = np.zeros(L)
        self.choices = np.zeros((L, K, E), np.int64)
        self.repeats = np.zeros((2, L), np.int64)
        """Neighbouring tokens with the same first expert, and with any in common."""
        self.together = np.zeros((L, E, E), np.int64)
        self.flow = np.zeros((L - 1, E, E), np.int64)
        # By id first: the system gives memory only to the pages of ids that occur.
        self.by_input, self.by_next = np.zeros((2, settings.model.vocab_size, L, E), np.uint32)
        self.by_domain: dict[str, np.ndarray] = defaultdict(lambda: np.zeros((2, L, E), np.int64))
        """Assignments, and those over capacity."""
        self.by_position = np.zeros((2, L, min(POSITION_BINS, self.length)), np.int64)
        """The same two."""

    def add(self, traces: Sequence[Trace]) -> None:
        """Whole documents. Pairs of neighbouring tokens never span two."""
        (L, E, K), lengths = self.shape, [len(trace.tokens) for trace in traces]
        tokens, experts, entropy = (
            torch.cat([getattr(trace, name) for trace in traces]).numpy() for name in ("tokens", "experts", "entropy")
        )
        positions = np.concatenate([np.arange(length) for length in lengths])
        seconds = np.flatnonzero(positions)  # Tokens that follow another.
        self.n_documents += len(traces)
        self.n_tokens += len(tokens)
        self.n_pairs += len(seconds)
        self.entropy += entropy.sum(0, dtype=np.float64)
        domains, owners = np.unique([trace.domain for trace in traces], return_inverse=True)
        domain = np.repeat(owners, lengths)[:, None]
        within = (positions % self.length)[:, None]
        place = within * self.by_position.shape[2] // self.length

        for layer in range(L):
            chosen = np.ascontiguousarray(experts[:, layer])
            self.choices[layer] += _tally((K, E), np.arange(K), chosen)
            same = chosen[seconds, :, None] == chosen[seconds - 1, None, :]
            self.repeats[:, layer] += same[:, 0, 0].sum(), same.any((1, 2)).sum()
            self.together[layer] += _tally((E, E), chosen[:, :, None], chosen[:, None, :])
            if layer:
                self.flow[layer - 1] += _tally((E, E), experts[:, layer - 1, 0], chosen[:, 0])
            for table, ids, sets in (
                (self.by_input, tokens, chosen),
                (self.by_next, tokens[seconds], chosen[seconds - 1]),
            ):
                np.add.at(table.reshape(-1), ((ids[:, None] * L + layer) * E + sets).ravel(), np.uint32(1))
            over = self._over_capacity(chosen, np.cumsum(within == 0) - 1)
            self.by_position[:, layer] += _tally((2, self.by_position.shape[2]), over, place)[::-1].cumsum(0)[::-1]
            for name, counts in zip(domains, _tally((len(domains), 2, E), domain, over, chosen), strict=True):
                self.by_domain[str(name)][:, layer] += counts.sum(0), counts[1]

    def _over_capacity(self, chosen: np.ndarray, sequences: np.ndarray) -> np.ndarray:
        """[T, K] 1 where an assignment would find its buffer full, if each sequence were a batch of its own."""
        _, E, K = self.shape
        queues = (sequences[:, None] * E + chosen).ravel()
        order, sizes = queues.argsort(kind="stable"), np.bincount(queues)
        places = np.empty_like(queues)
        places[order] = np.arange(len(queues)) - (sizes.cumsum() - sizes)[queues[order]]
        limits = capacity(self.capacity_factor, torch.from_numpy(np.bincount(sequences) * K), E).numpy()
        return (places.reshape(chosen.shape) >= limits[sequences, None]).astype(np.int64)


def _tally(shape: tuple[int, ...], *indices: np.ndarray) -> np.ndarray:
    """How often each combination of the broadcast indices occurs."""
    return np.bincount(np.ravel_multi_index(indices, shape).ravel(), minlength=np.prod(shape)).reshape(shape)
