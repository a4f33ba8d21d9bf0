import pytest
import torch

from moelm import MoelmError
from moelm.generate import Sampling
from moelm.generate.sampling import pick

PROBS = torch.tensor([0.1, 0.5, 0.0, 0.15, 0.25])


@pytest.mark.parametrize(
    ("options", "odds"),
    [
        ({"temperature": 1}, PROBS.tolist()),
        ({"temperature": 0.5}, (PROBS**2).tolist()),
        ({"temperature": 0}, [0, 1, 0, 0, 0]),
        ({"temperature": 1e-60}, [0, 1, 0, 0, 0]),
        ({"temperature": 1, "top_k": 2}, [0, 0.5, 0, 0, 0.25]),
        ({"temperature": 1, "top_k": 99}, PROBS.tolist()),
        ({"temperature": 1, "top_p": 0.8}, [0, 0.5, 0, 0.15, 0.25]),
        ({"temperature": 1, "min_p": 0.4}, [0, 0.5, 0, 0, 0.25]),
        ({"temperature": 0.5, "min_p": 0.05}, [0, 0.25, 0, 0.0225, 0.0625]),
        ({"temperature": 1, "top_p": 0.01}, [0, 1, 0, 0, 0]),
        ({"temperature": 1, "top_k": 3, "top_p": 0.8}, [0, 0.5, 0, 0, 0.25]),
    ],
)
def test_evenly_spread_draws_give_the_expected_shares(options, odds):
    sampling = Sampling(**options)
    picks = pick(sampling.narrowed(PROBS.log().expand(2000, -1)), sampling.scale, torch.arange(2000) / 2000)
    shares = picks.bincount(minlength=5) / 2000
    assert shares.tolist() == pytest.approx([odd / sum(odds) for odd in odds], abs=1e-3)
    assert not shares[torch.tensor(odds) == 0].any()


@pytest.mark.parametrize(
    "options",
    [{"temperature": -1}, {"top_k": 0}, {"top_p": 0}, {"top_p": 1.5}, {"seed": -1}, {"min_p": 2}, {"stop": [""]}],
)
def test_impossible_options_are_refused(options):
    with pytest.raises(MoelmError, match=next(iter(options)).replace("_", "-")):
        Sampling(**options)
