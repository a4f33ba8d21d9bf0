"""Decoding with a KV cache, as an iterator. Each token's routing is recorded on the way."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from moelm.data.tokenizer import TextStream, Tokenizer
from moelm.errors import MoelmError
from moelm.generate.sampling import Sampling
from moelm.model import Transformer

BATCH_SIZE = 32


@dataclass
class Completion:
    """What follows one prompt. Each list has an entry per new token."""

    prompt: str
    tokens: list[int] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)
    experts: list[list[list[int]]] = field(default_factory=list)
    """[token][layer][choice] Where the token went when the model read it."""
    weights: list[list[list[float]]] = field(default_factory=list)
    stop_reason: Literal["end_of_text", "max_tokens", "context"] | None = None

    @property
    def text(self) -> str:
        return "".join(self.pieces)


def generate(
    model: Transformer, tokenizer: Tokenizer, prompts: Sequence[str], max_tokens: int, sampling: Sampling
) -> Iterator[list[Completion]]:
    """The prompts' completions, yielded as they grow: the same list each time, a token longer per unfinished row."""
    if max_tokens < 1:
        raise MoelmError(f"max-tokens must be at least 1, not {max_tokens}")
    # As in training, the end-of-text token opens a document.
    encoded = [[tokenizer.end_of_text, *ids] for ids in tokenizer.encode_batch(prompts)]
    context = model.settings.context
    for ids in encoded:
        if len(ids) >= context:
            raise MoelmError(
                f"the prompt has {len(ids) - 1} tokens, but the model's context of {context} has room for {context - 2}"
            )
    completions = [Completion(prompt) for prompt in prompts]
    # A random stream per prompt, so that no completion depends on the others.
    seeds = np.random.SeedSequence(sampling.seed).spawn(len(prompts))
    rows = [_Row(*parts, tokenizer) for parts in zip(completions, encoded, seeds, strict=True)]
    batches = (rows[start : start + BATCH_SIZE] for start in range(0, len(rows), BATCH_SIZE))
    return (completions for batch in batches for _ in _decode(model, tokenizer, batch, max_tokens, sampling))


class _Row:
    def __init__(
        self, completion: Completion, ids: list[int], seed: np.random.SeedSequence, tokenizer: Tokenizer
    ) -> None:
        self.completion, self.ids = completion, ids
        self.random, self.text = np.random.default_rng(seed), TextStream(tokenizer, after=ids[1:])

    def add(self, token: int, experts: list[list[int]], weights: list[list[float]]) -> None:
        self.completion.tokens.append(token)
        self.completion.pieces.append(self.text.push(token))
        self.completion.experts.append(experts)
        self.completion.weights.append(weights)

    def finish(self, reason: Literal["end_of_text", "max_tokens", "context"]) -> None:
        self.completion.stop_reason = reason
        if rest := self.text.flush():
            self.completion.pieces[-1] += rest


@torch.inference_mode()
def _decode(
    model: Transformer, tokenizer: Tokenizer, rows: list[_Row], max_tokens: int, sampling: Sampling
) -> Iterator[None]:
    """Advances the rows together, and yields after each token."""
    device, context = model.device, model.settings.context
    prompts = pad_sequence([torch.tensor(row.ids) for row in rows], batch_first=True).to(device)
    positions = torch.tensor([len(row.ids) for row in rows], device=device)
    cache = model.new_cache(len(rows), min(context, prompts.shape[1] + max_tokens))
    # A short prompt's padding goes into the cache too; its own tokens overwrite that before anything can see it.
    hidden, _ = model.hidden_states(prompts, torch.arange(prompts.shape[1], device=device) < positions[:, None], cache)
    hidden = hidden[torch.arange(len(rows), device=device), positions - 1]

    while rows:
        draws = torch.tensor([row.random.random(dtype=np.float32) for row in rows], device=device)
        # The vocabulary may be padded with ids that are no tokens.
        tokens = sampling.pick(model.head(hidden)[:, : tokenizer.size], draws)
        hidden, routings = model.hidden_states(tokens[:, None], cache=cache, start=positions)
        hidden, positions = hidden[:, 0], positions + 1
        experts = torch.stack([routing.experts for routing in routings], 1).tolist()
        weights = torch.stack([routing.weights for routing in routings], 1).tolist()
        for number, (row, token) in enumerate(zip(rows, tokens.tolist(), strict=True)):
            if token == tokenizer.end_of_text:
                row.finish("end_of_text")
                continue
            row.add(token, experts[number], weights[number])
            if len(row.completion.tokens) == max_tokens:
                row.finish("max_tokens")
            elif len(row.ids) + len(row.completion.tokens) == context:
                row.finish("context")

        live = [number for number, row in enumerate(rows) if row.completion.stop_reason is None]
        if len(live) < len(rows):
            rows, hidden, positions = [rows[number] for number in live], hidden[live], positions[live]
            cache = [layer._replace(keys=layer.keys[live], values=layer.values[live]) for layer in cache]
        yield
