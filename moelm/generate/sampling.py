"""From logits to the next token. Nothing here reads a value on the host, so a CUDA graph can hold it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from moelm.errors import MoelmError


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.8
    """0 takes the likeliest token."""
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    """Leaves out tokens that are less likely than this share of the likeliest."""
    repetition_penalty: float = 1.0
    """Divides the positive logits of tokens already in the text, and multiplies the negative ones."""
    seed: int | None = None
    stop: Sequence[str] = ()
    samples: int = 1

    def __post_init__(self) -> None:
        object.__setattr__(self, "stop", (self.stop,) if isinstance(self.stop, str) else tuple(self.stop or ()))
        requirements = {
            f"the temperature must be 0 or more, not {self.temperature}": 0 <= self.temperature < math.inf,
            f"top-k must be at least 1, not {self.top_k}": self.top_k is None or self.top_k >= 1,
            f"top-p must be above 0 and at most 1, not {self.top_p}": 0 < self.top_p <= 1,
            f"min-p must be from 0 to 1, not {self.min_p}": 0 <= self.min_p <= 1,
            f"the repetition-penalty must be above 0, not {self.repetition_penalty}": 0
            < self.repetition_penalty
            < math.inf,
            f"the seed must be 0 or more, not {self.seed}": self.seed is None or self.seed >= 0,
            "a stop string cannot be empty": all(self.stop),
            f"samples must be at least 1, not {self.samples}": self.samples >= 1,
        }
        for refusal, met in requirements.items():
            if not met:
                raise MoelmError(refusal)

    @property
    def scale(self) -> float:
        """What the logits are multiplied by; 0 stands for greedy."""
        return 1 / self.temperature if self.temperature > 1e-20 else 0.0

    def narrowed(self, logits: Tensor, seen: Tensor | None = None) -> Tensor:
        """[B, vocabulary] logits after the penalty for tokens `seen`, with -inf where top-k, top-p or min-p cuts."""
        if seen is not None:
            penalty = self.repetition_penalty
            logits = torch.where(logits > 0, logits / penalty, logits * penalty).where(seen, logits)
        if not self.scale:
            return logits
        if self.top_k is not None or self.top_p < 1:
            best, tokens = logits.topk(min(self.top_k or logits.shape[1], logits.shape[1]))
            if self.top_p < 1:
                probs = (best * self.scale).softmax(-1)
                best = best.where(probs.cumsum(-1) - probs < self.top_p, -torch.inf)
            logits = torch.full_like(logits, -torch.inf).scatter_(1, tokens, best)
        if self.min_p:
            logits = logits.where(
                logits >= logits.amax(-1, keepdim=True) + math.log(self.min_p) / self.scale, -torch.inf
            )
        return logits


def pick(narrowed: Tensor, scale: float, draws: Tensor) -> Tensor:
    """[B] tokens, given a uniform draw in [0, 1) per row: the first at which the probabilities add up to 1 - draw."""
    if not scale:
        return narrowed.argmax(-1)
    totals = (narrowed * scale).softmax(-1).cumsum(-1)
    picks = torch.searchsorted(totals, (1 - draws[:, None]) * totals[:, -1:])
    return picks.squeeze(-1).clamp(max=narrowed.shape[1] - 1)
