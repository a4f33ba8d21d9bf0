"""Delimited tables as people save them: any usual delimiter, and perhaps a title above the header."""

import csv
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, suppress
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any, NamedTuple

from moelm.errors import MoelmError

HEAD_ROWS = 20
LONGEST_HEADING = 60


class _Layout(NamedTuple):
    merit: tuple[bool, float, int]
    delimiter: str
    n_above: int
    """Rows above the header."""
    spaced: bool
    """Whether a space follows each delimiter, as in `id, text`."""


def table_rows(
    reopen: Callable[[], AbstractContextManager[IO[str]]], path: Path, fields: Sequence[str], delimiters: str
) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row's place and cells. `fields` are the lower-case headings to look for; the likeliest delimiter leads."""
    csv.field_size_limit(2**31 - 1)
    with reopen() as stream:
        head = list(islice(stream, 200))
    layouts = [layout for delimiter in delimiters if (layout := _layout(head, delimiter, fields))]
    if not layouts:
        return
    _, delimiter, n_above, spaced = max(layouts, key=lambda layout: layout.merit)
    dialect: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": spaced, "strict": True}
    if delimiter == "\t":  # Spreadsheets quote their cells, and most other programs write quotes as plain text.
        with reopen() as stream:
            try:
                deque(csv.reader(stream, **dialect), maxlen=0)
            except csv.Error:
                dialect["quoting"] = csv.QUOTE_NONE

    with reopen() as stream:
        reader = csv.reader(stream, **dialect)
        try:
            rows = islice(reader, n_above, None)
            first = next(rows)
            headless = len(first) == 1 and len(first[0]) > LONGEST_HEADING
            header = [fields[0]] if headless else [name.strip() for name in first]
            for row in chain([first] * headless, rows):
                place = f"line {reader.line_num}"
                if any(row[len(header) :]):
                    raise MoelmError(f"{path}, {place}: {len(row)} cells under {len(header)} headings; quote the text")
                yield place, dict(zip(header, chain(row, [""] * len(header)), strict=False))
        except csv.Error as error:
            raise MoelmError(f"{path}, line {reader.line_num}: {error}") from error


def _layout(head: list[str], delimiter: str, fields: Sequence[str]) -> _Layout | None:
    """The header names a text field; or else it is the first row of the usual width that is more than a title."""
    rows: list[list[str]] = []
    with suppress(csv.Error):
        rows.extend(islice(csv.reader(head, delimiter=delimiter), HEAD_ROWS))
    filled = [number for number, row in enumerate(rows) if any(row)]
    if not filled:
        return None
    width, n_usual = Counter(len(rows[number]) for number in reversed(filled)).most_common(1)[0]

    def names_a_field(number: int) -> bool:
        """Below the first row, a cell `text` may be a mere value. A heading stands over the longest column."""
        names, below = [cell.strip().lower() for cell in rows[number]], rows[number + 1 :]
        lengths = [sum(len(row[column]) for row in below if row[column:]) for column in range(len(names))]
        return any(
            name in fields and (number == filled[0] or length == max(lengths) > 0)
            for name, length in zip(names, lengths, strict=True)
        )

    named = list(filter(names_a_field, filled))
    usual = [number for number in filled if len(rows[number]) == width and (width == 1 or any(rows[number][1:]))]
    header = (named or usual or filled)[0]
    spaced = len(rows[header]) > 1 and all(cell.startswith(" ") for cell in rows[header][1:])
    return _Layout((bool(named), n_usual / len(filled) * (len(rows[header]) > 1), width), delimiter, header, spaced)
