import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moelm import MoelmError
from moelm.data.batches import Batches


@given(st.integers(20, 300), st.integers(1, 7), st.integers(2, 19), st.integers(0, 5))
def test_each_pass_predicts_every_token_at_most_once(n_tokens, batch_size, seq_len, seed):
    batches = Batches(np.arange(n_tokens), batch_size, seq_len, seed)
    n = (n_tokens - 1) // seq_len
    rows = np.concatenate([batches[step] for step in range(2 * n // batch_size + 1)])
    assert (np.diff(rows) == 1).all()
    for epoch in (rows[:n], rows[n : 2 * n]):
        assert len(set(epoch[:, 1:].ravel())) == n * seq_len


def test_a_batch_depends_on_the_seed_and_the_step_alone():
    used, fresh, other = (Batches(np.arange(1000), 4, 8, seed) for seed in (0, 0, 1))
    walked = [used[step] for step in range(80)]
    assert np.array_equal(walked[45], fresh[45])
    assert np.array_equal(walked[3], fresh[3])
    assert not np.array_equal(walked[3], other[3])


def test_a_corpus_shorter_than_a_sequence_is_refused():
    with pytest.raises(MoelmError, match=r"7 training tokens, fewer than train\.seq_len"):
        Batches(np.arange(8), 1, 8, 0)


def test_every_batch_has_each_domain_in_proportion():
    batches = Batches(np.arange(8001), 16, 5, 0, lambda positions: (positions >= 2000).astype(int))
    assert {int((batches[step][:, 0] < 2000).sum()) for step in range(100)} <= {3, 4, 5}
