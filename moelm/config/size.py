"""Parameters and arithmetic, from the settings alone."""

from typing import NamedTuple

from moelm.config.settings import Settings


class Size(NamedTuple):
    total_parameters: int
    active_parameters: int
    """All but the experts that a token does not use."""
    expert_parameters: int
    """In the routed experts of all layers."""
    flops_per_token: int
    """Forward and backward, in the active matrices and in causal attention over `train.seq_len`."""
    expert_flops_per_token: int
    """The part of that which one layer's experts take."""


def measure(settings: Settings) -> Size:
    model, moe = settings.model, settings.moe
    queries, keys = model.n_heads * model.d_head, model.n_kv_heads * model.d_head
    attention = 2 * model.d_model * (queries + keys)
    per_unit = (3 if moe.activation == "swiglu" else 2) * model.d_model
    expert, shared = per_unit * moe.d_expert, per_unit * moe.d_shared
    routers = (moe.n_experts * (moe.router == "learned") + (moe.d_shared > 0)) * model.d_model
    embedding = model.vocab_size * model.d_model
    qk_norms = {False: 0, True: 2 * model.d_head, "full": queries + keys}[model.qk_norm]
    vectors = model.n_layers * (2 * model.d_model + qk_norms + model.qkv_bias * (queries + 2 * keys)) + model.d_model
    # What a token is multiplied by: each layer's attention, router and chosen experts, and the head.
    matrices = model.n_layers * (attention + routers + moe.top_k * expert + shared) + embedding
    active = matrices + embedding * (not model.tie_embeddings) + vectors
    return Size(
        total_parameters=active + model.n_layers * (moe.n_experts - moe.top_k) * expert,
        active_parameters=active,
        expert_parameters=model.n_layers * moe.n_experts * expert,
        flops_per_token=6 * (matrices + model.n_layers * queries * settings.train.seq_len),
        expert_flops_per_token=6 * (moe.top_k * expert + shared),
    )
