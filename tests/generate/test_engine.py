import pytest
import torch

import moelm
from moelm import MoelmError
from moelm.bench.peer import mixtral
from moelm.checkpoint import save_checkpoint
from tests.helpers import random_model

PROMPTS = ["", "~" * 6, "~" * 32]


@pytest.fixture(scope="module")
def lm(data, tmp_path_factory):
    """Random weights, which write broken characters and would happily choose the padding ids from 300 up."""
    folder = tmp_path_factory.mktemp("random") / "checkpoint"
    save_checkpoint(folder, random_model("model.max_seq_len=64"), data.tokenizer)
    return moelm.load(folder, "cpu")


def test_greedy_batched_decoding_equals_transformers_one_prompt_at_a_time(lm):
    peer, end = mixtral(lm.model, torch.float32, "eager").eval(), lm.tokenizer.end_of_text
    for completion in lm.complete(PROMPTS, 20, temperature=0):
        ids = torch.tensor([[end, *lm.tokenizer.encode(completion.prompt)]])
        options = {"eos_token_id": end, "pad_token_id": end, "suppress_tokens": list(range(300, 320))}
        output = peer.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=20, **options)
        assert completion.tokens == [token for token in output[0, ids.shape[1] :].tolist() if token != end]


def test_routing_recorded_while_decoding_equals_one_full_pass(lm):
    for completion in lm.complete(PROMPTS, 40, seed=1):
        prompt = [lm.tokenizer.end_of_text, *lm.tokenizer.encode(completion.prompt)]
        _, routings = lm.model(torch.tensor([prompt + completion.tokens]))
        assert completion.experts == torch.stack([r.experts for r in routings], 1)[len(prompt) :].tolist()
        weights = torch.stack([r.weights for r in routings], 1)[len(prompt) :]
        torch.testing.assert_close(torch.tensor(completion.weights), weights, rtol=0, atol=1e-4)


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
