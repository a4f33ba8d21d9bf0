import pytest
import torch

from moelm import MoelmError
from moelm.config import TrainSettings, load_settings
from moelm.parallel import World
from moelm.train import plan as planning
from moelm.train.plan import last_step, plan
from moelm.train.recipe import schedule
from tests.helpers import CPU


@pytest.mark.parametrize(
    ("n_tokens", "words", "steps"),
    [
        (4096 * 1000, [], 1000),
        (10**10, [], 20 * 4_396_160 // 4096),
        (4096 * 100, [], 200),
        (4096 * 10, [], 40),
        (10**6, ["train.tokens=4097"], 2),
        (4096 * 100, ["train.passes=2.5"], 250),
        (10**6, ["train.tokens=1e6", "train.steps=7"], 7),
        (10**6, ["train.minutes=2"], None),
    ],
)
def test_the_run_s_length(n_tokens, words, steps):
    assert last_step(plan(load_settings("nano", words), n_tokens, CPU), n_tokens) == steps


def test_the_batch_is_split_to_fit_or_refused(monkeypatch):
    def micro_batch(gib, *words):
        monkeypatch.setattr(planning, "memory_bytes", lambda device: gib * 2**30)
        return planning.micro_batch_size(load_settings("small", words), World(torch.device("cuda")), torch.bfloat16)

    assert micro_batch(78) == 32
    assert micro_batch(12) in (1, 2, 4, 8)
    assert micro_batch(12, "train.recompute=true") > micro_batch(12)
    with pytest.raises(MoelmError, match="smaller preset"):
        micro_batch(6)


def test_the_schedule_rises_holds_and_falls():
    factors = [
        schedule(TrainSettings(warmup_steps=10, decay_share=0.6), step, step / 100) for step in (0, 4, 9, 40, 70, 99)
    ]
    assert factors == pytest.approx([0.1, 0.5, 1, 1, 0.5, 1 / 60])
