"""Writing to the terminal: results to stdout, progress to stderr, and users' text always as plain text."""

import json
import re
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from time import monotonic
from typing import Any

from rich.console import Console
from rich.table import Table

from moelm.progress import Progress

LINE_SECONDS = 10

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
def progress_bar() -> Iterator[Progress]:
    """A bar in a terminal. Elsewhere, a line now and then, so that a long job's log shows signs of life."""
    if not sys.stderr.isatty():
        due = monotonic() + LINE_SECONDS

        def line(stage: str, done: int, total: int | None) -> None:
            nonlocal due
            if monotonic() > due:
                say(f"{stage}: {_amount(done, total)}")
                due = monotonic() + LINE_SECONDS

        yield line
        return
    from rich import progress

    columns = "{task.description}", progress.BarColumn(), "{task.fields[amount]}", progress.TimeElapsedColumn()
    with progress.Progress(*columns, console=console(stderr=True), transient=True) as bar:
        tasks: dict[str, Any] = {}

        def update(stage: str, done: int, total: int | None) -> None:
            if stage not in tasks:
                for earlier in tasks.values():
                    bar.update(earlier, visible=False)
                tasks[stage] = bar.add_task(stage, total=total, amount="")
            bar.update(tasks[stage], completed=done, amount=_amount(done, total))

        yield update


def _amount(done: int, total: int | None) -> str:
    return f"{done:,} of {total:,}" if total else f"{done:,}"
