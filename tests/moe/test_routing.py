import math
from fractions import Fraction

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from moelm.moe.routing import route
from moelm.train.loss import losses


def scores_choosing(pairs, n_experts):
    return torch.zeros(len(pairs), n_experts).scatter(1, torch.tensor(pairs), 30.0)


@given(
    n_tokens=st.integers(1, 70),
    n_experts=st.integers(1, 9),
    top_k=st.integers(1, 4),
    factor=st.sampled_from(["0.1", "0.5", "1", "1.1", "1.25", "100"]),
    skew=st.sampled_from([0, 2, 100]),
    masked=st.booleans(),
)
def test_places_go_in_token_order_until_a_buffer_is_full(n_tokens, n_experts, top_k, factor, skew, masked):
    top_k = min(top_k, n_experts)
    mask = torch.rand(n_tokens) < (0.6 if masked else 2)
    routing = route(torch.randn(n_tokens, n_experts) + skew * torch.arange(n_experts), top_k, float(factor), mask)

    capacity = math.ceil(Fraction(factor) * top_k * int(mask.sum()) / n_experts)
    demand, kept = [0] * n_experts, []
    for real, experts in zip(mask.tolist(), routing.experts.tolist(), strict=True):
        kept.append([real and demand[expert] < capacity for expert in experts])
        for expert in experts:
            demand[expert] += real
    assert routing.kept.tolist() == kept
    assert routing.demand.tolist() == demand
    assert routing.filled.tolist() == [min(count, capacity) for count in demand]


def test_capacity_is_not_rounded_up_by_float_error():
    assert route(scores_choosing([(0, 1)] * 200, 8), 2, 1.1).filled[0] == 55


@pytest.mark.parametrize("top_k", [1, 2, 5])
def test_weights_and_losses_equal_the_formulas_in_float64(top_k):
    scores = 3 * torch.randn(50, 8) + torch.arange(8)
    routing = route(scores, top_k, 0.5)

    exps = np.exp(scores.double().numpy())
    probs = exps / exps.sum(1, keepdims=True)
    experts = np.argsort(-probs, 1)[:, :top_k]
    weights = np.take_along_axis(probs, experts, 1)
    share = np.bincount(experts.ravel(), minlength=8) / experts.size
    assert routing.experts.tolist() == experts.tolist()
    np.testing.assert_allclose(routing.weights, weights / weights.sum(1, keepdims=True) if top_k > 1 else weights, 1e-5)
    assert routing.balance_loss().item() == pytest.approx(8 * share @ probs.mean(0), rel=1e-5)
    assert routing.z_loss().item() == pytest.approx(np.mean(np.log(exps.sum(1)) ** 2), rel=1e-5)
    assert routing.dropped_share().item() == pytest.approx(1 - routing.kept.float().mean().item())


@pytest.mark.parametrize(("n_experts", "top_k"), [(1, 1), (4, 1), (8, 2), (7, 3), (64, 8), (4, 4)])
def test_perfect_balance_scores_one(n_experts, top_k):
    pairs = [[(token + choice) % n_experts for choice in range(top_k)] for token in range(n_experts)]
    assert route(scores_choosing(pairs, n_experts), top_k).balance_loss().item() == pytest.approx(1)


def test_layers_collapsed_on_different_pairs_score_as_collapsed():
    routings = [route(scores_choosing([(2 * layer, 2 * layer + 1)] * 16, 8), 2) for layer in range(4)]
    balance = losses(torch.randn(16, 4), torch.randn(5, 4), torch.zeros(16, dtype=torch.long), routings)[1]
    assert balance.item() == pytest.approx(4)


def test_the_balance_loss_alone_evens_out_a_skewed_router():
    x = torch.randn(512, 16) + 1
    router = (0.2 * torch.randn(8, 16) + 0.3 * (torch.arange(8) < 2)[:, None]).requires_grad_()
    assert route(x @ router.T, 2).load().max() > 0.4
    small, large = (torch.autograd.grad(w * route(x @ router.T, 2).balance_loss(), router)[0] for w in (0.01, 0.03))
    torch.testing.assert_close(large, 3 * small)

    optimizer = torch.optim.SGD([router], 0.1)
    for _ in range(200):
        optimizer.zero_grad()
        route(x @ router.T, 2).balance_loss().backward()
        optimizer.step()
    assert route(x @ router.T, 2).load().max() < 0.15
