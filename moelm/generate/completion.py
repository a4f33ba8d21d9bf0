"""What follows one prompt, as it grows token by token."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

from moelm.data.tokenizer import TextStream, Tokenizer

StopReason = Literal["end_of_text", "stop", "max_tokens", "context"]


@dataclass
class Completion:
    """Each list has an entry per new token."""

    prompt: str
    tokens: list[int] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    """Under the model itself, before the temperature and the other options."""
    experts: list[list[list[int]]] = field(default_factory=list)
    """[token][layer][choice] Where the token went when the model read it."""
    weights: list[list[list[float]]] = field(default_factory=list)
    stop_reason: StopReason | None = None
    settled: int = 0
    """How many of the pieces are final. Later ones may hold part of a character, or the start of a stop string."""

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class Row:
    """A completion in the making, with its own random stream, so that it does not depend on the others."""

    def __init__(
        self,
        completion: Completion,
        ids: list[int],
        tokenizer: Tokenizer,
        seed: np.random.SeedSequence,
        stops: tuple[str, ...],
        max_tokens: int,
        context: int,
    ) -> None:
        self.completion, self.ids, self.random = completion, ids, np.random.default_rng(seed)
        self.limit = min(max_tokens, context - len(ids))
        self._at_limit: StopReason = "max_tokens" if self.limit == max_tokens else "context"
        self._ends, self._stops = tokenizer.ends, stops
        self._text = TextStream(tokenizer, after=ids[len(tokenizer.opening) :])

    def add(self, token: int, logprob: float, experts: list[list[int]], weights: list[list[float]]) -> None:
        completion = self.completion
        if token in self._ends:
            return self._finish("end_of_text")
        completion.tokens.append(token)
        completion.pieces.append(self._text.push(token))
        completion.logprobs.append(logprob)
        completion.experts.append(experts)
        completion.weights.append(weights)
        open_text = "".join(completion.pieces[completion.settled :])
        if found := [open_text.index(stop) for stop in self._stops if stop in open_text]:
            self._cut(len(open_text) - min(found))
        elif len(completion.tokens) == self.limit:
            self._finish(self._at_limit)
        elif completion.pieces[-1] and not any(
            open_text.endswith(stop[:length]) for stop in self._stops for length in range(1, len(stop))
        ):
            completion.settled = len(completion.pieces)

    def _cut(self, n_characters: int) -> None:
        """Remove a stop string and what follows it. A token that it starts inside stays, with its piece shortened."""
        completion = self.completion
        while n_characters and n_characters >= len(completion.pieces[-1]):
            n_characters -= len(completion.pieces.pop())
        if n_characters:
            completion.pieces[-1] = completion.pieces[-1][:-n_characters]
        while len(completion.pieces) > completion.settled and not completion.pieces[-1]:
            completion.pieces.pop()
        for values in (completion.tokens, completion.logprobs, completion.experts, completion.weights):
            del values[len(completion.pieces) :]
        completion.stop_reason, completion.settled = "stop", len(completion.pieces)

    def _finish(self, reason: StopReason) -> None:
        if rest := self._text.flush():
            self.completion.pieces[-1] += rest
        self.completion.stop_reason, self.completion.settled = reason, len(self.completion.pieces)
