"""Expert parallelism: rows travel to the rank that holds their expert, go through its backend, and come back."""

from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from moelm.moe import Experts, Routing
from moelm.moe.portable import dispatch
from moelm.parallel.shards import local


@torch.compiler.disable
def exchanged(group: Any, backend: Experts, x: Tensor, routing: Routing, gate_up: Tensor, down: Tensor) -> Tensor:
    """For `MoE.around_experts`. A rank with nothing to send or to compute still takes part in every exchange."""
    sent = routing.filled.view(group.size(), -1)
    received = torch.empty_like(sent)
    dist.all_to_all_single(received, sent, group=group)
    to_each, from_each = torch.stack([sent.sum(1), received.sum(1)]).tolist()
    _, assignments, _ = dispatch(routing.experts, routing.places, routing.kept, routing.filled, sum(to_each), 1)
    tokens = assignments // routing.experts.shape[1]

    rows = _AllToAll.apply(x[tokens], to_each, from_each, group)
    rows = backend(rows, _arrivals(received, len(rows), routing), local(gate_up), local(down))
    rows = _AllToAll.apply(rows, from_each, to_each, group) * routing.weights.flatten()[assignments, None]
    return rows.new_zeros(len(x), rows.shape[1]).index_add(0, tokens, rows).to(x.dtype)


def _arrivals(counts: Tensor, n_rows: int, like: Routing) -> Routing:
    """The routing of rows that come sorted by sender and then by expert, `counts` [ranks, local experts] of each."""
    runs = torch.repeat_interleave(counts.flatten(), output_size=n_rows)
    earlier_senders = (counts.cumsum(0) - counts).flatten()
    run_starts = counts.flatten().cumsum(0) - counts.flatten()
    places = torch.arange(n_rows, device=counts.device) + (earlier_senders - run_starts)[runs]
    return like._replace(
        experts=runs[:, None] % counts.shape[1],
        weights=like.weights.new_ones(n_rows, 1),
        places=places[:, None].int(),
        kept=like.kept.new_ones(n_rows, 1),
        filled=counts.sum(0),
    )


class _AllToAll(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, rows: Tensor, to_each: list[int], from_each: list[int], group: Any) -> Tensor:
        ctx.way_back = from_each, to_each, group
        arrived = rows.new_empty(sum(from_each), rows.shape[1])
        dist.all_to_all_single(arrived, rows.contiguous(), from_each, to_each, group)
        return arrived

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _AllToAll.apply(gradient, *ctx.way_back), None, None, None
