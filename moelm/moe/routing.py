"""From router scores to a decision: which experts, with what weights, and who fits in their buffers."""

from typing import NamedTuple

import torch
from torch import Tensor


class Routing(NamedTuple):
    """One layer's decision for T tokens, the input's leading dimensions flattened. No shape depends on the data."""

    scores: Tensor
    """[T, E] The router's logits, in fp32."""
    experts: Tensor
    """[T, K] The chosen experts, best first."""
    weights: Tensor
    """[T, K] Their weights in the output, in fp32."""
    places: Tensor
    """[T, K] How many earlier tokens chose the same expert."""
    kept: Tensor
    """[T, K] False where the expert's buffer was full, or the token is masked."""
    mask: Tensor
    """[T] False for tokens that take no part, such as padding."""
    demand: Tensor
    """[E] Assignments to each expert, before dropping."""
    filled: Tensor
    """[E] Assignments that each expert kept."""

    def load(self) -> Tensor:
        """[E] Each expert's share of the assignments, before dropping."""
        return self.demand / self.demand.sum().clamp(min=1)

    def dropped_share(self) -> Tensor:
        """The share of assignments that did not fit."""
        return (self.demand - self.filled).sum() / self.demand.sum().clamp(min=1)

    def balance_loss(self) -> Tensor:
        """E x sum(load x mean probability): 1 at perfect balance. The gradient comes through the probabilities."""
        return len(self.demand) * self._mean((self.scores.softmax(-1) * self.load()).sum(-1))

    def z_loss(self) -> Tensor:
        """The mean squared log-sum-exp of the scores, which keeps them small."""
        return self._mean(self.scores.logsumexp(-1).square())

    def _mean(self, per_token: Tensor) -> Tensor:
        return torch.where(self.mask, per_token, 0).sum() / self.mask.sum().clamp(min=1)


def route(scores: Tensor, top_k: int, capacity_factor: float | None = None, mask: Tensor | None = None) -> Routing:
    """Send each token to its top_k experts. Places go in token order, so no token can displace an earlier one."""
    n_tokens, n_experts = scores.shape
    if mask is None:
        mask = scores.new_ones(n_tokens, dtype=torch.bool)
    best, experts = scores.topk(top_k, dim=-1)
    # A softmax over the chosen scores is the renormalised weight. A lone one would always be 1, with no gradient.
    weights = best.softmax(-1) if top_k > 1 else scores.softmax(-1).gather(-1, experts)

    # [E, T], because a running sum along the last dimension is the fast one on a GPU.
    chosen = mask.new_zeros(n_experts, n_tokens).scatter(0, experts.T, mask.expand(top_k, -1))
    places = (chosen.cumsum(1, dtype=torch.int32).gather(0, experts.T).T - 1).contiguous()
    kept, demand = mask[:, None].expand(-1, top_k), chosen.sum(1)
    filled = demand
    if capacity_factor is not None:
        # In integers: a float product such as 1.1 x 10 lands just above 11 and would round up to 12.
        million = 1_000_000
        capacity = -(-round(min(capacity_factor, n_experts) * million) * demand.sum() // (n_experts * million))
        kept, filled = kept & (places < capacity), demand.clamp(max=capacity)
    return Routing(scores, experts, weights, places, kept, mask, demand, filled)
