"""Each figure on routing that is built to have a known answer."""

import math

import pytest
import torch

from moelm.analysis import RoutingStatistics, Trace
from moelm.analysis.health import health
from moelm.config import load_settings


def document(experts, tokens=None, domain="a"):
    """`experts` is [T, K] for one layer, or [T, L, K]."""
    experts = torch.as_tensor(experts)
    experts = experts[:, None] if experts.ndim == 2 else experts
    tokens = torch.zeros(len(experts)).long() if tokens is None else torch.as_tensor(tokens)
    return Trace(tokens, experts, None, torch.ones(experts.shape[:2]), None, domain, 0, None)


def figures(n_experts, *documents, seq_len=256, factor=1.25):
    _, n_layers, top_k = documents[0].experts.shape
    words = [
        f"model.n_layers={n_layers}",
        f"moe.n_experts={n_experts}",
        f"moe.top_k={top_k}",
        f"train.seq_len={seq_len}",
    ]
    together, apart = (RoutingStatistics(load_settings("nano", words), factor) for _ in range(2))
    together.add(documents)
    for each in documents:
        apart.add([each])
    assert together.layers() == apart.layers()
    return together.layers()


def at_random(n_tokens, skew=0):
    return (torch.rand(n_tokens, 8) * (1 + skew * torch.arange(8))).topk(2).indices


def test_load_repetition_and_coactivation():
    (found,) = figures(5, document([[0, 1], [0, 2], [2, 1], [3, 0]]), document([[3, 0]]))
    assert found["load"] == pytest.approx([0.4, 0.2, 0.2, 0.2, 0])
    assert (found["dead_experts"], found["imbalance"], found["entropy"]) == ([4], pytest.approx(2), 1)
    # Three pairs: the last token of one document and the first of the next are none.
    assert (found["repeat_first"], found["repeat_any"]) == pytest.approx((1 / 3, 2 / 3))
    assert found["coactivation"][0] == [0, 0.25, 0.25, 0.5, 0]
    assert figures(5, document([[3, 0]]))[0]["repeat_first"] is None


def test_coactivation_counts_every_pair_of_a_set():
    (found,) = figures(8, document(torch.rand(500, 8).topk(4).indices))
    assert list(map(sum, found["coactivation"])) == pytest.approx([3] * 8)


def test_domains_and_flow():
    first, last = figures(
        4, document([[[0, 1], [2, 3]]] * 3), document([[[0, 2], [1, 3]], [[3, 2], [1, 0]]], domain="b")
    )
    assert first["domain_specialisation"] == {"a": [1, 1, 0, 0], "b": [0.5, 0, 1, 0.5]}
    assert (first["flow"][0], first["flow"][3]) == ([0, 0.25, 0.75, 0], [0, 1, 0, 0])
    assert (first["flow_chance"], last["flow"]) == ([0, 0.4, 0.6, 0], None)


def test_routing_by_the_token_by_the_next_one_and_half_by_the_token():
    tokens, table = torch.randint(200, (20_001,)), at_random(200)
    half = table[tokens[:-1]].where(torch.rand(20_000, 1) < 0.5**0.5, at_random(20_000))
    by_input, by_next, mixed = figures(
        8, document(torch.stack([table[tokens[:-1]], table[tokens[1:]], half], 1), tokens[:-1])
    )
    assert by_input["vocabulary_input"] == by_next["vocabulary_next"] == 1
    assert by_input["token_explained"] == pytest.approx(1)
    assert by_input["vocabulary_next"] == pytest.approx(by_input["vocabulary_next_chance"], abs=0.02)
    assert mixed["token_explained"] == pytest.approx(0.5, abs=0.02)


@pytest.mark.parametrize("skew", [0, 0.3])
def test_random_routing_scores_at_the_stated_chance(skew):
    (found,) = figures(8, document(at_random(60_000, skew), torch.randint(2000, (60_000,))))
    names = ["repeat_first", "vocabulary_input", "vocabulary_next", "token_explained"]
    for name in names + ["repeat_any", "imbalance"] * (not skew):
        assert found[name] == pytest.approx(found[f"{name}_chance"], abs=0.012), name
    assert skew or found["dropped"] == pytest.approx(found["dropped_chance"], abs=0.001)


def test_rare_tokens_do_not_count_as_specialised():
    (found,) = figures(8, document(at_random(1000), torch.arange(1000)))
    assert found["vocabulary_input"] is found["token_explained"] is None


def test_drops_by_position_and_domain():
    crowded, even = document([[0]] * 8), document([[0], [1]] * 2, domain="b")
    (found,) = figures(2, crowded, even, seq_len=4, factor=1.0)
    assert found["dropped_by_position"] == pytest.approx([0, 0, 2 / 3, 2 / 3])
    assert found["dropped_by_domain"] == {"a": 0.5, "b": 0}
    assert found["dropped"] == pytest.approx(1 / 3) == found["dropped_as_one_batch"]


def test_the_health_sentences_name_the_fault_and_the_remedy():
    def sentences(experts, dropped):
        return " ".join(
            health(figures(8, document(experts)), len(experts), load_settings(), {"dropped_share": dropped})
        )

    good, bad = sentences(at_random(2000), 0.001), sentences(torch.tensor([[1, 2]] * 2000), 0.3)
    assert good.startswith("No layer has collapsed")
    assert "aux_loss_weight" not in good
    for words in (
        "collapsed in layer 0",
        "moe.aux_loss_weight",
        "got no token: 6 (0:0, 0:3",
        "30.0%",
        "capacity_factor",
    ):
        assert words in bad
    assert "too few" in sentences(at_random(20), 0)
    assert figures(8, document(at_random(20)))[0]["entropy_chance"] == math.log(8)
