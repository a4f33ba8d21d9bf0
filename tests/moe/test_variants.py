"""Each option of the layer against a formula of its own."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from moelm import MoE, MoelmError
from moelm.moe.routing import route


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
@pytest.mark.parametrize(("top_k", "renormalize"), [(1, False), (3, False), (3, True), (5, True)])
def test_scores_weights_bias_gelu_and_a_shared_expert(scoring, top_k, renormalize):
    options = {"scoring": scoring, "renormalize": renormalize, "balance": "bias" if top_k < 5 else "loss"}
    layer, x = MoE(6, 4, 5, top_k, None, activation="gelu", d_shared=3, d_out=7, **options), torch.randn(40, 6)
    bias = layer.selection_bias.normal_(0, 0.2) if top_k < 5 else 0

    def gelu(values):
        return values * (1 + torch.erf(values / math.sqrt(2))) / 2

    scores = (x @ layer.router.T).softmax(-1) if scoring == "softmax" else (x @ layer.router.T).sigmoid()
    gates = scores * (scores + bias >= (scores + bias).sort(-1).values[:, -top_k, None])
    gates = gates / gates.sum(-1, True) if renormalize else gates
    routed = torch.einsum("te,tef,eof->to", gates, gelu(torch.einsum("td,efd->tef", x, layer.gate_up)), layer.down)
    shared = (x @ layer.shared_router.T).sigmoid() * (gelu(x @ layer.shared_gate_up.T) @ layer.shared_down.T)
    torch.testing.assert_close(layer(x)[0], routed + shared)


@given(st.integers(1, 60), st.integers(3, 7), st.integers(1, 2), st.sampled_from([0.25, 0.5, 1.0]))
def test_backups_take_a_reserve_in_token_order(n_tokens, n_experts, top_k, factor):
    scores = torch.randn(n_tokens, n_experts) + torch.arange(n_experts)
    routing, capacity = route(scores, top_k, factor, backup=True), math.ceil(factor * top_k * n_tokens / n_experts)
    asked, spare, expected = [0] * n_experts, [math.ceil(capacity / 4)] * n_experts, []
    for ranking in scores.argsort(-1, descending=True).tolist():
        runners_up = ranking[top_k:]
        for expert in ranking[:top_k]:
            asked[expert] += 1
            if asked[expert] > capacity:
                expert = runners_up.pop(0) if runners_up else -1
                if expert >= 0:
                    spare[expert] -= 1
                    expert = expert if spare[expert] >= 0 else -1
            expected.append(expert)
    assert routing.experts.where(routing.kept, -1).flatten().tolist() == expected
    for expert, filled in enumerate(routing.filled.tolist()):
        assert sorted(routing.places[routing.kept & (routing.experts == expert)].tolist()) == list(range(filled))


def test_with_backups_later_tokens_never_change_earlier_outputs():
    layer = MoE(16, 8, 8, 2, 0.75, overflow="backup").double()
    for cut in range(20, 60, 2):
        x = torch.randn(60, 16, dtype=torch.float64)
        (y, routing), (changed, _) = layer(x), layer(torch.cat([x[:cut], torch.randn_like(x[cut:])]))
        assert (routing.experts != routing.scores.topk(2).indices).any()
        torch.testing.assert_close(y[:cut], changed[:cut], rtol=0, atol=1e-14)


def test_the_bias_alone_evens_out_a_skewed_router_and_survives_a_cast():
    layer, x = MoE(16, 8, capacity_factor=None, balance="bias"), torch.randn(512, 16) + 1
    assert layer(x)[1].load().max() > 0.25
    assert not layer.selection_bias.any()
    for _ in range(150):
        layer.update_bias(layer(x)[1].demand, 0.002)
    assert layer(x)[1].load().max() < 0.15
    before = layer.selection_bias.clone()
    assert torch.equal(layer.bfloat16().selection_bias, before)


def test_hash_routing_goes_by_the_id_alone_and_is_even():
    layer, ids = MoE(4, 4, 8, 2, None, router="hash"), torch.arange(8000)
    first, second = (layer(torch.randn(8000, 4), token_ids=ids)[1] for _ in range(2))
    assert torch.equal(first.experts, second.experts)
    assert first.experts[:4].tolist() == [[4, 6], [4, 1], [1, 2], [4, 7]]  # Stored models depend on it.
    assert (first.weights == 0.5).all()
    assert (first.load() - 1 / 8).abs().max() < 0.01
    assert len(first.experts.unique(dim=0)) == 56
    with pytest.raises(MoelmError, match="token_ids"):
        layer(torch.randn(3, 4))


def test_noise_acts_in_training_only():
    layer, x = MoE(8, 8, capacity_factor=None, noise=1.0), torch.randn(50, 8)
    assert (layer(x)[1].scores - x @ layer.router.T).std().item() == pytest.approx(1, abs=0.15)
    torch.testing.assert_close(layer.eval()(x)[1].scores, x @ layer.router.T)


def test_a_user_s_router_chooses_and_learns():
    router = nn.Sequential(nn.Linear(8, 5), nn.Tanh(), nn.Linear(5, 4))
    x = torch.randn(30, 8)
    y, routing = MoE(8, 8, 4, router=router)(x)
    y.square().sum().backward()
    assert torch.equal(routing.experts, router(x).topk(2).indices)
    assert router[0].weight.grad.norm() > 1e-5
    with pytest.raises(MoelmError, match=r"the router gave \(30, 4\)"):
        MoE(8, 8, 6, router=router)(x)


def test_1024_experts():
    layer, x = MoE(8, 4, 1024, 4, None), torch.randn(300, 8)
    y, _ = layer(x)
    layer.backend = "loop"
    torch.testing.assert_close(y, layer(x)[0])
