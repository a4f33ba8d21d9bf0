"""A run's folder: its lock, its log, its checkpoints, and any tokens prepared for it."""

import json
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from moelm.checkpoint import CONFIG, LOG, OPTIMIZER, Checkpoint, step_folders
from moelm.errors import MoelmError
from moelm.storage import RUN_MARK, atomic, clear_partials, discard

PREPARED, LOCK = "prepared", ".lock"
OUR_FILES = r"(config|tokenizer|document_marks)\.json|(model|optimizer)(-\d+)?\.safetensors"


@contextmanager
def claim(folder: Path, resume: bool) -> Iterator[None]:
    """Hold the folder for this process, and clear what a killed one left half written."""
    if folder.is_file():
        raise MoelmError(f"{folder} is a file; --out must name a folder")
    if (folder / CONFIG).exists():
        raise MoelmError(f"{folder} is a checkpoint; to go on from it, give it to --init and choose another --out")
    created = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder / LOCK, blocking=False)
    try:
        lock.acquire()
    except Timeout as error:
        raise MoelmError(f"another process is training in {folder}") from error
    try:
        if step_folders(folder):
            if not resume:
                raise MoelmError(f"{folder} already holds a run; pass --resume to continue it, or choose another --out")
        elif not (folder / RUN_MARK).exists():
            for path in filter(Path.exists, (folder / LOG, folder / PREPARED)):
                raise MoelmError(f"{path} was not written by a run, and would be overwritten; choose another --out")
        (folder / RUN_MARK).touch()
        clear_partials(folder, rf"step-\d+|{PREPARED}")
        yield
    finally:
        lock.release()
        if created and {path.name for path in folder.iterdir()} <= {LOCK, RUN_MARK}:
            shutil.rmtree(folder)


def rewind_log(folder: Path, step: int) -> None:
    """Forget the steps after the checkpoint, which are about to be taken again, and a line cut short by a kill."""
    path = folder / LOG
    lines = path.read_bytes().splitlines(keepends=True) if path.exists() else []
    with atomic(path) as partial:
        partial.write_bytes(
            b"".join(line for line in lines if line.endswith(b"}\n") and json.loads(line)["step"] <= step)
        )


def append_log(folder: Path, record: Mapping[str, Any]) -> None:
    with (folder / LOG).open("ab") as log:
        log.write(json.dumps(record).encode() + b"\n")


def best_checkpoint(folder: Path) -> Checkpoint | None:
    """The one with the lowest loss on the held-out sample, which is the same text at every step."""
    scored = [each for each in _checkpoints(folder) if "val_sample_loss" in each.training["record"]]
    return min(scored, key=lambda each: each.training["record"]["val_sample_loss"], default=None)


def thin(folder: Path, keep: int | None) -> None:
    """Keep the newest `keep` checkpoints whole, and the weights of the best one and of the snapshots."""
    best = best_checkpoint(folder)
    for old in _checkpoints(folder)[:-keep] if keep else []:
        ours = [path for path in old.folder.iterdir() if re.fullmatch(OUR_FILES, path.name)]
        if old.training["snapshot"] or (best and old.folder == best.folder):
            for path in ours:
                if path.name.startswith(OPTIMIZER):
                    path.unlink()
        elif len(ours) == len(list(old.folder.iterdir())):  # Whoever put a file of their own there wants it kept.
            discard(old.folder)


def _checkpoints(folder: Path) -> list[Checkpoint]:
    """Those that a run wrote and that still open."""
    found = []
    for each in step_folders(folder):
        with suppress(MoelmError):
            found.append(Checkpoint(each))
    return [checkpoint for checkpoint in found if checkpoint.training]
