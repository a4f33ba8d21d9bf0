import pytest
import torch

from moelm.bench.peer import mixtral
from moelm.config import PRESETS, load_settings, measure
from moelm.model import Transformer
from moelm.model.causal import causal_attention
from tests.helpers import random_model, relative_error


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
    torch.testing.assert_close(model.logits(hidden)[mask], alone[:, :33][mask], rtol=0, atol=1e-4)
    for step in range(7):
        hidden, _ = model.hidden_states(tokens[rows, lengths + step, None], cache=cache, start=lengths + step)
        torch.testing.assert_close(model.logits(hidden[:, 0]), alone[rows, lengths + step], rtol=0, atol=1e-4)


@pytest.mark.parametrize("length", [128, 200])
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-6), (torch.bfloat16, 1e-2)], ids=str)
def test_blocked_attention_and_its_gradients_equal_torch_s(length, dtype, tolerance):
    inputs = [torch.randn(2, length, heads, 8).to(dtype).transpose(1, 2).requires_grad_() for heads in (6, 2, 2)]
    ours, exact = causal_attention(*inputs), [part.double() for part in inputs]
    theirs = torch.nn.functional.scaled_dot_product_attention(*exact, is_causal=True, enable_gqa=True)
    dy = torch.randn_like(ours)
    assert "Blocked" in ours.grad_fn.name()
    found, wanted = ([y, *torch.autograd.grad(y, inputs, dy.to(y.dtype))] for y in (ours, theirs))
    assert max(map(relative_error, found, wanted)) < tolerance


@pytest.mark.parametrize(
    "words",
    [
        *PRESETS,
        "nano moe.activation=gelu moe.d_shared=40 model.qk_norm=true model.tie_embeddings=true",
        "nano moe.router=hash model.qk_norm=full model.qkv_bias=true model.head_width=20",
    ],
)
def test_the_parameter_counts_are_those_of_the_built_model(words):
    settings = load_settings(words.split()[0], words.split()[1:])
    with torch.device("meta"):
        model = Transformer(settings)
    total = sum(parameter.numel() for parameter in model.parameters())
    idle = sum(layer.gate_up[layer.top_k :].numel() + layer.down[layer.top_k :].numel() for layer in model.moe_layers)
    assert measure(settings)[:2] == (total, total - idle)
