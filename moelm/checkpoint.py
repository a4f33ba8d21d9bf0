"""A checkpoint: a self-contained folder of JSON and safetensors. docs/formats.md describes the files.

Torch is imported only when tensors are read or written, so a checkpoint's settings open at once.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from moelm.config import Settings, override
from moelm.data.tokenizer import Tokenizer
from moelm.errors import MoelmError
from moelm.storage import atomic_folder, read_manifest, write_manifest
from moelm.tensors import Named, TensorFiles, write_tensors

if TYPE_CHECKING:
    import torch

    from moelm.model import Transformer

FORMAT_VERSION = 1
CONFIG, WEIGHTS, OPTIMIZER = "config.json", "model", "optimizer"
LOG = "log.jsonl"  # In a run folder.


def step_folder(run: Path, step: int) -> Path:
    return run / f"step-{step:06d}"


def step_folders(run: Path) -> list[Path]:
    """A run's checkpoints, oldest first."""
    folders = [path.parent for path in run.glob(f"step-*/{CONFIG}") if re.fullmatch(r"step-\d+", path.parent.name)]
    return sorted(folders, key=lambda folder: int(folder.name.removeprefix("step-")))


def save_checkpoint(
    folder: Path,
    settings: Settings,
    weights: Named,
    tokenizer: Tokenizer,
    origin: str | None = None,
    training: Mapping[str, Any] | None = None,
    optimizer: Named = (),
) -> None:
    """`origin` names the outside model that the weights descend from. The rest is what a run needs to resume."""
    with atomic_folder(folder) as partial:
        config = {"settings": settings.flat(), "origin": origin, "training": training}
        write_manifest(partial / CONFIG, FORMAT_VERSION, config)
        tokenizer.save(partial)
        write_tensors(partial, WEIGHTS, weights)
        write_tensors(partial, OPTIMIZER, optimizer)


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
        self.name = "/".join(self.folder.resolve().parts[-2 if self.folder.name.startswith("step-") else -1 :])
        self.origin: str | None = config.get("origin")
        self.training: dict[str, Any] = config.get("training") or {}

    def tokenizer(self) -> Tokenizer:
        tokenizer = self._tokenizer()
        if tokenizer.size > self.settings.model.vocab_size:
            raise MoelmError(f"the tokenizer in {self.folder} has {tokenizer.size} tokens, more than the model knows")
        return tokenizer

    def weights(self) -> Iterator[tuple[str, torch.Tensor]]:
        """In the stored dtype, read one at a time, once all their names and shapes have been checked."""
        from moelm.model import Transformer

        return self.tensors(WEIGHTS, Transformer.empty(self.settings).state_dict())

    def tensors(self, kind: str, like: Mapping[str, torch.Tensor]) -> Iterator[tuple[str, torch.Tensor]]:
        """The WEIGHTS or the OPTIMIZER's state, which must have exactly the names and shapes of `like`."""
        files = TensorFiles(self.folder, sorted(self.folder.glob(f"{kind}*.safetensors")) or [f"{kind}.safetensors"])
        files.require({name: tensor.shape for name, tensor in like.items()})
        return ((name, files.read(name)) for name in like)

    def model(self, device: torch.device, dtype: torch.dtype) -> Transformer:
        """The model in evaluation mode. The routers stay in fp32, as they were in training."""
        import torch

        from moelm.config import measure
        from moelm.hardware import require_memory
        from moelm.model import Transformer

        require_memory(measure(self.settings).total_parameters * dtype.itemsize, device, f"the model in {self.folder}")
        model = Transformer.empty(
            override(self.settings, {"moe.backend": "auto"})
        )  # The one that trained it may be absent.
        weights = {
            name: tensor.to(device, torch.float32 if name.endswith(("router", "selection_bias")) else dtype)
            for name, tensor in self.weights()
        }
        model.load_state_dict(weights, assign=True)
        return model.eval()

    def _tokenizer(self) -> Tokenizer:
        return Tokenizer.load(self.folder)
