"""Generation from random weights. moelm samples and detokenises; the peers take the likeliest token, and keep it."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import tokenizers
import torch

from moelm.bench.peer import mixtral
from moelm.bench.plain import gather, grouped, plain_decoding
from moelm.bench.timing import Bench, Work, race, require_close, seeded
from moelm.config import measure
from moelm.data.tokenizer import Tokenizer
from moelm.errors import MoelmError
from moelm.generate import Engine, Sampling
from moelm.model import Transformer
from moelm.model.quantize import round_to_int8

SHORT_PROMPT = 16


def bench_decode(bench: Bench, n_rows: int = 1, n_new: int = 128, full_context: bool = False) -> dict[str, Any]:
    """`n_new` tokens after a short prompt, or the context's last ones. moelm's time includes reading the prompt."""
    settings, dtype, on_cpu = bench.settings, bench.dtype, bench.device.type == "cpu"
    if n_new + SHORT_PROMPT > settings.context:
        raise MoelmError(
            f"{n_new} new tokens and a prompt of {SHORT_PROMPT} do not fit the context of {settings.context}"
        )
    start = settings.context - n_new if full_context else SHORT_PROMPT
    with seeded(bench.device):
        model, ids = Transformer(settings).eval().requires_grad_(False), torch.randint(1, 256, (n_rows, start))
    tokenizer = _endless_tokenizer(settings.model.vocab_size)
    prompts = [tokenizer.decode(row[1:]) for row in ids.tolist()]

    bench.announce("checking the log-probabilities against one plain forward pass")
    for name, parameter in model.named_parameters():
        parameter.data = parameter.data.to(torch.float32 if name.endswith("router") else dtype)
    engine = Engine(model, tokenizer)
    *_, (found, *_) = engine.generate(prompts, 8, Sampling(seed=0))
    tokens = torch.tensor([tokenizer.encode_prompts(prompts)[0] + found.tokens], device=bench.device)
    expected = model(tokens)[0][0, start - 1 : -1].float().log_softmax(-1).gather(1, tokens[0, start:, None])[:, 0]
    error = require_close(
        "decoding", torch.tensor(found.logprobs), expected.cpu(), 1e-4 if dtype.itemsize == 4 else 2e-2
    )

    def ours(engine: Engine) -> Work:
        return lambda: list(engine.generate(prompts, n_new, Sampling(seed=0)))

    def in_int8() -> Work:
        round_to_int8(rounded := deepcopy(model))
        return ours(Engine(rounded, tokenizer, int8=True))

    def theirs(experts: str, **options: Any) -> Work:
        peer = mixtral(model, dtype, experts).eval()
        options |= {"attention_mask": torch.ones_like(ids), "max_new_tokens": n_new, "pad_token_id": 0}
        return partial(peer.generate, ids, **options)

    def read_weights() -> Work:
        """As many bytes as the tokens' active weights, through the fastest way to touch them: one product."""
        n_bytes = (measure(settings).active_parameters - model.embedding.weight.numel()) * dtype.itemsize
        weights = torch.ones(n_bytes // 4096, 1024, device=bench.device)
        matrix, vector = (weights.numpy(), weights[0].numpy()) if on_cpu else (weights, weights[0])
        return lambda: [matrix @ vector for _ in range(n_new)]

    own: dict[str, Callable[[], Work]] = {"moelm": partial(ours, engine)}
    if n_rows == 1:
        own |= {"moelm, int8": in_int8} if engine.steps.name == "lean" else {}
        own["reading the active weights"] = read_weights
    stacks = {"gather": gather} | ({"grouped_mm": grouped} if n_rows > 1 else {})
    peers: dict[str, Callable[[], Work]] = {
        f"plain PyTorch, {name}": partial(plain_decoding, model, dtype, stack, n_rows, start, n_new, bench.compiled)
        for name, stack in stacks.items()
    }
    peers |= {"transformers": partial(theirs, "grouped_mm"), "transformers, expert loop": partial(theirs, "eager")}
    if not on_cpu and bench.compiled:
        peers["transformers, compiled"] = partial(theirs, "batched_mm", cache_implementation="static")
    return {
        "backend": engine.steps.name,
        "check": f"log-probabilities are within {error:.0e} of a plain pass's; {n_rows} x {n_new} tokens after {start}",
        "results": race(bench, own, peers, n_rows * n_new, measure(settings).flops_per_token // 3),
    }


def _endless_tokenizer(size: int) -> Tokenizer:
    """A word for every id, and no end, so that each row runs to its length."""
    words = {"<eos>": 0} | {f"w{number}": number for number in range(1, size)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w1"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    backend.add_special_tokens(["<eos>"])
    tokenizer = Tokenizer(backend)
    tokenizer.ends = []
    return tokenizer
