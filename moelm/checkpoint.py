"""A checkpoint: a self-contained folder of JSON and safetensors. docs/formats.md describes the files.

Torch is imported only when tensors are read or written, so a checkpoint's settings open at once.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from safetensors import SafetensorError, safe_open

from moelm.config import Settings, override
from moelm.data.tokenizer import Tokenizer
from moelm.errors import MoelmError, first_line
from moelm.storage import atomic_folder, read_manifest, write_manifest

if TYPE_CHECKING:
    import torch

    from moelm.model import Transformer

FORMAT_VERSION = 1
CONFIG, WEIGHTS, OPTIMIZER = "config.json", "model.safetensors", "optimizer.safetensors"


def step_folder(run: Path, step: int) -> Path:
    return run / f"step-{step:06d}"


def step_folders(run: Path) -> list[Path]:
    """A run's checkpoints, oldest first."""
    folders = [path.parent for path in run.glob(f"step-*/{CONFIG}") if re.fullmatch(r"step-\d+", path.parent.name)]
    return sorted(folders, key=lambda folder: int(folder.name.removeprefix("step-")))


def save_checkpoint(
    folder: Path,
    model: Transformer,
    tokenizer: Tokenizer,
    training: Mapping[str, Any] | None = None,
    optimizer: dict[str, torch.Tensor] | None = None,
) -> None:
    """`training` and `optimizer` are what a run needs to resume."""
    from safetensors.torch import save_file

    with atomic_folder(folder) as partial:
        write_manifest(partial / CONFIG, FORMAT_VERSION, {"settings": model.settings.flat(), "training": training})
        tokenizer.save(partial)
        for name, tensors in {WEIGHTS: model.state_dict(), OPTIMIZER: optimizer}.items():
            if tensors is not None:
                try:
                    save_file(tensors, partial / name)
                except SafetensorError as error:
                    raise MoelmError(f"cannot write {folder / name}: {first_line(error)}") from error
                (partial / name).chmod((partial / CONFIG).stat().st_mode)  # The library makes it private.


class Checkpoint:
    """One step's folder, or the newest one in a run folder."""

    def __init__(self, path: str | Path) -> None:
        path = Path(path)
        if not path.exists():
            raise MoelmError(f"no such checkpoint: {path}")
        self.folder = [path, *step_folders(path)][-1]
        if not (self.folder / CONFIG).is_file():
            raise MoelmError(f"{path} is not a checkpoint, or a run folder that holds one")
        config = read_manifest(self.folder / CONFIG, FORMAT_VERSION)
        try:
            self.settings = override(Settings(), config["settings"])
        except (MoelmError, KeyError) as error:
            raise MoelmError(f"{self.folder / CONFIG} has bad settings: {error}") from error
        self.training: dict[str, Any] = config.get("training") or {}

    def tokenizer(self) -> Tokenizer:
        tokenizer = Tokenizer.load(self.folder)
        if tokenizer.size > self.settings.model.vocab_size:
            raise MoelmError(f"the tokenizer in {self.folder} has {tokenizer.size} tokens, more than the model knows")
        return tokenizer

    def model(self, device: torch.device, dtype: torch.dtype) -> Transformer:
        """The model in evaluation mode. The routers stay in fp32, as they were in training."""
        import torch

        from moelm.model import Transformer

        with torch.device("meta"):
            # The backend that trained it may not exist here.
            model = Transformer(override(self.settings, {"moe.backend": "auto"}))
        weights = {
            name: tensor.to(device, torch.float32 if name.endswith(".router") else dtype)
            for name, tensor in self.tensors(WEIGHTS, like=model.state_dict()).items()
        }
        model.load_state_dict(weights, assign=True)
        return model.eval()

    def restore(self, file: str, targets: Mapping[str, torch.Tensor]) -> None:
        """Copy a file's tensors into those of the same names."""
        for name, tensor in self.tensors(file, like=targets).items():
            targets[name].copy_(tensor)

    def tensors(self, file: str, like: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """A file's tensors, which must have exactly the names and shapes of `like`."""
        path = self.folder / file
        try:
            with safe_open(path, "pt") as stored:
                tensors = {name: stored.get_tensor(name) for name in stored.offset_keys()}
        except (SafetensorError, OSError) as error:
            raise MoelmError(f"{path} is missing or damaged: {first_line(error)}") from error
        for name in sorted(tensors.keys() | like.keys()):
            if name not in tensors or name not in like:
                raise MoelmError(f"{path} {'lacks the' if name in like else 'has an unknown'} tensor {name}")
            if tensors[name].shape != like[name].shape:
                found, expected = tuple(tensors[name].shape), tuple(like[name].shape)
                raise MoelmError(f"{path}: {name} has the shape {found}, but the settings give {expected}")
        return tensors
