"""Training batches, as a pure function of the seed and the step."""

import numpy as np

from moelm.errors import MoelmError


class Batches:
    """Each pass cuts the tokens into sequences at a new offset, and takes every one of them once, in a new order."""

    def __init__(self, tokens: np.ndarray, batch_size: int, seq_len: int, seed: int) -> None:
        self._tokens, self._batch_size, self._seq_len, self._seed = tokens, batch_size, seq_len, seed
        self.n_sequences, self._slack = divmod(len(tokens) - 1, seq_len)
        if not self.n_sequences:
            raise MoelmError(
                f"the corpus has {len(tokens) - 1} training tokens, fewer than train.seq_len ({seq_len}); add text"
            )
        self._epoch, self._starts = -1, np.empty(0, np.int64)

    def __getitem__(self, step: int) -> np.ndarray:
        """[batch_size, seq_len + 1]: the inputs, and one more token for the last target."""
        sequences = range(step * self._batch_size, (step + 1) * self._batch_size)
        starts = [self._start(*divmod(sequence, self.n_sequences)) for sequence in sequences]
        return np.stack([self._tokens[start : start + self._seq_len + 1] for start in starts], dtype=np.int64)

    def _start(self, epoch: int, rank: int) -> int:
        if epoch != self._epoch:
            # NumPy keeps a bit generator's raw output the same across releases, but not that of its shuffles.
            draws = np.random.PCG64([self._seed, epoch]).random_raw(self.n_sequences + 1)
            offset = int(draws[0]) % (self._slack + 1)
            self._epoch, self._starts = epoch, offset + draws[1:].argsort(kind="stable") * self._seq_len
        return int(self._starts[rank])
