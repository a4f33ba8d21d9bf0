"""Named tensors in safetensors files, read and written a few at a time, so that a model need not fit in memory."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError, safe_open

from moelm.errors import MoelmError, first_line

if TYPE_CHECKING:
    from torch import Tensor

Named = Iterable[tuple[str, "Tensor"]]
FILE_BYTES = 500_000_000


def write_tensors(folder: Path, stem: str, tensors: Named) -> dict[str, str]:
    """Into STEM.safetensors, or if they are large into STEM-00001.safetensors and so on. Returns each one's file."""
    from safetensors.torch import save_file

    homes: dict[str, str] = {}
    pending: dict[str, Tensor] = {}

    def flush(last: bool) -> None:
        number = len(set(homes.values())) + 1
        path = folder / f"{stem}{'' if last and not homes else f'-{number:05d}'}.safetensors"
        try:
            save_file(pending, path, {"format": "pt"})
        except SafetensorError as error:
            raise MoelmError(f"cannot write {path.name}: {first_line(error)}") from error
        path.chmod(folder.stat().st_mode & 0o666)  # The library makes it private.
        homes.update(dict.fromkeys(pending, path.name))
        pending.clear()

    for name, tensor in tensors:
        if pending and sum(each.nbytes for each in pending.values()) + tensor.nbytes > FILE_BYTES:
            flush(last=False)
        # The library refuses views that share their memory.
        pending[name] = tensor.detach().to("cpu", copy=tensor._base is not None).contiguous()
    if pending:
        flush(last=True)
    return homes


class TensorFiles:
    def __init__(self, folder: Path, files: Sequence[str | Path]) -> None:
        self._folder = folder
        self._homes: dict[str, Path] = {}
        self.shapes: dict[str, tuple[int, ...]] = {}
        for path in (folder / Path(file).name for file in files):
            try:
                with safe_open(path, "numpy") as stored:
                    for name in stored.offset_keys():
                        self._homes[name], self.shapes[name] = path, tuple(stored.get_slice(name).get_shape())
            except (SafetensorError, OSError) as error:
                raise MoelmError(f"{path} is missing or damaged: {first_line(error)}") from error

    def require(self, shapes: Mapping[str, Sequence[int]]) -> None:
        """Refuses files that have other names or shapes than these."""
        for name in sorted(self.shapes.keys() ^ shapes.keys(), key=lambda name: (name not in shapes, name)):
            raise MoelmError(f"{self._folder} {'lacks the' if name in shapes else 'has an unknown'} tensor {name}")
        for name, found in self.shapes.items():
            if found != tuple(shapes[name]):
                raise MoelmError(
                    f"{self._folder}: {name} has the shape {found}, but its config gives {tuple(shapes[name])}"
                )

    def read(self, name: str) -> Tensor:
        """The file is mapped anew for each tensor, so that its pages go when the tensor does."""
        with safe_open(self._homes[name], "pt") as stored:
            return stored.get_tensor(name)
