"""A transformers model, in a folder or on the hub, read as if it were one of our checkpoints."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moelm.checkpoint import CONFIG, Checkpoint
from moelm.config import Settings, load_settings, override
from moelm.convert.families import COMMON_DEFAULTS, COMMON_KEYS, FAMILIES, PLAIN, tensor_parts
from moelm.data.tokenizer import Marks, Tokenizer, read_backend
from moelm.errors import MoelmError, suggest
from moelm.hub import download
from moelm.tensors import TensorFiles

if TYPE_CHECKING:
    from torch import Tensor

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
TOKENIZER_FILES = ["*config.json", "tokenizer.json"]
# Keys that change what a model computes, with the only value that we implement. Absent or null is as good.
ONLY: dict[str, Any] = {
    **{"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "clip_qkv": None, "quantization_config": None},
    **{"rope_type": "default", "partial_rotary_factor": 1, "rope_interleaved": False, "quantization": None},
    **{"decoder_sparse_step": 1, "mlp_only_layers": [], "dual_chunk_attention_config": None, "is_causal": True},
}


def open_checkpoint(source: str | Path) -> Checkpoint:
    """One of ours, or a transformers model by its folder or its name on the hub."""
    path = Path(source)
    if _is_hub_name(path):
        read_settings(path)  # What we cannot run is refused before the download.
        files = [*TOKENIZER_FILES, INDEX, "model*.safetensors"]
        return HFCheckpoint(download(path.as_posix(), files), path.as_posix())
    if (path / CONFIG).is_file() and "model_type" in _read(path / CONFIG):
        return HFCheckpoint(path, path.resolve().name)
    return Checkpoint(path)


def read_settings(source: str | Path) -> Settings:
    """The same checkpoint's settings, with no download of its weights."""
    if not _is_hub_name(Path(source)):
        return open_checkpoint(source).settings
    try:
        folder = download(Path(source).as_posix(), [CONFIG])
    except MoelmError as error:
        raise MoelmError(f"no such checkpoint: {source}; as a name on the hub, {error}") from error
    return _settings(_read(folder / CONFIG))


def open_tokenizer(source: str) -> Tokenizer:
    """That of a model which moelm can run, with its conventions and no download of its weights; or else any."""
    path = Path(source)
    with suppress(MoelmError):
        if path.is_dir():
            return open_checkpoint(path).tokenizer()
        if _is_hub_name(path) and path.suffix != ".json":
            read_settings(path)
            return _read_tokenizer(download(path.as_posix(), TOKENIZER_FILES))
    return Tokenizer.load(source)


def _is_hub_name(path: Path) -> bool:
    """OWNER/NAME. If there is a folder OWNER here, it is a mistyped path, and nothing is sent."""
    return bool(re.fullmatch(r"\w[\w.-]*/[\w.-]+", path.as_posix())) and not path.parent.exists()


class HFCheckpoint(Checkpoint):
    def __init__(self, folder: Path, name: str) -> None:
        self.folder, self.name, self.training, self._config = folder, name, {}, _read(folder / CONFIG)
        self.settings = _settings(self._config)
        self.origin = self._config.get("moelm_origin", name)  # Our exports say where their weights came from.
        if not (folder / INDEX).exists() and not (folder / SINGLE).exists():
            raise MoelmError(f"{name} has no {SINGLE}; only safetensors are read, since other formats can run code")
        shards = (
            [SINGLE] if (folder / SINGLE).exists() else sorted({*_read(folder / INDEX).get("weight_map", {}).values()})
        )
        self._files = TensorFiles(folder, shards)
        stored = self._files.shapes
        for derived in [each for each in stored if each.endswith("rotary_emb.inv_freq")]:
            del stored[derived]
        if self.settings.model.tie_embeddings and "lm_head.weight" in stored:
            if self._files.read("lm_head.weight").equal(self._files.read("model.embed_tokens.weight")):
                del stored["lm_head.weight"]
            else:
                self.settings = override(self.settings, {"model.tie_embeddings": False})

    def weights(self) -> Iterator[tuple[str, Tensor]]:
        from moelm.model import Transformer

        family, stored = FAMILIES[self._config["model_type"]], self._files.shapes
        parts = tensor_parts(self.settings, family, fused="model.layers.0.mlp.experts.gate_up_proj" in stored)
        self._files.require({name: shape for theirs in parts.values() for name, shape in theirs.items()})
        like = Transformer.empty(self.settings).state_dict()
        return ((name, self._joined(list(parts[name]), like[name].shape)) for name in like)

    def _joined(self, names: list[str], shape: tuple[int, ...]) -> Tensor:
        import torch

        if not names:  # A dense model has no router, and a router over one expert has no effect.
            return self._files.read("model.norm.weight").new_zeros(shape)
        parts = [self._files.read(name) for name in names]
        for name, part in zip(names, parts, strict=True):
            if part.dtype not in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
                raise MoelmError(
                    f"{self.folder}: {name} is stored as {part.dtype}; quantised weights are not supported"
                )
        return (torch.cat(parts) if parts[1:] else parts[0]).view(shape)

    def _tokenizer(self) -> Tokenizer:
        return _read_tokenizer(self.folder)


def _read_tokenizer(folder: Path) -> Tokenizer:
    backend = read_backend(folder)
    config, options, generation = (
        _read(path) if path.exists() else {}
        for path in (folder / CONFIG, folder / "tokenizer_config.json", folder / "generation_config.json")
    )

    def named(key: str) -> list[int]:
        token = options.get(key) or ""
        number = backend.token_to_id(token["content"] if isinstance(token, dict) else token)
        return [] if number is None else [number]

    marked = backend.encode("a")
    opening = marked.ids[: marked.sequence_ids.index(0)] if 0 in marked.sequence_ids else []
    if options.get("add_bos_token") is not None:
        opening = (named("bos_token") or opening) * options["add_bos_token"]
    listed = [source.get("eos_token_id") for source in (config, generation)]
    ends = [end for each in listed for end in (each if isinstance(each, list) else [each]) if end is not None]
    ends = [end for end in dict.fromkeys(named("eos_token") + ends) if backend.id_to_token(end) is not None]
    if not ends:
        raise MoelmError(f"{folder} names no end-of-text token: its config lacks eos_token_id")
    return Tokenizer(backend, Marks(opening, ends, not options.get("split_special_tokens")))


def _read(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError) as error:
        raise MoelmError(f"{path} is damaged: it is not a JSON object") from error


def _settings(given: Mapping[str, Any]) -> Settings:
    if (kind := given.get("model_type")) not in FAMILIES:
        raise MoelmError(f"model_type {kind} is not supported; {suggest(str(kind), FAMILIES)}")
    family = FAMILIES[kind]
    config = COMMON_DEFAULTS | dict(family.defaults) | dict(given)
    for key in ("rope_parameters", "rope_scaling"):
        rope = config.get(key) or {}
        if (scaling := rope.get("rope_type") or rope.get("type") or "default") != "default":
            raise MoelmError(f"the config's {key} asks for RoPE scaling ({scaling}), which is not supported")
        config |= rope
    for key, value in ONLY.items():
        if config.get(key) not in (value, None):
            raise MoelmError(f"the config's {key}={json.dumps(config[key])[:80]} is not supported")
    window, layers = config.get("sliding_window"), config.get("layer_types") or ["sliding_attention"]
    sliding = window and config.get("use_sliding_window", True) and set(layers) != {"full_attention"}
    if sliding and window < config["max_position_embeddings"]:
        raise MoelmError(f"the config's sliding_window={window} is in effect, which is not supported")

    config["num_key_value_heads"] = config.get("num_key_value_heads") or config.get("num_attention_heads")
    config["num_experts"] = config["num_local_experts"] = config.get("num_local_experts") or config.get("num_experts")
    values = PLAIN | dict(family.implied)
    for ours, theirs in (COMMON_KEYS | dict(family.keys)).items():
        if config.get(theirs) is None and theirs != "head_dim":
            raise MoelmError(f"the config lacks {theirs}")
        values[ours] = config[theirs]
    # What the defaults imply is left to them, so that a change of heads or of top_k carries it along.
    if (values["model.head_width"] or 0) * values["model.n_heads"] == values["model.d_model"]:
        values["model.head_width"] = None
    if values["moe.n_experts"] == 1 or values["moe.renormalize"] == (values["moe.top_k"] > 1):
        values["moe.renormalize"] = None
    return load_settings("nano", inherited=values | {"train.seq_len": min(1024, values["model.max_seq_len"])})
