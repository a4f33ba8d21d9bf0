import pytest

from moelm import MoelmError
from moelm.config import load_settings, measure


@pytest.mark.parametrize(
    ("preset", "millions", "mflop"), [("nano", 4.4, 9.9), ("tiny", 51, 104), ("small", 409, 831), ("fine", 749, 834)]
)
def test_the_presets_sizes(preset, millions, mflop):
    size = measure(load_settings(preset))
    assert size.total_parameters / 1e6 == pytest.approx(millions, rel=0.005)
    assert size.flops_per_token / 1e6 == pytest.approx(mflop, rel=0.005)


def test_overrides_beat_a_file_which_beats_its_preset(tmp_path):
    file = tmp_path / "mine.toml"
    file.write_bytes(b'\xef\xbb\xbfpreset = "tiny"\r\n[moe]\r\nn_experts = 16\r\ntop_k = 4\r\ncapacity_factor = "none"')
    settings = load_settings(str(file), ["moe.top_k=3", "train.tokens=2e6", "train.optimizer=adamw"])
    assert (settings.model.d_model, settings.moe.n_experts, settings.moe.top_k) == (384, 16, 3)
    assert (settings.moe.capacity_factor, settings.train.tokens, settings.train.optimizer) == (None, 2_000_000, "adamw")


def test_one_expert_needs_no_top_k():
    assert load_settings("nano", ["moe.n_experts=1"]).moe.top_k == 1


@pytest.mark.parametrize(
    ("word", "cause"),
    [
        ("moe.n_expert=4", "unknown setting moe.n_expert; did you mean moe.n_experts"),
        ("model.top_k=1", "did you mean moe.top_k"),
        ("steps=3", "did you mean train.steps"),
        ("train.steps", "section.key=value"),
        ("train.steps=many", "train.steps=many.*integer"),
        ("train.steps=0", "train.steps=0.*greater than 0"),
        ("moe.capacity_factor=nan", "moe.capacity_factor=nan"),
        ("train.optimizer=sgd", "muon"),
        ("moe.top_k=9", r"moe.top_k \(9\) cannot exceed moe.n_experts \(8\)"),
        ("moe.top_k=1 moe.renormalize=true", "could not learn"),
        ("moe.overflow=backup moe.capacity_factor=none", "nothing overflows"),
        ("moe.overflow=backup moe.top_k=8", "no expert is left"),
        ("moe.router=hash moe.noise=1", "moe.router=hash has no scores"),
        ("moe.n_experts=2000", "1024"),
        ("model.d_model=100", "model.d_model.*model.n_heads"),
        ("model.n_kv_heads=3", "model.n_kv_heads"),
        ("model.max_seq_len=100", "train.seq_len"),
        ("train.micro_batch_size=5", "multiple"),
    ],
)
def test_a_bad_setting_is_named(word, cause):
    with pytest.raises(MoelmError, match=cause):
        load_settings("nano", word.split())


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[moe]\ntopk = 1", "moe.topk"),
        ("[moe", "not valid TOML"),
        ("steps = 3", "train.steps"),
        ("preset = 'nan'", "nano"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, text, cause):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(MoelmError, match=cause):
        load_settings(str(tmp_path / "bad.toml"))
