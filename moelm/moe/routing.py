"""From router scores to a decision: which experts, with what weights, and who fits in their buffers."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional as F

RESERVE = 4  # An expert's reserve for rerouted assignments is its capacity divided by this.


class Routing(NamedTuple):
    """One layer's decision for T tokens, the input's leading dimensions flattened. No shape depends on the data."""

    scores: Tensor
    """[T, E] The router's logits, in fp32."""
    experts: Tensor
    """[T, K] The chosen experts, best first. A backup stands in the place of the choice that overflowed."""
    weights: Tensor
    """[T, K] Their weights in the output, in fp32."""
    places: Tensor
    """[T, K] Each assignment's rank in its expert's buffer."""
    kept: Tensor
    """[T, K] False where the expert's buffer was full, or the token is masked."""
    mask: Tensor
    """[T] False for tokens that take no part, such as padding."""
    demand: Tensor
    """[E] Assignments to each expert, before dropping or rerouting."""
    filled: Tensor
    """[E] Assignments that each expert kept."""
    sigmoid: bool = False
    """Whether each expert is scored on its own, and not by a softmax over all."""

    def probabilities(self) -> Tensor:
        """[T, E] The scores as shares that add up to 1."""
        return (F.logsigmoid(self.scores) if self.sigmoid else self.scores).softmax(-1)

    def entropy(self) -> Tensor:
        """[T] How undecided the router is, in nats: 0 if it is sure, and ln E if it has no preference."""
        return torch.special.entr(self.probabilities()).sum(-1)

    def load(self) -> Tensor:
        """[E] Each expert's share of the assignments, before dropping."""
        return self.demand / self.demand.sum().clamp(min=1)

    def dropped_share(self) -> Tensor:
        """The share of assignments that did not fit."""
        return (self.demand - self.filled).sum() / self.demand.sum().clamp(min=1)

    def balance_loss(self) -> Tensor:
        """E x sum(load x mean probability): 1 at perfect balance. The gradient comes through the probabilities."""
        return len(self.demand) * self._mean((self.probabilities() * self.load()).sum(-1))

    def z_loss(self) -> Tensor:
        """The mean squared log-sum-exp of the scores, which keeps them small."""
        return self._mean(self.scores.logsumexp(-1).square())

    def _mean(self, per_token: Tensor) -> Tensor:
        return torch.where(self.mask, per_token, 0).sum() / self.mask.sum().clamp(min=1)


Choose = Callable[[Tensor, Tensor, int], tuple[Tensor, Tensor, Tensor]]


def choose(preferences: Tensor, mask: Tensor, top_k: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's top_k experts, its places in their queues, and the queues' lengths."""
    experts = preferences.topk(top_k, dim=-1).indices
    return experts, *queue(experts, mask[:, None].expand(-1, top_k), preferences.shape[1])


def queue(experts: Tensor, wanted: Tensor, n_experts: int) -> tuple[Tensor, Tensor]:
    """Places [T, K] in token order for the assignments that are `wanted`, and the queues' lengths [E]."""
    # [E, T], because a running sum along the last dimension is the fast one on a GPU.
    chosen = wanted.new_zeros(n_experts, len(experts), dtype=torch.int32).scatter_add(0, experts.T, wanted.T.int())
    return (chosen.cumsum(1, dtype=torch.int32).gather(0, experts.T).T - 1).contiguous(), chosen.sum(1)


def route(
    scores: Tensor,
    top_k: int,
    capacity_factor: float | None = None,
    mask: Tensor | None = None,
    *,
    sigmoid: bool = False,
    renormalize: bool | None = None,
    bias: Tensor | None = None,
    backup: bool = False,
    choose: Choose = choose,
) -> Routing:
    """Send each token to its top_k experts. Places go in token order, so no token can displace an earlier one.

    `bias`, [E] or [T, E], is added to the softmax or sigmoid for the choice, and has no part in the weights.
    """
    n_tokens, n_experts = scores.shape
    if mask is None:
        mask = scores.new_ones(n_tokens, dtype=torch.bool)
    preferences = scores.detach()
    if bias is not None:
        biased = (preferences.sigmoid() if sigmoid else preferences.softmax(-1)) + bias
        preferences = biased.where(preferences > -torch.inf, -torch.inf)
    experts, places, demand = choose(preferences, mask, top_k)
    kept, filled = mask[:, None].expand(-1, top_k), demand
    if capacity_factor is not None:
        places_each = capacity(capacity_factor, demand.sum(), n_experts)
        overflowing, filled = kept & (places >= places_each), demand.clamp(max=places_each)
        kept = kept & ~overflowing
        if backup:
            backups, ranks, moved, extra = _backups(preferences, experts, overflowing, -(-places_each // RESERVE))
            experts, places = backups.where(moved, experts), (filled[backups] + ranks).int().where(moved, places)
            kept, filled = kept | moved, filled + extra

    logits = F.logsigmoid(scores) if sigmoid else scores
    if top_k > 1 if renormalize is None else renormalize:  # A lone renormalised weight is 1, with no gradient.
        weights = logits.gather(-1, experts).softmax(-1)
    else:
        weights = (scores.sigmoid() if sigmoid else scores.softmax(-1)).gather(-1, experts)
    return Routing(scores, experts, weights, places, kept, mask, demand, filled, sigmoid)


def capacity(factor: float, n_assignments: Tensor, n_experts: int) -> Tensor:
    """ceil(factor x n_assignments / n_experts), in integers: in floats, 1.1 x 10 would round up to 12."""
    million = 1_000_000
    return -(-round(min(factor, n_experts) * million) * n_assignments // (n_experts * million))


def _backups(
    preferences: Tensor, experts: Tensor, overflowing: Tensor, reserve: Tensor
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The token's next best experts, their places in the reserves, which of them got one, and the places taken.

    The reserves are queues of their own. Lending out a buffer's free places would make a token depend on later ones.
    """
    n_experts, top_k = preferences.shape[1], experts.shape[1]
    runners_up = preferences.scatter(1, experts, -torch.inf).topk(min(top_k, n_experts - top_k)).indices
    turn = overflowing.cumsum(1) - 1
    backups = runners_up.gather(1, turn.clamp(0, runners_up.shape[1] - 1))
    wanted = overflowing & (turn < runners_up.shape[1])
    ranks, lengths = queue(backups, wanted, n_experts)
    return backups, ranks, wanted & (ranks < reserve), lengths.clamp(max=reserve)


def hashed(token_ids: Tensor, n_experts: int) -> Tensor:
    """[T, E] Fixed pseudo-random preferences in [0, 1), so that a token id always has the same ranking of experts."""
    state = token_ids[:, None].long() * 1024 + torch.arange(n_experts, device=token_ids.device) + 1
    for _ in range(3):
        state = state & 0x7FFFFFFF
        state = (state ^ (state >> 16)) * 0x45D9F3B
    return ((state >> 8) & 0xFFFFFF) / 2**24
