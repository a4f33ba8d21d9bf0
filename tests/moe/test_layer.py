import pytest
import torch
from torch.utils.checkpoint import checkpoint

import moelm
from moelm import MoE, MoelmError


def test_it_works_alone_on_any_leading_dimensions():
    layer = moelm.MoE(d_model=16, d_expert=24, n_experts=8, top_k=2, capacity_factor=1.25)
    for shape in [(16,), (5, 16), (2, 3, 4, 16), (0, 16)]:
        y, routing = layer(torch.randn(shape))
        (y.sum() + 0.01 * routing.balance_loss()).backward()
        assert y.shape == shape
        assert routing.experts.shape == (y.numel() // 16, 2)
    assert all(parameter.grad.isfinite().all() for parameter in layer.parameters())


def test_the_loop_equals_a_formula_over_all_experts():
    layer = MoE(6, 5, 4, 2, None, "loop").double()
    x = torch.randn(9, 6, dtype=torch.float64)
    probs = (x @ layer.router.T).softmax(-1)
    gates = probs * (probs >= probs.sort(-1).values[:, -2:-1])
    gate, up = torch.einsum("td,efd->tef", x, layer.gate_up).split(5, -1)
    outputs = torch.einsum("tef,edf->ted", gate * gate.sigmoid() * up, layer.down)
    torch.testing.assert_close(layer(x)[0], torch.einsum("te,ted->td", gates / gates.sum(-1, True), outputs))


def test_masked_tokens_change_no_output_loss_count_drop_or_gradient():
    layer, x, mask = MoE(16, 8, 4, 2, 0.75), torch.randn(3, 20, 16), torch.rand(3, 20) < 0.6
    mask[0, 0] = False

    def results(*inputs):
        y, routing = layer(*inputs)
        gradients = torch.autograd.grad(y.sum() + routing.balance_loss() + routing.z_loss(), list(layer.parameters()))
        return y, [routing.balance_loss(), routing.z_loss(), routing.demand, routing.filled, *gradients]

    padded, padded_rest = results(x.where(mask[..., None], torch.nan), mask)
    alone, alone_rest = results(x[mask])
    assert (alone_rest[2] > alone_rest[3]).any()
    torch.testing.assert_close(padded[mask], alone)
    torch.testing.assert_close(padded_rest, alone_rest)
    assert not padded[~mask].any()


def test_a_batch_that_is_all_padding_gives_zeros():
    y, routing = MoE(8, 8)(torch.randn(4, 8), torch.zeros(4))
    assert not y.any()
    assert routing.balance_loss() == routing.z_loss() == routing.dropped_share() == 0


@pytest.mark.parametrize(("n_experts", "top_k"), [(2, 1), (2, 2), (8, 1), (8, 2), (8, 8)])
def test_the_router_learns_from_the_task_alone(n_experts, top_k):
    layer = MoE(16, 16, n_experts, top_k)
    layer(torch.randn(64, 16))[0].square().sum().backward()
    assert layer.router.grad.norm() > 1e-5


@pytest.mark.parametrize("backend", ["loop", "portable"])
def test_later_tokens_never_change_earlier_outputs(backend):
    layer = MoE(16, 8, 8, 2, 0.75, backend).double()
    for cut in range(2, 40, 2):
        x = torch.randn(40, 16, dtype=torch.float64)
        (y, routing), (changed, other) = layer(x), layer(torch.cat([x[:cut], torch.randn_like(x[cut:])]))
        assert routing.dropped_share() > 0
        assert torch.equal(routing.kept[:cut], other.kept[:cut])
        # A matrix product's last bits depend on its number of rows.
        torch.testing.assert_close(y[:cut], changed[:cut], rtol=0, atol=1e-14)


def test_evaluation_is_dropless_ignores_the_seed_and_leaves_its_input():
    layer, x = MoE(16, 8, capacity_factor=0.1).eval(), torch.randn(30, 16)
    before, (y, routing) = x.clone(), layer(x)
    torch.manual_seed(1)
    assert torch.equal(layer(x)[0], y)
    assert torch.equal(x, before)
    assert routing.kept.all()


def test_near_ties_choose_as_in_fp32_under_autocast():
    layer = MoE(2, 4, 4, 1)
    layer.router.data = torch.tensor([[1.0, 0], [1.0005, 0], [1.001, 0], [1.0002, 0]])
    with torch.autocast("cpu", torch.bfloat16):
        y, routing = layer(torch.ones(3, 2))
    assert routing.experts.tolist() == [[2]] * 3
    assert (y.dtype, routing.scores.dtype, routing.weights.dtype) == (torch.bfloat16, torch.float32, torch.float32)


def test_large_counts_stay_exact_in_a_bf16_layer():
    layer = MoE(2, 2, 2, 1, None).bfloat16()
    layer.router.data = torch.eye(2).bfloat16()
    x = torch.eye(2).bfloat16().repeat_interleave(torch.tensor([40_840, 40_841]), 0)
    assert layer(x)[1].demand.tolist() == [40_840, 40_841]


def test_activation_checkpointing_changes_no_count_or_gradient():
    layer, x = MoE(16, 8, capacity_factor=1.0), torch.randn(50, 16)
    found = []
    for y, routing in (layer(x), checkpoint(layer, x, use_reentrant=False)):
        gradients = torch.autograd.grad(y.sum() + routing.balance_loss(), list(layer.parameters()))
        found.append([routing.demand, routing.filled, *gradients])
    torch.testing.assert_close(*found, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        (lambda: MoE(8, 8, n_experts=2, top_k=3), "top_k"),
        (lambda: MoE(8, 0), "d_expert"),
        (lambda: MoE(8, 8, capacity_factor=0), "capacity_factor"),
        (lambda: MoE(8, 8, backend="tritton"), "did you mean triton"),
        (lambda: MoE(8, 8)(torch.zeros(2, 16)), "d_model is 8"),
        (lambda: MoE(8, 8)(torch.zeros(2, 3, 8), torch.ones(3, 2)), "mask"),
    ],
)
def test_impossible_requests_name_their_cause(build, cause):
    with pytest.raises(MoelmError, match=cause):
        build()
