"""Writing to the terminal: results to stdout, progress to stderr, and users' text always as plain text."""

import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from rich.console import Console
from rich.table import Table

# Control characters other than tab and newline, those that reorder text, and halves of surrogate pairs.
_UNSAFE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """The text, with whatever would act on a terminal or cannot be written to it spelt out."""
    text = _UNSAFE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)
    encoding = sys.stdout.encoding or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def console(stderr: bool = False) -> Console:
    terminal = (sys.stderr if stderr else sys.stdout).isatty()
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, width=None if terminal else 200)


def say(message: str) -> None:
    print(printable(message), file=sys.stderr, flush=True)


def print_json(result: dict[str, Any]) -> None:
    print(json.dumps(result))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[Any]]) -> None:
    """The first column is names, and the others are figures."""
    table = Table(box=None, pad_edge=False)
    for number, heading in enumerate(headings):
        table.add_column(heading, justify="right" if number else "left", overflow="fold")
    for row in rows:
        table.add_row(*(printable(cell) if isinstance(cell, str) else cell for cell in row))
    console().print(table)


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int | None], None]]:
    """A function to call with the stage, the bytes done and the bytes in all. The bar needs a terminal."""
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeElapsedColumn

    columns = "{task.description}", BarColumn(), DownloadColumn(), TimeElapsedColumn()
    with Progress(*columns, console=console(stderr=True), transient=True, disable=not sys.stderr.isatty()) as bar:
        task = bar.add_task("", total=None, visible=False)
        yield lambda stage, done, total: bar.update(task, description=stage, completed=done, total=total, visible=True)


def with_progress(documents: Iterable[Any], stage: str) -> Iterator[Any]:
    """Passes tokenized documents on, showing how much text has gone by."""
    with progress_bar() as progress:
        done = 0
        for document in documents:
            yield document
            done += document.n_bytes
            progress(stage, done, None)
