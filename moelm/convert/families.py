"""transformers' model types, as data: what their settings and tensors are called, and what they take for granted."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from moelm.config import Settings
from moelm.errors import MoelmError


class Family(NamedTuple):
    architecture: str
    keys: Mapping[str, str]
    """The config's key for each of our settings that the type leaves free, beside the COMMON_KEYS."""
    implied: Mapping[str, Any] = {}
    """Settings that the type fixes otherwise than PLAIN does."""
    defaults: Mapping[str, Any] = {}
    """What transformers assumes when the config lacks a key, beside the COMMON_DEFAULTS."""
    mlp: str = "mlp"
    matrices: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")


PLAIN: dict[str, Any] = {
    **{"model.qk_norm": False, "model.qkv_bias": False, "moe.n_experts": 1, "moe.top_k": 1, "moe.d_shared": 0},
    **{"moe.activation": "swiglu", "moe.router": "learned", "moe.scoring": "softmax", "moe.balance": "loss"},
    "moe.renormalize": True,
}
COMMON_KEYS = {
    "model.vocab_size": "vocab_size",
    "model.d_model": "hidden_size",
    "model.n_layers": "num_hidden_layers",
    "model.n_heads": "num_attention_heads",
    "model.n_kv_heads": "num_key_value_heads",
    "model.head_width": "head_dim",
    "model.max_seq_len": "max_position_embeddings",
    "model.norm_eps": "rms_norm_eps",
    "model.rope_theta": "rope_theta",
    "model.tie_embeddings": "tie_word_embeddings",
    "moe.d_expert": "intermediate_size",
}
COMMON_DEFAULTS: dict[str, Any] = {
    **{"head_dim": None, "rms_norm_eps": 1e-6, "rope_theta": 1e4, "tie_word_embeddings": False},
    **{"norm_topk_prob": False, "qkv_bias": True, "max_position_embeddings": 2048},
}
_ROUTED = {"moe.n_experts": "num_experts", "moe.top_k": "num_experts_per_tok", "moe.renormalize": "norm_topk_prob"}
_QWEN = _ROUTED | {"moe.d_expert": "moe_intermediate_size"}
_LONG = {"max_position_embeddings": 32768, "use_sliding_window": False}
_MISTRAL = {"max_position_embeddings": 131072, "num_key_value_heads": 8}

# In the order in which an export tries them.
FAMILIES = {
    "llama": Family("LlamaForCausalLM", {}),
    "mistral": Family("MistralForCausalLM", {}, defaults=_MISTRAL | {"sliding_window": 4096}),
    "qwen2": Family("Qwen2ForCausalLM", {}, {"model.qkv_bias": True}, _LONG),
    "qwen3": Family("Qwen3ForCausalLM", {}, {"model.qk_norm": True}, _LONG | {"head_dim": 128}),
    "mixtral": Family(
        "MixtralForCausalLM",
        {"moe.n_experts": "num_local_experts", "moe.top_k": "num_experts_per_tok"},
        defaults=_MISTRAL | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_experts_per_tok": 2},
        mlp="block_sparse_moe",
        matrices=("w1", "w3", "w2"),
    ),
    "qwen2_moe": Family(
        "Qwen2MoeForCausalLM",
        _QWEN | {"moe.d_shared": "shared_expert_intermediate_size", "model.qkv_bias": "qkv_bias"},
        defaults=_LONG,
    ),
    "qwen3_moe": Family("Qwen3MoeForCausalLM", _QWEN, {"model.qk_norm": True}, _LONG),
    "olmoe": Family(
        "OlmoeForCausalLM", _ROUTED, {"model.qk_norm": "full"}, {"rms_norm_eps": 1e-5, "max_position_embeddings": 4096}
    ),
}


def stated(settings: Settings) -> dict[str, Any]:
    """The settings under their `section.key`, with nothing left to be inferred."""
    moe = settings.moe
    return settings.flat() | {
        "model.head_width": settings.model.d_head,
        "model.max_seq_len": settings.context,
        "moe.renormalize": moe.renormalizes or moe.n_experts == 1,
    }


def carrier(settings: Settings, among: tuple[str, ...] = tuple(FAMILIES), target: str = "transformers") -> str:
    """The first model type that computes exactly what these settings do."""
    values, shape = stated(settings), settings.model
    misfits = {}
    for name in among:
        family = FAMILIES[name]
        fixed = {key: value for key, value in (PLAIN | dict(family.implied)).items() if key not in family.keys}
        if name == "olmoe":  # Its query norm is as wide as the model.
            fixed["model.head_width"] = shape.d_model / shape.n_heads
        misfits[name] = [key for key, value in fixed.items() if values[key] != value]
        if not misfits[name]:
            return name
    closest = min(among, key=lambda name: ("moe.n_experts" in misfits[name], len(misfits[name])))
    causes = " and ".join(f"{key}={str(values[key]).lower()}" for key in misfits[closest])
    raise MoelmError(f"this model cannot be exported to {target}: the closest type, {closest}, cannot carry {causes}")


Parts = dict[str, tuple[int, ...]]


def tensor_parts(settings: Settings, family: Family, fused: bool = False) -> dict[str, Parts]:
    """For each of our tensors, the names and shapes of theirs which, laid end to end, make it up.

    `fused` is transformers 5's layout in memory, with a layer's experts stacked.
    """
    model, moe = settings.model, settings.moe
    D, E, F, table = model.d_model, moe.n_experts, moe.d_expert, (model.vocab_size, model.d_model)
    widths = dict(zip("qkv", (n * model.d_head for n in (model.n_heads, *[model.n_kv_heads] * 2)), strict=True))
    gate, up, down = family.matrices
    routed, mlp = "moe.n_experts" in family.keys, "mlp" if fused else family.mlp
    experts = [f"{mlp}.experts.{expert}" for expert in range(E)] if routed else [mlp]
    block: dict[str, Parts] = {
        "attention_norm.weight": {"input_layernorm.weight": (D,)},
        "attention.qkv.weight": {f"self_attn.{part}_proj.weight": (rows, D) for part, rows in widths.items()},
        "attention.out.weight": {"self_attn.o_proj.weight": (D, widths["q"])},
        "moe_norm.weight": {"post_attention_layernorm.weight": (D,)},
        "moe.router": {f"{mlp}.gate.weight": (E, D)} if routed else {},
        "moe.gate_up": {f"{expert}.{part}.weight": (F, D) for expert in experts for part in (gate, up)},
        "moe.down": {f"{expert}.{down}.weight": (D, F) for expert in experts},
    }
    if fused:
        block["moe.gate_up"] = {"mlp.experts.gate_up_proj": (E, 2 * F, D)}
        block["moe.down"] = {"mlp.experts.down_proj": (E, D, F)}
    if model.qkv_bias:
        block["attention.qkv.bias"] = {f"self_attn.{part}_proj.bias": (rows,) for part, rows in widths.items()}
    for part in "qk" if model.qk_norm else "":
        width = widths[part] if model.qk_norm == "full" else model.d_head
        block[f"attention.{part}_norm.weight"] = {f"self_attn.{part}_norm.weight": (width,)}
    if moe.d_shared:
        block["moe.shared_router"] = {"mlp.shared_expert_gate.weight": (1, D)}
        block["moe.shared_gate_up"] = {f"mlp.shared_expert.{part}.weight": (moe.d_shared, D) for part in (gate, up)}
        block["moe.shared_down"] = {f"mlp.shared_expert.{down}.weight": (D, moe.d_shared)}

    parts: dict[str, Parts] = {"embedding.weight": {"model.embed_tokens.weight": table}}
    for layer in range(model.n_layers):
        for ours, theirs in block.items():
            parts[f"blocks.{layer}.{ours}"] = {f"model.layers.{layer}.{name}": shape for name, shape in theirs.items()}
    parts["norm.weight"] = {"model.norm.weight": (D,)}
    return parts if model.tie_embeddings else parts | {"head.weight": {"lm_head.weight": table}}
