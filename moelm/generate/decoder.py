"""A batch on the device: reading its prompts, then several tokens at a time with no word from the host."""

from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from moelm.evaluate import Steering
from moelm.generate.sampling import Sampling
from moelm.generate.state import State
from moelm.generate.steps import Steps
from moelm.graphs import Graphed
from moelm.model import Transformer

PROMPT_TOKENS = 8192  # In one forward pass.


class Decoder:
    """Its live rows stand first. It keeps its buffers and graphs, so a later batch of the same kind starts at once."""

    def __init__(
        self,
        model: Transformer,
        steering: Steering,
        steps: Steps,
        sampling: Sampling,
        n_tokens: int,
        n_rows: int,
        length: int,
    ) -> None:
        self._model, self._steering, self._steps, self._sampling = model, steering, steps, sampling
        self._state = State.new(model, n_tokens, n_rows, length)
        self.stride = steps.stride
        self._routing_shape = 2, len(model.blocks), model.settings.moe.top_k
        self._draws = self._state.logits.new_zeros(self.stride, n_rows)
        self._results = self._draws.new_zeros(self.stride, n_rows, 2 + int(np.prod(self._routing_shape)))
        self._runs: dict[int, Graphed] = {}

    def read(self, prompts: list[list[int]]) -> None:
        """The prompts come longest first, so that neighbours need little padding."""
        model, start = self._model, 0
        self._state.seen.zero_()
        while group := prompts[start : start + max(1, PROMPT_TOKENS // len(prompts[min(start, len(prompts) - 1)]))]:
            state, start = self._state.rows(slice(start, start + len(group))), start + len(group)
            tokens = pad_sequence([torch.tensor(ids) for ids in group], batch_first=True).to(model.device)
            state.positions.copy_(torch.tensor([len(ids) - 1 for ids in group]))
            mask = torch.arange(tokens.shape[1], device=model.device) <= state.positions[:, None]
            # Padding goes into the cache too; a row's own tokens overwrite it before anything can see it.
            hidden, _ = model.hidden_states(tokens, mask, state.cache, steering=self._steering)
            last = hidden[torch.arange(len(group), device=model.device), state.positions]
            state.logits.copy_(model.logits(last)[:, : state.logits.shape[1]])
            state.seen.scatter_(1, tokens.where(mask, tokens[:, :1]), True)

    def advance(self, draws: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """From draws [stride, live rows] to tokens and log-probabilities of that shape, and routing [..., 2, L, K]."""
        n_live = draws.shape[1]
        # A graph serves one size, so sizes go in powers of two. The rows in between are decoded for nothing.
        size = min(1 << (n_live - 1).bit_length(), len(self._state.logits)) if self._steps.graphed else n_live
        if size not in self._runs:
            results = self._results[:, :size]
            records = results[:, :, 2:].unflatten(2, self._routing_shape)
            turns = list(zip(self._draws[:, :size], results[:, :, :2], records, strict=True))
            work = partial(_decode, self._steps, self._sampling, self._state.rows(slice(size)), turns)
            self._runs[size] = Graphed(work, self._model.device, self._steps.graphed, plain_calls=1)
        self._draws[:, :n_live] = torch.from_numpy(draws)
        self._runs[size]()
        found = self._results.cpu().numpy()[:, :n_live]
        return found[:, :, 0].astype(int), found[:, :, 1], found[:, :, 2:].reshape(*draws.shape, *self._routing_shape)

    def move(self, sources: list[int], targets: list[int]) -> None:
        """Fill the places of finished rows."""
        origin, destination = torch.tensor([sources, targets], device=self._model.device)
        for tensor in self._state.tensors():
            tensor[destination] = tensor[origin]


def _decode(steps: Steps, sampling: Sampling, state: State, turns: list[tuple[Tensor, Tensor, Tensor]]) -> None:
    """Not a method: a graph that held its decoder would keep the cache's memory until the next collection."""
    seen = state.seen if sampling.repetition_penalty != 1 else None
    for draws, results, record in turns:
        tokens = steps.draw(state, sampling.narrowed(state.logits, seen), sampling.scale, draws, results)
        if seen is not None:
            seen.scatter_(1, tokens[:, None], True)
        steps.step(state, tokens, record)
