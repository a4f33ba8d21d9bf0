import math

import pandas as pd
import pytest
import torch
from torch.nn import functional as F

import moelm
from moelm import MoelmError
from moelm.analysis.sample import Sample
from moelm.analysis.table import tabulated
from moelm.checkpoint import step_folders

TEXT = "The 猫 sees a 🦉.\n" * 9


@pytest.fixture(scope="module")
def lm(run):
    return moelm.load(run, "cpu")


def test_a_trace_is_what_plain_passes_over_each_window_give(lm):
    trace, ids = lm.trace(TEXT), torch.tensor([lm.tokenizer.end_of_text, *lm.tokenizer.encode(TEXT)])
    logits, passes = zip(*(lm.model(window[None]) for window in ids.split(64)), strict=True)
    assert len(passes) > 1
    for name, read in {
        "experts": lambda r: r.experts,
        "weights": lambda r: r.weights,
        "entropy": lambda r: torch.distributions.Categorical(logits=r.scores).entropy(),
    }.items():
        expected = torch.cat([torch.stack(list(map(read, routings)), 1) for routings in passes])[1:]
        torch.testing.assert_close(getattr(trace, name), expected)
    torch.testing.assert_close(trace.loss, F.cross_entropy(torch.cat(logits, 1)[0, :-1], ids[1:], reduction="none"))
    assert [TEXT[start:end] for start, end in trace.offsets] == trace.pieces
    assert "".join(trace.pieces) == TEXT == "".join("".join(trace.part(n, n + 3).pieces) for n in range(0, 200, 3))
    assert lm.trace("").experts.shape == (0, 2, 2)


def test_a_trace_displays_itself_with_markup_as_text(lm):
    page = lm.trace("<")._repr_html_()
    assert page.count("&lt;<sub>") == 2


def test_the_table_has_a_row_per_assignment_and_replaces_no_other_file(lm, tmp_path, monkeypatch):
    monkeypatch.setattr("moelm.analysis.table.ROW_GROUP", 100)
    traces = lm.trace([TEXT, "1 + 1", "The"])
    for _ in range(2):
        assert list(tabulated(traces, tmp_path / "t.parquet")) == traces
    frame = pd.read_parquet(tmp_path / "t.parquet")
    assert len(frame) == sum(trace.experts.numel() for trace in traces)
    for row in frame.itertuples():
        trace, at = traces[row.document], row.position
        assert (row.expert, row.weight) == (
            trace.experts[at, row.layer, row.choice],
            trace.weights[at, row.layer, row.choice],
        )
        assert (row.token_id, row.token, [row.start, row.end]) == (
            trace.tokens[at],
            trace.pieces[at],
            trace.offsets[at].tolist(),
        )
        assert (row.loss, row.entropy, row.domain) == (trace.loss[at], trace.entropy[at, row.layer], "text")

    (tmp_path / "notes").write_text("mine")
    with pytest.raises(MoelmError, match="not a routing table"):
        list(tabulated(traces, tmp_path / "notes"))


def test_the_sample_stays_small_and_spans_every_domain_and_the_whole_corpus(lm, corpus):
    sample = Sample(600)
    for trace in lm.traces(corpus):
        sample.add(trace)
        assert sum(len(passage.tokens) for kept in sample._kept.values() for _, passage in kept) < 1400
    passages = sample.passages()
    assert [each.domain for each in passages[:4]] == ["sums", "tales"] * 2
    assert min(each.document for each in passages) < 50 < 150 < max(each.document for each in passages)


def test_ablation_finds_an_expert_that_does_nothing_and_equals_pruning_by_hand(run, data):
    lm = moelm.load(run, "cpu")
    layer = lm.model.moe_layers[1]
    layer.router.data.zero_()
    layer.selection_bias = torch.tensor([-1.0, 0.1, 0.2, 0.0])  # Expert 0 is never chosen.
    analysis = lm.analyze(data.folder)
    analysis.ablate()
    assert analysis.layers[1]["ablation"]["experts"][0] == {"loss": 0, "domains": {"sums": 0, "tales": 0}}
    assert analysis.layers[0]["ablation"]["random"]["loss"] != 0
    assert "Routing has collapsed in layer 1" in analysis.health()[0]

    first, before = lm.model.moe_layers[0], lm.evaluate(data.folder)["loss"]
    first.n_experts = 3
    for parameter in first.parameters():
        parameter.data = parameter.data[:3]
    rise = lm.evaluate(data.folder)["loss"] - before
    assert analysis.layers[0]["ablation"]["experts"][3]["loss"] == pytest.approx(rise, abs=1e-5)


def test_saturation_is_the_overlap_with_each_earlier_checkpoint(lm, run):
    analysis = lm.analyze(text=TEXT[:40])
    analysis.saturate()
    earlier, final = step_folders(run)[:-1], lm.trace(TEXT[:40]).experts[:, 1].tolist()
    assert len(earlier) >= 2
    for folder, found in zip(earlier, analysis.layers[1]["saturation"], strict=True):
        then = moelm.load(folder, "cpu").trace(TEXT[:40]).experts[:, 1].tolist()
        shared = [len(set(a) & set(b)) / 2 for a, b in zip(then, final, strict=True)]
        assert found == {"step": int(folder.name[5:]), "overlap": pytest.approx(math.fsum(shared) / len(shared))}
