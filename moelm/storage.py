"""Stored folders: written whole or not at all, and described by a JSON file that carries a format version."""

import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil

from moelm.errors import MoelmError

RUN_MARK = ".moelm-run"  # An empty file in each run folder.


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """A hidden name to write a file or folder under. It becomes `path` once all of it is on the disk."""
    path = path.resolve()
    path.parent.mkdir(parents=True, exist_ok=True)
    clear_partials(path.parent, re.escape(path.name))
    partial = _hidden(path)
    try:
        yield partial
        for file in partial.iterdir() if partial.is_dir() else [partial]:
            with file.open("rb+") as stream:
                os.fsync(stream.fileno())
        partial.replace(path)
    finally:
        _remove(partial)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """As `atomic`, for a folder that is new or empty."""
    require_free(path)
    with atomic(path) as partial:
        partial.mkdir()
        yield partial


def require_free(path: Path) -> None:
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise MoelmError(f"{path} already exists and is not empty; choose another folder, or delete it")
    if path.resolve() == Path.cwd():
        raise MoelmError("the output cannot replace the current folder; name a new folder inside it")


def discard(folder: Path) -> None:
    """Delete a folder that we wrote, hiding it first so that a half-deleted one never passes for whole."""
    shutil.rmtree(folder.rename(_hidden(folder)))


def clear_partials(folder: Path, names: str) -> None:
    """Delete what a killed process left half written, on its way to a name that fits this pattern."""
    for path in folder.glob(".*.partial"):
        found = re.fullmatch(rf"\.(?:{names})\.moelm-(\d+)\.partial", path.name)
        if found and (int(found[1]) == os.getpid() or not psutil.pid_exists(int(found[1]))):
            _remove(path)


def _hidden(path: Path) -> Path:
    return path.with_name(f".{path.name}.moelm-{os.getpid()}.partial")


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def write_manifest(path: Path, version: int, contents: dict[str, Any]) -> None:
    path.write_text(json.dumps({"format_version": version, **contents}, indent=2) + "\n", encoding="utf-8")


def read_manifest(path: Path, version: int) -> dict[str, Any]:
    """The contents of a file from `write_manifest`, in a format no newer than `version`."""
    try:
        contents = json.loads(path.read_bytes())
        found = int(contents["format_version"])
    except (ValueError, KeyError, TypeError) as error:
        raise MoelmError(f"{path} is damaged, or was not written by moelm") from error
    if found > version:
        raise MoelmError(f"{path} has format version {found}, and this moelm reads up to {version}; upgrade moelm")
    return contents
