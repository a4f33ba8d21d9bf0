"""The decoding kernels against the plain step, on a GPU or in Triton's interpreter."""

from functools import partial

import pytest
import torch

import moelm
from moelm.generate import Sampling
from moelm.generate.plain import plain_step
from moelm.generate.sampling import pick
from moelm.generate.state import State
from moelm.generate.steps import Steps, require_agreement, require_same_draws
from tests.helpers import KERNEL_DEVICE, needs_triton, random_model, stored_model

pytestmark = needs_triton


@pytest.mark.parametrize(
    ("words", "n_rows"),
    [
        ("model.d_model=36 model.n_heads=6 model.head_width=20 moe.n_experts=5 model.rope_theta=321.0", 2),
        ("moe.top_k=1 model.d_model=136 model.n_heads=2 model.n_kv_heads=1 model.n_layers=1", 1),
        ("moe.n_experts=1 model.tie_embeddings=true model.n_layers=1", 1),
        ("model.n_layers=1 model.n_heads=2", 18),
    ],
)
@torch.no_grad()
def test_a_fused_step_gives_the_logits_routing_and_cache_of_a_plain_one(words, n_rows):
    from moelm.generate.fused import FusedStep

    model, results = random_model(*words.split()).to(KERNEL_DEVICE), []
    for step in (FusedStep(model), partial(plain_step, model, None)):
        torch.manual_seed(0)
        state = State.new(model, 300, n_rows, 290)
        for layer in state.cache:
            layer.keys.normal_(), layer.values.normal_()
        state.positions.copy_(torch.arange(n_rows) * 13 if n_rows > 1 else 270)
        record = state.logits.new_zeros(n_rows, 2, len(model.blocks), model.settings.moe.top_k)
        step(state, torch.randint(300, (n_rows,), device=KERNEL_DEVICE), record)
        results.append([record, *state.tensors()])
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("options", [{"temperature": 0}, {"temperature": 0.7}, {"top_k": 40}], ids=str)
def test_the_sampling_kernel_picks_what_torch_does(options):
    from moelm.generate.fused import draw

    sampling, state = Sampling(**options), State.new(random_model().to(KERNEL_DEVICE), 9000, 6, 4)
    state.logits.normal_(0, 4), state.positions.copy_(torch.arange(6) % 4)
    draws, results = torch.rand(6, device=KERNEL_DEVICE), state.logits.new_zeros(6, 5)[:, :2]
    tokens = draw(state, sampling.narrowed(state.logits), sampling.scale, draws, results)
    assert (
        tokens.tolist()
        == pick(sampling.narrowed(state.logits), sampling.scale, draws).tolist()
        == results[:, 0].tolist()
    )
    torch.testing.assert_close(results[:, 1], state.logits.log_softmax(-1)[range(6), tokens])
    assert state.positions.tolist() == [1, 2, 3, 3, 1, 2]


@torch.no_grad()
def test_the_trial_passes_in_16_bits_and_catches_a_wrong_step():
    from moelm.generate.fused import FusedStep, draw

    model, other = (random_model("model.n_layers=1", seed=seed).to(KERNEL_DEVICE, torch.float16) for seed in (0, 1))
    require_agreement(model, FusedStep(model), partial(plain_step, model, None))
    require_same_draws(model, draw)
    with pytest.raises(RuntimeError, match="other tokens"):
        require_same_draws(model, lambda state, logits, scale, draws, results: draw(state, logits, 0.0, draws, results))
    with pytest.raises(RuntimeError, match="off by"):
        require_agreement(model, FusedStep(model), partial(plain_step, other, None))


def test_the_engine_writes_the_same_text_through_the_kernels(data, tmp_path):
    from moelm.generate.fused import FusedStep, draw

    lm = moelm.load(stored_model(tmp_path / "c", data.tokenizer, "model.n_layers=1"), KERNEL_DEVICE, "fp32")
    fused, options = lm.steered(), {"seed": 0, "repetition_penalty": 2}
    fused.engine.steps = Steps("fused", FusedStep(lm.model), draw, graphed=KERNEL_DEVICE.type == "cuda")
    assert fused.generate(["a", "~" * 60], 4, **options) == lm.generate(["a", "~" * 60], 4, **options)


@pytest.mark.gpu
def test_a_gpu_takes_the_kernels_and_a_graph(run):
    lm = moelm.load(run, "cuda")
    assert (lm.engine.steps.name, lm.engine.steps.graphed) == ("fused", True)
    for prompts in (["The cat"], ["The cat", "1 +"] * 20):
        for completion in lm.complete(prompts, 40, seed=0)[:4]:
            tokens = torch.tensor([lm.tokenizer.encode_prompts([completion.prompt])[0] + completion.tokens]).cuda()
            logprobs = lm.model(tokens)[0][0, :-1].float().log_softmax(-1).gather(1, tokens[0, 1:, None])[:, 0]
            assert sum(completion.logprobs) == pytest.approx(logprobs[-len(completion.tokens) :].sum().item(), rel=0.1)
