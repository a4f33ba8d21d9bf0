"""transformers' Mixtral, holding a moelm model's weights."""

from typing import Any

import torch
from torch import Tensor

from moelm.errors import MoelmError
from moelm.model import Transformer

NAMES = {
    "embedding.": "embed_tokens.",
    "blocks.": "layers.",
    "attention_norm": "input_layernorm",
    "moe_norm": "post_attention_layernorm",
    "attention.out": "self_attn.o_proj",
    "attention.qkv": "self_attn.qkv",
    "moe.router": "mlp.gate.weight",
    "moe.gate_up": "mlp.experts.gate_up_proj",
    "moe.down": "mlp.experts.down_proj",
}


def mixtral(model: Transformer, dtype: torch.dtype, experts: str = "grouped_mm") -> Any:
    """A MixtralForCausalLM wholly in `dtype`: with fp32 weights under autocast, it would run its experts in fp32."""
    try:
        from transformers import AutoModelForCausalLM, MixtralConfig
    except ImportError as error:
        raise MoelmError("the benchmark needs transformers: pip install 'transformers>=5.17'") from error
    shape, moe = model.settings.model, model.settings.moe
    if moe.top_k == 1 and moe.n_experts > 1:
        raise MoelmError("a model with moe.top_k=1 keeps its weights raw, so it is no Mixtral to compare with")
    config = MixtralConfig(
        vocab_size=shape.vocab_size,
        hidden_size=shape.d_model,
        intermediate_size=moe.d_expert,
        num_hidden_layers=shape.n_layers,
        num_attention_heads=shape.n_heads,
        num_key_value_heads=shape.n_kv_heads,
        num_local_experts=moe.n_experts,
        num_experts_per_tok=moe.top_k,
        max_position_embeddings=model.settings.context,
        rms_norm_eps=shape.norm_eps,
        rope_parameters={"rope_type": "default", "rope_theta": shape.rope_theta},
        use_cache=False,
    )
    with model.device:
        peer = AutoModelForCausalLM.from_config(config, dtype=dtype, experts_implementation=experts)
    peer.load_state_dict(_weights(model))
    return peer


def _weights(model: Transformer) -> dict[str, Tensor]:
    shape = model.settings.model
    weights: dict[str, Tensor] = {}
    for name, tensor in model.state_dict().items():
        for ours, theirs in NAMES.items():
            name = name.replace(ours, theirs)
        name = "lm_head.weight" if name == "head.weight" else f"model.{name}"
        if "qkv" in name:
            parts = tensor.split(
                [heads * shape.d_head for heads in (shape.n_heads, shape.n_kv_heads, shape.n_kv_heads)]
            )
            weights |= {name.replace("qkv", f"{letter}_proj"): part for letter, part in zip("qkv", parts, strict=True)}
        else:
            weights[name] = tensor
    return weights
