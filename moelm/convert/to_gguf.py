"""A checkpoint as one GGUF file of the `llama` architecture, for llama.cpp."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from moelm.checkpoint import Checkpoint
from moelm.config import Settings
from moelm.convert.families import carrier
from moelm.data.tokenizer import Tokenizer
from moelm.errors import MoelmError, suggest
from moelm.storage import atomic

TYPES = ("f32", "f16", "bf16", "q8_0")
# llama.cpp splits text by rules of its own, which go by name. These are known to match a pre-tokenizer's steps.
SPLITTERS = {("ByteLevel",): "gpt-2", ("Digits", "ByteLevel"): "smollm"}
NAMES = {
    "embedding.weight": "token_embd",
    "norm.weight": "output_norm",
    "head.weight": "output",
    "attention_norm.weight": "attn_norm",
    "attention.out.weight": "attn_output",
    "moe_norm.weight": "ffn_norm",
}


def export_gguf(checkpoint: Checkpoint, out: Path, dtype: str = "auto") -> str:
    """Returns the type of the matrices, which by default is the stored one."""
    try:
        import gguf
    except ImportError as error:
        raise MoelmError("exporting to GGUF needs the gguf package: pip install gguf") from error
    settings = checkpoint.settings
    carrier(settings, ("llama", "mixtral"), "GGUF")
    if dtype == "auto":
        dtype = {torch.bfloat16: "bf16", torch.float16: "f16"}.get(next(checkpoint.weights())[1].dtype, "f32")
    if (dtype := dtype.lower().replace("fp", "f")) not in TYPES:
        raise MoelmError(f"unknown GGUF type {dtype!r}; {suggest(dtype, TYPES)}")
    if out.exists():
        raise MoelmError(f"{out} already exists; choose another name, or delete it")

    with atomic(out) as partial:
        writer = gguf.GGUFWriter(partial, "llama", use_temp_file=True)
        writer.add_name(out.stem)
        writer.add_file_type(gguf.LlamaFileType["ALL_F32" if dtype == "f32" else f"MOSTLY_{dtype.upper()}"])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _add_shape(writer, settings)
        _add_vocabulary(writer, checkpoint.tokenizer(), settings.model.vocab_size)
        for ours, stored in checkpoint.weights():
            for name, tensor in _renamed(ours, stored.float(), settings):
                exact = tensor.ndim == 1 or name.endswith("gate_inp")
                uneven = dtype == "q8_0" and tensor.shape[-1] % 32  # Its blocks are 32 long.
                kind = gguf.GGMLQuantizationType["F32" if exact else "F16" if uneven else dtype.upper()]
                writer.add_tensor(f"{name}.weight", gguf.quantize(tensor.contiguous().numpy(), kind), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
    return dtype


def _add_shape(writer: Any, settings: Settings) -> None:
    model, moe = settings.model, settings.moe
    writer.add_vocab_size(model.vocab_size)
    writer.add_context_length(settings.context)
    writer.add_embedding_length(model.d_model)
    writer.add_block_count(model.n_layers)
    writer.add_feed_forward_length(moe.d_expert)
    writer.add_head_count(model.n_heads)
    writer.add_head_count_kv(model.n_kv_heads)
    for add in (writer.add_key_length, writer.add_value_length, writer.add_rope_dimension_count):
        add(model.d_head)
    writer.add_rope_freq_base(model.rope_theta)
    writer.add_layer_norm_rms_eps(model.norm_eps)
    if moe.n_experts > 1:
        writer.add_expert_count(moe.n_experts)
        writer.add_expert_used_count(moe.top_k)


def _add_vocabulary(writer: Any, tokenizer: Tokenizer, vocab_size: int) -> None:
    from gguf import TokenType

    described = json.loads(tokenizer.backend.to_str())
    splitter = described["pre_tokenizer"] or {"type": None}
    steps = splitter.get("pretokenizers", [splitter])
    name = SPLITTERS.get(tuple(step["type"] for step in steps))
    usual = all(
        not step.get("add_prefix_space") and step.get("use_regex", True) and step.get("individual_digits", True)
        for step in steps
    )
    if not (name and usual) or described["normalizer"] or described["model"]["type"] != "BPE":
        raise MoelmError("this tokenizer cannot be exported to GGUF; use --format hf and llama.cpp's own converter")
    added = {
        each["id"]: TokenType.CONTROL if each["special"] else TokenType.USER_DEFINED
        for each in described["added_tokens"]
    }
    tokens = [tokenizer.backend.id_to_token(number) for number in range(vocab_size)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre(name)
    writer.add_token_list([token or f"[PAD{number}]" for number, token in enumerate(tokens)])
    writer.add_token_types(
        [added.get(n, TokenType.NORMAL if token else TokenType.UNUSED) for n, token in enumerate(tokens)]
    )
    # llama.cpp wants at least one merge, and this one cannot occur in byte-level text.
    writer.add_token_merges([" ".join(pair) for pair in described["model"]["merges"]] or ["\u2400 \u2400"])
    writer.add_bos_token_id([*tokenizer.opening, tokenizer.end_of_text][0])
    writer.add_eos_token_id(tokenizer.end_of_text)
    writer.add_add_bos_token(bool(tokenizer.opening))


def _renamed(name: str, tensor: Tensor, settings: Settings) -> Iterator[tuple[str, Tensor]]:
    model, routed, prefix = settings.model, settings.moe.n_experts > 1, ""
    if name.startswith("blocks."):
        _, layer, name = name.split(".", 2)
        prefix = f"blk.{layer}."
    if name == "attention.qkv.weight":
        q, k, v = tensor.split([heads * model.d_head for heads in (model.n_heads, model.n_kv_heads, model.n_kv_heads)])
        # RoPE's pairs are a head's two halves here, and neighbouring rows there.
        q, k = (
            part.view(-1, 2, model.d_head // 2, model.d_model).transpose(1, 2).reshape(part.shape) for part in (q, k)
        )
        parts = {"attn_q": q, "attn_k": k, "attn_v": v}
    elif name in ("moe.gate_up", "moe.down"):
        stacks = {"down": tensor} if name == "moe.down" else dict(zip(("gate", "up"), tensor.chunk(2, 1), strict=True))
        parts = {f"ffn_{part}{'_exps' * routed}": stack if routed else stack[0] for part, stack in stacks.items()}
    elif name == "moe.router":
        parts = {"ffn_gate_inp": tensor} if routed else {}
    else:
        parts = {NAMES[name]: tensor}
    return ((prefix + part, values) for part, values in parts.items())
