"""How long jobs report to whoever shows their progress."""

from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")
Progress = Callable[[str, int, int | None], None]
"""Told the stage, the amount done, and the amount in all if that is known."""


def quiet(stage: str, done: int, total: int | None) -> None:
    """The Progress that tells no one."""


def counted(items: Sequence[Item], stage: str, progress: Progress) -> Iterator[Item]:
    for done, item in enumerate(items):
        progress(stage, done, len(items))
        yield item
