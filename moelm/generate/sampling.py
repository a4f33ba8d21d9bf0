"""From logits to the next token."""

import math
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
    seed: int | None = None

    def __post_init__(self) -> None:
        if not 0 <= self.temperature < math.inf:
            raise MoelmError(f"the temperature must be 0 or more, not {self.temperature}")
        if self.top_k is not None and self.top_k < 1:
            raise MoelmError(f"top-k must be at least 1, not {self.top_k}")
        if not 0 < self.top_p <= 1:
            raise MoelmError(f"top-p must be above 0 and at most 1, not {self.top_p}")
        if self.seed is not None and self.seed < 0:
            raise MoelmError(f"the seed must be 0 or more, not {self.seed}")

    def pick(self, logits: Tensor, draws: Tensor) -> Tensor:
        """[B] tokens from [B, vocabulary] logits and a uniform draw in [0, 1) per row: temperature, top-k, top-p."""
        if self.temperature == 0:
            return logits.argmax(-1)
        logits, order = logits.float(), None
        if self.top_k is not None or self.top_p < 1:
            logits, order = logits.topk(min(self.top_k or logits.shape[1], logits.shape[1]))
        probs = ((logits - logits.amax(-1, keepdim=True)) / max(self.temperature, 1e-30)).softmax(-1)
        if self.top_p < 1:
            probs = probs * (probs.cumsum(-1) - probs < self.top_p)
        totals = probs.cumsum(-1)
        picks = torch.searchsorted(totals, (1 - draws[:, None]) * totals[:, -1:])
        return (picks if order is None else order.gather(-1, picks)).squeeze(-1)
