"""Training batches, as a pure function of the seed and the step."""

from collections.abc import Callable

import numpy as np

from moelm.errors import MoelmError


class Batches:
    """Each pass cuts the tokens into sequences at a new offset, and takes every one of them once, in a new order.

    Each domain is spread evenly over the pass. Experts specialise by domain, so a batch that happened to be rich in one
    would overflow their buffers.
    """

    def __init__(
        self,
        tokens: np.ndarray,
        batch_size: int,
        seq_len: int,
        seed: int,
        domains_at: Callable[[np.ndarray], np.ndarray] = np.zeros_like,
    ) -> None:
        """`domains_at` gives the domain numbers at some positions in `tokens`."""
        self._tokens, self._domains_at = tokens, domains_at
        self._batch_size, self._seq_len, self._seed = batch_size, seq_len, seed
        self._n_sequences, self._slack = divmod(len(tokens) - 1, seq_len)
        if not self._n_sequences:
            raise MoelmError(
                f"the corpus has {len(tokens) - 1} training tokens, fewer than train.seq_len ({seq_len}); add text"
            )
        self._epoch, self._starts = -1, np.empty(0, np.int64)

    def __getitem__(self, step: int) -> np.ndarray:
        """[batch_size, seq_len + 1]: the inputs, and one more token for the last target."""
        rows = []
        for sequence in range(step * self._batch_size, (step + 1) * self._batch_size):
            epoch, rank = divmod(sequence, self._n_sequences)
            if epoch != self._epoch:
                self._epoch, self._starts = epoch, self._shuffled_starts(epoch)
            rows.append(self._tokens[self._starts[rank] :][: self._seq_len + 1])
        return np.stack(rows, dtype=np.int64)

    def _shuffled_starts(self, epoch: int) -> np.ndarray:
        # NumPy keeps a bit generator's raw output the same across releases, but not that of its shuffles.
        draw = np.random.PCG64([self._seed, epoch]).random_raw
        starts = int(draw()) % (self._slack + 1) + np.arange(self._n_sequences) * self._seq_len
        domains = self._domains_at(starts + self._seq_len // 2)
        starts = starts[np.lexsort((draw(len(starts)), domains))]
        # A domain's n sequences, now shuffled, fall at equal intervals of 1 / n through the pass.
        times = [(np.arange(n) + int(draw()) / 2**64) / n for n in np.bincount(domains) if n]
        return starts[np.concatenate(times).argsort(kind="stable")]
