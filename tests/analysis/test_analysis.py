import pyarrow.parquet as pq
import pytest
import torch

import moelm
from moelm import MoelmError
from moelm.analysis import RoutingStatistics, Trace
from moelm.analysis.table import tabulated

TEXT = "The 猫 sees a 🦉.\n" * 9


def figures(n_experts, *documents):
    """The only layer's figures, for documents given as each token's experts."""
    statistics = RoutingStatistics(1, n_experts, len(documents[0][0]))
    for experts in map(torch.as_tensor, documents):
        statistics.add(Trace(torch.zeros(len(experts)), experts[:, None], None, "", None))
    return statistics.layers()[0]


def test_a_trace_is_the_routing_of_plain_passes_over_each_window(run):
    lm = moelm.load(run, "cpu")
    trace = lm.trace(TEXT)
    windows = torch.tensor([lm.tokenizer.end_of_text, *lm.tokenizer.encode(TEXT)]).split(64)
    assert len(windows) > 1
    for name in ("experts", "weights"):
        passes = [torch.stack([getattr(r, name) for r in lm.model(window[None])[1]], 1) for window in windows]
        torch.testing.assert_close(getattr(trace, name), torch.cat(passes)[1:])
    assert "".join(trace.pieces) == TEXT
    assert lm.trace("").experts.shape == (0, 2, 2)


def test_figures_of_routing_with_a_known_answer():
    found = figures(5, [[0, 1], [0, 2], [2, 1], [3, 0]], [[3, 0]])
    assert found["load"] == pytest.approx([0.4, 0.2, 0.2, 0.2, 0])
    assert (found["dead_experts"], found["imbalance"]) == ([4], pytest.approx(2))
    # Three pairs: the last token of one document and the first of the next are none.
    assert (found["repeat_first"], found["repeat_any"]) == pytest.approx((1 / 3, 2 / 3))
    assert figures(5, [[3, 0]])["repeat_first"] is None


def test_random_routing_repeats_at_the_stated_chance():
    even = figures(8, torch.rand(40_000, 8).topk(2).indices)
    assert even["repeat_any"] == pytest.approx(even["repeat_any_chance"], abs=0.01)
    uneven = figures(8, (torch.rand(40_000, 8) * torch.arange(8)).topk(2).indices)
    assert uneven["repeat_first"] == pytest.approx(uneven["repeat_first_chance"], abs=0.01)
    assert uneven["repeat_first_chance"] > 0.25


def test_the_table_has_a_row_per_assignment_and_replaces_no_other_file(run, tmp_path, monkeypatch):
    monkeypatch.setattr("moelm.analysis.table.ROW_GROUP", 100)
    traces = [moelm.load(run).trace(text) for text in (TEXT, "1 + 1")]
    for _ in range(2):
        assert list(tabulated(traces, tmp_path / "t.parquet")) == traces
    rows = pq.read_table(tmp_path / "t.parquet").to_pylist()
    assert len(rows) == sum(trace.experts.numel() for trace in traces)
    for row in rows:
        trace, cell = traces[row["document"]], (row["position"], row["layer"], row["choice"])
        assert (row["expert"], row["weight"]) == (trace.experts[cell], trace.weights[cell])
        assert (row["token_id"], row["token"]) == (trace.tokens[cell[0]], trace.pieces[cell[0]])

    (tmp_path / "notes").write_text("mine")
    with pytest.raises(MoelmError, match="not a routing table"):
        list(tabulated(traces, tmp_path / "notes"))
