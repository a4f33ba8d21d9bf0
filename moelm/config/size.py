"""Parameters and arithmetic, from the settings alone."""

from typing import NamedTuple

from moelm.config.settings import Settings


class Size(NamedTuple):
    total_parameters: int
    active_parameters: int
    """All but the experts that a token does not use."""
    flops_per_token: int
    """Forward and backward, in the active matrices and in causal attention over `train.seq_len`."""
    expert_flops_per_token: int
    """The part of that which one layer's experts take."""


def measure(settings: Settings) -> Size:
    model, moe = settings.model, settings.moe
    attention = 2 * model.d_model * (model.n_heads + model.n_kv_heads) * model.d_head
    expert = 3 * model.d_model * moe.d_expert
    embedding = model.vocab_size * model.d_model
    norms = (2 * model.n_layers + 1) * model.d_model
    # What a token is multiplied by: each layer's attention, router and chosen experts, and the head.
    matrices = model.n_layers * (attention + moe.n_experts * model.d_model + moe.top_k * expert) + embedding
    active = matrices + embedding + norms
    return Size(
        total_parameters=active + model.n_layers * (moe.n_experts - moe.top_k) * expert,
        active_parameters=active,
        flops_per_token=6 * (matrices + model.n_layers * model.d_model * settings.train.seq_len),
        expert_flops_per_token=6 * moe.top_k * expert,
    )
