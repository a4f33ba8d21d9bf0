"""A run's folder: its lock, its log, its checkpoints, and any tokens prepared for it."""

import json
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from moelm.checkpoint import step_folders
from moelm.errors import MoelmError
from moelm.storage import PARTIAL, atomic, discard

LOG, PREPARED, LOCK, MARK = "log.jsonl", "prepared", ".lock", ".moelm-run"


@contextmanager
def claim(folder: Path, resume: bool) -> Iterator[None]:
    """Hold the folder for this process, and clear what a killed one left half written."""
    if folder.is_file():
        raise MoelmError(f"{folder} is a file; --out must name a folder")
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
        elif not (folder / MARK).exists():
            for path in filter(Path.exists, (folder / LOG, folder / PREPARED)):
                raise MoelmError(f"{path} was not written by a run, and would be overwritten; choose another --out")
        (folder / MARK).touch()
        for partial in folder.glob(f".*{PARTIAL}"):
            if partial.name.startswith((".step-", f".{PREPARED}.")):
                shutil.rmtree(partial)
            elif partial.name.startswith(f".{LOG}."):
                partial.unlink()
        yield
    finally:
        lock.release()
        if created and {path.name for path in folder.iterdir()} <= {LOCK, MARK}:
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


def thin(folder: Path, keep: int | None) -> None:
    """Delete all but the newest `keep` checkpoints."""
    for old in step_folders(folder)[:-keep] if keep else []:
        discard(old)
