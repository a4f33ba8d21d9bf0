"""A checkpoint as a folder that transformers loads with no custom code."""

import json
from collections.abc import Iterator
from math import prod
from pathlib import Path
from typing import Any

import tokenizers
from torch import Tensor

from moelm.checkpoint import CONFIG, Checkpoint
from moelm.config import Settings, measure, override
from moelm.convert.families import COMMON_KEYS, FAMILIES, carrier, stated, tensor_parts
from moelm.convert.from_hf import INDEX, SINGLE
from moelm.data.tokenizer import FILE, Tokenizer
from moelm.storage import atomic_folder
from moelm.tensors import Named, write_tensors

FILLER = 8  # Qwen2-MoE always has a shared expert. A model without one gets one of zeros, this wide.


def export_hf(checkpoint: Checkpoint, out: Path) -> str:
    """Returns the model type that it wrote."""
    settings, tokenizer = checkpoint.settings, checkpoint.tokenizer()
    kind = carrier(settings)
    marks = {"bos_token_id": [*tokenizer.opening, tokenizer.end_of_text][0], "eos_token_id": tokenizer.end_of_text}
    dtype = str(next(checkpoint.weights())[1].dtype).removeprefix("torch.")
    with atomic_folder(out) as folder:
        homes = write_tensors(folder, "model", hf_tensors(settings, kind, checkpoint.weights()))
        padding = list(range(tokenizer.size, settings.model.vocab_size))  # Ids that are no tokens.
        files = {
            CONFIG: hf_config(settings, kind) | marks | {"dtype": dtype, "moelm_origin": checkpoint.origin},
            "generation_config.json": marks
            | {
                "eos_token_id": tokenizer.ends,
                "pad_token_id": tokenizer.end_of_text,
                "suppress_tokens": padding or None,
            },
            "tokenizer_config.json": _save_tokenizer(tokenizer, folder) | {"model_max_length": settings.context},
        }
        if SINGLE not in homes.values():
            files[INDEX] = {"metadata": {}, "weight_map": homes}
        for name, contents in files.items():
            (folder / name).write_text(json.dumps(contents, indent=2) + "\n", encoding="utf-8")
        (folder / "README.md").write_text(_model_card(checkpoint, kind), encoding="utf-8")
    return kind


def hf_config(settings: Settings, kind: str) -> dict[str, Any]:
    family, values = FAMILIES[kind], stated(_as_exported(settings, kind))
    return {
        "architectures": [family.architecture],
        "model_type": kind,
        "intermediate_size": settings.moe.d_expert,
        **{theirs: values[ours] for ours, theirs in (COMMON_KEYS | dict(family.keys)).items()},
        "hidden_act": "silu",
        "sliding_window": None,
        "pad_token_id": None,
    }


def hf_tensors(settings: Settings, kind: str, weights: Named, fused: bool = False) -> Iterator[tuple[str, Tensor]]:
    parts = tensor_parts(_as_exported(settings, kind), FAMILIES[kind], fused)
    for name, tensor in weights:
        if theirs := parts.pop(name):
            pieces = tensor.flatten().split([prod(shape) for shape in theirs.values()])
            yield from ((each, piece.view(theirs[each])) for each, piece in zip(theirs, pieces, strict=True))
    for theirs in parts.values():
        yield from ((each, tensor.new_zeros(shape)) for each, shape in theirs.items())


def _as_exported(settings: Settings, kind: str) -> Settings:
    return override(settings, {"moe.d_shared": settings.moe.d_shared or FILLER}) if kind == "qwen2_moe" else settings


def _save_tokenizer(tokenizer: Tokenizer, folder: Path) -> dict[str, Any]:
    """A tokenizer that opens each text as moelm does. Returns its config."""
    backend = tokenizers.Tokenizer.from_str(tokenizer.backend.to_str())
    opening = {backend.id_to_token(token): token for token in tokenizer.opening}
    if opening:
        backend.post_processor = tokenizers.processors.TemplateProcessing(
            single=[*opening, "$A"], pair=[*opening, "$A", "$B"], special_tokens=list(opening.items())
        )
    (folder / FILE).write_text(backend.to_str(), encoding="utf-8")
    end = backend.id_to_token(tokenizer.end_of_text)
    return {
        "tokenizer_class": "PreTrainedTokenizerFast",
        **{"bos_token": next(iter(opening), end), "eos_token": end, "pad_token": end, "padding_side": "left"},
        "model_input_names": ["input_ids", "attention_mask"],
        "split_special_tokens": not tokenizer.marks.spelt,
        "clean_up_tokenization_spaces": False,
    }


def _model_card(checkpoint: Checkpoint, kind: str) -> str:
    settings, record = checkpoint.settings, checkpoint.training.get("record", {})
    size, moe = measure(settings), settings.moe
    facts = {
        "Parameters": f"{size.total_parameters:,}, of which {size.active_parameters:,} are active per token",
        "Layers": f"{settings.model.n_layers}, of width {settings.model.d_model}",
        "Experts": f"{moe.n_experts} per layer, top-{moe.top_k}",
        "Context": f"{settings.context:,} tokens",
        "Started from": checkpoint.origin and f"`{checkpoint.origin.replace('`', '')}`",
        "Trained on": record and f"{record['tokens']:,} tokens",
        "Held-out loss": "val_loss" in record and f"{record['val_loss']:.3f} nats per token",
    }
    return (
        "---\nlibrary_name: transformers\npipeline_tag: text-generation\ntags: [moelm]\n---\n\n"
        f"# A `{kind}` language model, exported from moelm\n\n"
        + "".join(f"- {name}: {value}\n" for name, value in facts.items() if value)
        + "\n```python\nfrom transformers import pipeline\n\n"
        + 'print(pipeline("text-generation", "THIS_FOLDER")("The"))\n```\n'
    )
