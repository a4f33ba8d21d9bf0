import pytest
import torch

from moelm.bench.peer import mixtral
from moelm.config import PRESETS, load_settings, measure
from moelm.model import Transformer
from tests.helpers import random_model


@pytest.mark.parametrize(
    "overrides",
    [
        ["model.d_model=48", "model.n_heads=6", "model.rope_theta=321.0", "moe.d_expert=170"],
        ["model.n_kv_heads=4", "moe.n_experts=7", "moe.top_k=3", "model.norm_eps=0.01"],
        ["model.n_kv_heads=1", "moe.n_experts=1"],
    ],
)
def test_logits_and_experts_equal_transformers_mixtral(overrides):
    model, tokens = random_model(*overrides), torch.randint(320, (3, 32))
    logits, routings = model(tokens)
    expected = mixtral(model, torch.float32, "eager").eval()(tokens, output_router_logits=True)
    assert expected.logits.std() > 1
    torch.testing.assert_close(logits, expected.logits, rtol=0, atol=1e-4)
    for routing, scores in zip(routings, expected.router_logits, strict=True):
        assert torch.equal(routing.experts, scores.topk(model.settings.moe.top_k).indices)


def test_gradients_equal_transformers_mixtral():
    model, tokens = random_model("moe.capacity_factor=none").train(), torch.randint(320, (3, 32))
    peer = mixtral(model, torch.float32, "eager")
    model(tokens)[0].square().mean().backward()
    peer(tokens).logits.square().mean().backward()
    for parameter in model.parameters():
        parameter.data = parameter.grad
    for ours, theirs in zip(mixtral(model, torch.float32).parameters(), peer.parameters(), strict=True):
        torch.testing.assert_close(ours, theirs.grad, rtol=1e-3, atol=1e-5)


def test_with_drops_a_sequence_s_suffix_leaves_its_prefix_alone():
    model, tokens = random_model("moe.capacity_factor=0.8").double().train(), torch.randint(320, (3, 32))
    logits, routings = model(tokens)
    assert all(routing.dropped_share() > 0 for routing in routings)
    for row in range(3):
        changed = tokens.clone()
        changed[row, 20:] = torch.randint(320, (12,))
        torch.testing.assert_close(model(changed)[0][row, :20], logits[row, :20], rtol=0, atol=1e-11)


@torch.no_grad()
def test_prompts_of_1_7_and_33_tokens_give_the_same_logits_alone_batched_and_cached():
    model, tokens, lengths = random_model(), torch.randint(320, (3, 40)), torch.tensor([1, 7, 33])
    alone = torch.cat([model(row[None])[0] for row in tokens])
    cache, rows, mask = model.new_cache(3, 40), torch.arange(3), torch.arange(33) < lengths[:, None]
    hidden, _ = model.hidden_states(tokens[:, :33] * mask, mask, cache)
    torch.testing.assert_close(model.head(hidden)[mask], alone[:, :33][mask], rtol=0, atol=1e-4)
    for step in range(7):
        hidden, _ = model.hidden_states(tokens[rows, lengths + step, None], cache=cache, start=lengths + step)
        torch.testing.assert_close(model.head(hidden[:, 0]), alone[rows, lengths + step], rtol=0, atol=1e-4)


@pytest.mark.parametrize("preset", PRESETS)
def test_the_parameter_counts_are_those_of_the_built_model(preset):
    settings = load_settings(preset)
    with torch.device("meta"):
        model = Transformer(settings)
    total = sum(parameter.numel() for parameter in model.parameters())
    idle = sum(layer.gate_up[layer.top_k :].numel() + layer.down[layer.top_k :].numel() for layer in model.moe_layers)
    assert measure(settings)[:2] == (total, total - idle)
