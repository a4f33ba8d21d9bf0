"""Interventions in a router's choice, for finding out what its experts do."""

from collections.abc import Callable

import torch
from torch import Tensor

Steer = Callable[[Tensor], tuple[Tensor, Tensor]]
"""From the router's logits [T, E] to the logits to use, and a selection bias to add."""
DECISIVE = 1000.0  # A bias that outweighs any probability.


def pinned(disabled: Tensor, forced: Tensor) -> Steer:
    """A disabled expert is as if pruned. A forced one is always chosen, with the score of the token's best.

    Each is a mask, [E] or [T, E].
    """

    def steer(scores: Tensor) -> tuple[Tensor, Tensor]:
        scores = scores.masked_fill(disabled, -torch.inf)
        return scores.amax(-1, keepdim=True).where(forced, scores), DECISIVE * forced

    return steer


def at_random(generator: torch.Generator) -> Steer:
    """Experts drawn evenly, and weighted by their own scores."""
    return lambda scores: (scores, DECISIVE * torch.rand(scores.shape, generator=generator, device=scores.device))
