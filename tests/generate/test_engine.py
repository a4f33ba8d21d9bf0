import pytest
import torch

import moelm
from moelm import MoelmError
from moelm.bench.peer import mixtral
from tests.helpers import stored_model

PROMPTS = ["", "~" * 6, "~" * 32]


@pytest.fixture(scope="module")
def lm(data, tmp_path_factory):
    """Random weights, which write broken characters and would happily choose the padding ids from 300 up."""
    return moelm.load(stored_model(tmp_path_factory.mktemp("random") / "checkpoint", data.tokenizer), "cpu")


def test_greedy_batched_decoding_equals_transformers_one_prompt_at_a_time(lm):
    peer, end = mixtral(lm.model, torch.float32, "eager").eval(), lm.tokenizer.end_of_text
    for completion in lm.complete(PROMPTS, 20, temperature=0):
        ids = torch.tensor([[end, *lm.tokenizer.encode(completion.prompt)]])
        options = {"eos_token_id": end, "pad_token_id": end, "suppress_tokens": list(range(300, 320))}
        output = peer.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=20, **options)
        assert completion.tokens == [token for token in output[0, ids.shape[1] :].tolist() if token != end]


def require_one_full_pass(lm, completions, tolerance=1e-4):
    for completion in filter(lambda each: each.tokens, completions):
        (prompt,) = lm.tokenizer.encode_prompts([completion.prompt])
        hidden, routings = lm.model.hidden_states(torch.tensor([prompt + completion.tokens]), steering=lm._steering)
        assert completion.experts == torch.stack([r.experts for r in routings], 1)[len(prompt) :].tolist()
        weights = torch.stack([r.weights for r in routings], 1)[len(prompt) :]
        logprobs = lm.model.logits(hidden)[0, len(prompt) - 1 : -1, :300].log_softmax(-1)
        expected = weights, logprobs[range(len(logprobs)), completion.tokens]
        found = torch.tensor(completion.weights), torch.tensor(completion.logprobs)
        torch.testing.assert_close(found, expected, rtol=0, atol=tolerance)


@pytest.mark.parametrize(
    ("words", "step"),
    [
        ("", "lean"),
        ("moe.top_k=1 model.tie_embeddings=true model.head_width=12", "lean"),
        ("moe.n_experts=1", "lean"),
        ("moe.router=hash moe.d_shared=8 model.qk_norm=true", "plain"),
        ("moe.scoring=sigmoid moe.balance=bias moe.activation=gelu moe.noise=1 model.qkv_bias=true", "plain"),
    ],
)
def test_log_probabilities_and_routing_equal_one_full_pass_as_rows_finish(data, tmp_path, words, step):
    lm = moelm.load(stored_model(tmp_path / "c", data.tokenizer, *words.split()), "cpu")
    assert lm.engine.steps.name == step
    require_one_full_pass(lm, lm.complete([*PROMPTS, "~" * 50, "~" * 58, "a"], 40, seed=1, temperature=1.5))


def test_several_tokens_at_a_time_give_the_same_completions(lm, monkeypatch):
    """As on a GPU, where rows run on past their end, sizes go in powers of two, and decoders are used again."""
    prompts, options = [*PROMPTS, "~" * 50, "~" * 61], {"seed": 3, "repetition_penalty": 1.3, "top_p": 0.9}
    single, other = lm.steered(), lm.steered()
    single.engine.steps = single.engine.steps._replace(stride=1)
    expected = single.complete(prompts, 21, **options)
    other.engine.steps = other.engine.steps._replace(graphed=True)
    monkeypatch.setattr("moelm.generate.decoder.Graphed", lambda work, *args, **options: work)
    for _ in range(2):
        assert [each.tokens for each in other.complete(prompts, 21, **options)] == [each.tokens for each in expected]


def test_samples_differ_and_do_not_depend_on_the_size_of_a_batch(lm, monkeypatch):
    texts = lm.generate(["a", "b"], 12, seed=0, samples=3)
    monkeypatch.setattr("moelm.generate.engine.MOST_ROWS", 4)
    assert lm.generate(["a", "b"], 12, seed=0, samples=3) == texts
    assert len(set(texts)) == 6


def test_the_repetition_penalty_equals_transformers(lm):
    ids = torch.tensor(lm.tokenizer.encode_prompts(["abc"]))
    options = {"max_new_tokens": 30, "repetition_penalty": 1.7, "suppress_tokens": list(range(300, 320))}
    expected = mixtral(lm.model, torch.float32, "eager").eval().generate(ids, **options)[0, ids.shape[1] :].tolist()
    found = lm.complete("abc", 30, temperature=0, repetition_penalty=1.7)[0].tokens
    assert found == expected[: len(found)] != lm.complete("abc", 30, temperature=0)[0].tokens


def test_a_stop_string_ends_the_text_before_it_and_is_never_streamed(run):
    lm = moelm.load(run, "cpu")
    whole = lm.generate("The cat", 30, seed=2)
    for start, length in [(0, 1), (2, 3), (5, 9), (11, 2), (len(whole) - 3, 3)]:
        stop = whole[start : start + length]
        (completion,) = lm.complete("The cat", 30, seed=2, stop=["never", stop])
        assert (completion.text, completion.stop_reason) == (whole[: whole.index(stop)], "stop")
        assert "".join(lm.stream("The cat", 30, seed=2, stop=stop)) == completion.text
        assert len(completion.tokens) == len(completion.experts) == len(completion.logprobs)
    assert "".join(lm.stream("The cat", 30, seed=2, stop=whole[-2:] + "never")) == whole


def test_experts_can_be_disabled_and_forced(lm):
    steered = lm.steered(disable=[(0, 1)], force=[(1, 3)])
    (completion,) = steered.complete("a", 30, seed=0)
    assert all(1 not in first and second[0] == 3 for first, second in completion.experts)
    require_one_full_pass(steered, [completion])
    assert any(1 in first for first, _ in lm.complete("a", 30, seed=0)[0].experts)
    for options, cause in [({"disable": [(2, 0)]}, "no expert 2:0"), ({"force": [(0, 0), (0, 1), (0, 2)]}, "too many")]:
        with pytest.raises(MoelmError, match=cause):
            lm.steered(**options)


def test_int8_decoding_follows_the_rounded_weights_which_cost_little(run, data, monkeypatch):
    monkeypatch.setattr("moelm.generate.lean.SMALLEST_INT8", 0)
    exact, rounded = moelm.load(run, "cpu"), moelm.load(run, dtype="int8")
    assert 0 < abs(rounded.evaluate(data.folder)["loss"] - exact.evaluate(data.folder)["loss"]) < 0.01
    (completion,) = rounded.complete("The cat", 10, seed=0)
    tokens = torch.tensor([rounded.tokenizer.encode_prompts(["The cat"])[0] + completion.tokens])
    logprobs = rounded.model(tokens)[0][0, -11:-1].log_softmax(-1)[range(10), completion.tokens]
    assert completion.logprobs == pytest.approx(logprobs.tolist(), abs=0.1)


def test_padding_ids_are_never_sampled_and_many_prompts_are_worked_through(lm):
    completions = lm.complete([""] * 40, 30, temperature=100, seed=0)
    assert 290 < max(token for completion in completions for token in completion.tokens) < lm.tokenizer.size == 300
    assert len({completion.text for completion in completions}) == 40


@pytest.mark.parametrize("seed", range(5))
def test_a_seed_fixes_the_text_whether_streamed_or_batched(lm, seed):
    completion = lm.complete(["é", "another prompt"], 25, seed=seed)[0]
    assert "".join(lm.stream("é", 25, seed=seed)) == lm.generate("é", 25, seed=seed) == completion.text
    assert completion.text == lm.tokenizer.decode(completion.tokens)
    assert lm.generate("é", 25, seed=seed + 1) != completion.text


def test_it_stops_at_the_end_of_text_the_limit_or_the_context(lm, run):
    ended = [c for c in moelm.load(run).complete(["1 + 1 ="] * 8, 60, seed=0) if c.stop_reason == "end_of_text"]
    assert ended
    assert all(lm.tokenizer.end_of_text not in completion.tokens for completion in ended)
    short, full = lm.complete(["~", "~" * 60], 5, temperature=0)
    assert [(len(c.tokens), c.stop_reason) for c in (short, full)] == [(5, "max_tokens"), (3, "context")]
    with pytest.raises(MoelmError, match=r"63 tokens.*context of 64"):
        lm.generate("~" * 63)
