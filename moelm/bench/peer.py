"""transformers' model with a moelm model's weights."""

from typing import Any

import torch

from moelm.convert.families import FAMILIES, carrier
from moelm.convert.to_hf import hf_config, hf_tensors
from moelm.errors import MoelmError
from moelm.model import Transformer


def mixtral(model: Transformer, dtype: torch.dtype, experts: str = "grouped_mm") -> Any:
    """A Mixtral, or the type that carries the model's options.

    It is wholly in `dtype`: with fp32 weights under autocast, it would run its experts in fp32.
    """
    try:
        from transformers import AutoConfig, AutoModelForCausalLM
    except ImportError as error:
        raise MoelmError("the benchmark needs transformers: pip install 'transformers>=5.17'") from error
    kind = carrier(model.settings, tuple(name for name, family in FAMILIES.items() if "moe.n_experts" in family.keys))
    config = AutoConfig.for_model(**hf_config(model.settings, kind), bos_token_id=None, eos_token_id=None)
    with model.device:
        peer = AutoModelForCausalLM.from_config(config, dtype=dtype, experts_implementation=experts)
    weights = dict(hf_tensors(model.settings, kind, model.state_dict().items(), fused=True))
    peer.load_state_dict({"lm_head.weight": model.head_weight} | weights)
    return peer
