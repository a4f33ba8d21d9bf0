"""How a run lies over several ranks: what is possible, and what it costs each of them."""

from typing import NamedTuple

from moelm.config.settings import Settings
from moelm.config.size import measure
from moelm.errors import MoelmError


class Layout(NamedTuple):
    """Figures for one rank, in bytes. Sharded ones are averages: a first dimension may not divide evenly."""

    weight_bytes: int
    """fp32 master weights. Their gradients take as much again."""
    optimizer_bytes: int
    all_to_all_bytes: int
    """Rows sent to other ranks in a step, forward and backward, if nothing is dropped and the load is even."""


def check_layout(settings: Settings, n_ranks: int) -> None:
    experts, train = settings.parallel.experts, settings.train
    refusals = {
        f"parallel.experts ({experts}) must divide the number of ranks ({n_ranks}); start them with torchrun": (
            n_ranks % experts
        ),
        f"moe.n_experts ({settings.moe.n_experts}) must be a multiple of parallel.experts ({experts})": (
            settings.moe.n_experts % experts
        ),
        "parallel.shard and parallel.experts cannot be combined; choose one": experts > 1 and settings.parallel.shard,
        f"train.batch_size ({train.batch_size}) must be a multiple of the number of ranks ({n_ranks})": (
            train.batch_size % n_ranks
        ),
        f"a rank's {train.batch_size // n_ranks} sequences must be a multiple of train.micro_batch_size": (
            train.batch_size // n_ranks % (train.micro_batch_size or 1)
        ),
    }
    for reason, holds in refusals.items():
        if holds:
            raise MoelmError(reason)


def lay_out(settings: Settings, n_ranks: int, itemsize: int = 2) -> Layout:
    """`itemsize` is that of the products' dtype."""
    check_layout(settings, n_ranks)
    model, size, experts = settings.model, measure(settings), settings.parallel.experts
    shards = n_ranks if settings.parallel.shard else 1
    held = (size.total_parameters - size.expert_parameters + size.expert_parameters // experts) // shards
    # Muon keeps one moment. AdamW keeps two, and under Muon it has the embedding and some small tensors.
    tables = model.vocab_size * (model.d_model + shards)
    routers = model.n_layers * model.d_model * (settings.moe.n_experts + 2)
    second_moments = (tables + routers) // shards if settings.train.optimizer == "muon" else held
    rows = settings.train.tokens_per_step // n_ranks * settings.moe.top_k * model.n_layers * (experts - 1) // experts
    exchanges = 6 if settings.train.recompute else 4
    return Layout(4 * held, 4 * (held + second_moments), exchanges * rows * model.d_model * itemsize)
