"""Generation for any number of prompts, as an iterator."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from moelm.data.tokenizer import Tokenizer
from moelm.errors import MoelmError
from moelm.evaluate import Steering
from moelm.generate.completion import Completion, Row
from moelm.generate.decoder import Decoder
from moelm.generate.sampling import Sampling
from moelm.generate.steps import Steps, choose_step
from moelm.hardware import memory_bytes
from moelm.model import Transformer

MOST_ROWS = 256


class Engine:
    def __init__(self, model: Transformer, tokenizer: Tokenizer, steering: Steering = None, int8: bool = False) -> None:
        self._model, self._tokenizer, self._steering, self._int8 = model, tokenizer, steering, int8
        self._idle: dict[tuple[Sampling, int, int], Decoder] = {}  # The last decoder, if no generation is using it.

    @cached_property
    def steps(self) -> Steps:
        with torch.inference_mode():
            return choose_step(self._model, self._steering, self._int8)

    def generate(self, prompts: Sequence[str], max_tokens: int, sampling: Sampling) -> Iterator[list[Completion]]:
        """`sampling.samples` completions of each prompt in turn. The same list is yielded as they grow."""
        if max_tokens < 1:
            raise MoelmError(f"max-tokens must be at least 1, not {max_tokens}")
        encoded, context = self._tokenizer.encode_prompts(prompts), self._model.settings.context
        for number, ids in enumerate(encoded, 1):
            if len(ids) >= context:
                opening, which = len(self._tokenizer.opening), f"prompt {number}" if prompts[1:] else "the prompt"
                raise MoelmError(
                    f"{which} has {len(ids) - opening} tokens, but the model's context of {context} "
                    f"has room for {context - 1 - opening}"
                )
        completions = [Completion(prompt) for prompt in prompts for _ in range(sampling.samples)]
        return self._batches(completions, encoded, max_tokens, sampling)

    def _batches(
        self, completions: list[Completion], encoded: list[list[int]], max_tokens: int, sampling: Sampling
    ) -> Iterator[list[Completion]]:
        model, shape, seeds = self._model, self._model.settings.model, np.random.SeedSequence(sampling.seed)
        needed = max(map(len, encoded), default=0) + max_tokens
        # Rounded up on a GPU, where a decoder of the same size can be used again with its graphs.
        length = min(model.settings.context, -(-needed // 256) * 256 if self.steps.graphed else needed)
        cache_bytes = 2 * shape.n_layers * shape.n_kv_heads * length * shape.d_head * model.head_weight.itemsize
        n_rows = max(1, min(MOST_ROWS, memory_bytes(model.device) // 4 // (cache_bytes + 32 * shape.vocab_size)))
        for start in range(0, len(completions), n_rows):
            batch = completions[start : start + n_rows]
            limits = tuple(sampling.stop), max_tokens, model.settings.context
            rows = [
                Row(completion, encoded[number // sampling.samples], self._tokenizer, seed, *limits)
                for number, (completion, seed) in enumerate(zip(batch, seeds.spawn(len(batch)), strict=True), start)
            ]
            yield from (completions for _ in self._decode(rows, length, sampling))

    @torch.inference_mode()
    def _decode(self, rows: list[Row], length: int, sampling: Sampling) -> Iterator[None]:
        kind = replace(sampling, seed=None, stop=(), samples=1), len(rows), length
        decoder = self._idle.pop(kind, None)
        self._idle.clear()
        decoder = decoder or Decoder(self._model, self._steering, self.steps, kind[0], self._tokenizer.size, *kind[1:])
        rows.sort(key=lambda row: -len(row.ids))
        decoder.read([row.ids for row in rows])
        while rows:
            draws = np.stack([row.random.random(decoder.stride, np.float32) for row in rows], 1)
            tokens, logprobs, routing = decoder.advance(draws)
            results = tokens, logprobs, routing[:, :, 0].astype(int), routing[:, :, 1]
            for turn in zip(*(each.tolist() for each in results), strict=True):
                for row, *result in zip(rows, *turn, strict=True):
                    if row.completion.stop_reason is None:
                        row.add(*result)
            rows = _compacted(rows, decoder)
            yield
        if self.steps.graphed:
            self._idle = {kind: decoder}


def _compacted(rows: list[Row], decoder: Decoder) -> list[Row]:
    """The unfinished rows. The last of them move into the gaps, and the others stay where they are."""
    live = [number for number, row in enumerate(rows) if row.completion.stop_reason is None]
    if sources := [number for number in live if number >= len(live)]:
        targets = sorted(set(range(len(live))) - set(live))
        decoder.move(sources, targets)
        for source, target in zip(sources, targets, strict=True):
            rows[target] = rows[source]
    return rows[: len(live)]
