"""Reading one file, as a stream of rows: a string for plain text, a mapping for a record."""

import bz2
import csv
import gzip
import io
import json
import lzma
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import IO, Any

import chardet
import ijson
import pyarrow

from moelm.data.documents import cut
from moelm.errors import MoelmError, first_line

Row = tuple[str, Any]
"""Where a row is, for messages, and what it holds."""

RECORD_FORMATS = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
TEXT_PIECE = 1_000_000  # Characters. A longer text file is read as several documents.
SAMPLE = 1 << 22  # Bytes from which the encoding is detected.
DECOMPRESSORS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": partial(pyarrow.input_stream, compression="zstd"),
}


class BinaryFileError(MoelmError):
    """A folder's reader skips such a file."""


def name_and_format(path: Path) -> tuple[str, str]:
    """('Books', '.jsonl') for Books.JSONL.gz."""
    inner = Path(path.stem) if path.suffix.lower() in DECOMPRESSORS else path
    return inner.stem, inner.suffix.lower()


def read_rows(path: Path, fields: Sequence[str], encoding: str | None) -> Iterator[Row]:
    """`fields` are the lower-case names of the text fields to look for."""
    suffix = name_and_format(path)[1]
    try:
        if suffix == ".parquet":
            yield from _parquet(path)
            return
        with _open_text(path, encoding) as stream:
            if suffix in (".jsonl", ".ndjson"):
                yield from _json_lines(stream, path)
            elif suffix == ".json":
                with _open_text(path, stream.encoding) as ahead:
                    prefix = _records_prefix(ahead, fields)
                yield from _numbered(ijson.items(_AsUtf8(stream), prefix, multiple_values=True))
            elif suffix in (".csv", ".tsv"):
                yield from _table(stream, path, fields)
            else:
                yield from _numbered(cut(iter(partial(stream.read, TEXT_PIECE), ""), TEXT_PIECE))
    except UnicodeError as error:
        raise MoelmError(f"{path} is not text in the expected encoding ({error}); name it with --encoding") from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError, ijson.JSONError, pyarrow.ArrowException) as error:
        raise MoelmError(f"cannot read {path}: {first_line(error)}") from error


def _open_bytes(path: Path) -> IO[bytes]:
    return DECOMPRESSORS.get(path.suffix.lower(), partial(Path.open, mode="rb"))(path)


def _open_text(path: Path, encoding: str | None) -> io.TextIOWrapper:
    if encoding is None:
        with _open_bytes(path) as stream:
            encoding = chardet.detect(stream.read(SAMPLE), max_bytes=SAMPLE, prefer_superset=False)["encoding"]
        if encoding is None:
            raise BinaryFileError(f"{path} is not a text file")
    # A file that starts as ASCII may have its first accent after the sample.
    return io.TextIOWrapper(_open_bytes(path), "utf-8-sig" if encoding in ("ascii", "utf-8") else encoding)


def _numbered(records: Any) -> Iterator[Row]:
    return ((f"record {number}", record) for number, record in enumerate(records, 1))


def _parquet(path: Path) -> Iterator[Row]:
    from pyarrow.parquet import ParquetFile

    with _open_bytes(path) as stream:
        batches = ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False).iter_batches(batch_size=256)
        yield from _numbered(chain.from_iterable(batch.to_pylist() for batch in batches))


def _json_lines(stream: IO[str], path: Path) -> Iterator[Row]:
    for number, line in enumerate(stream, 1):
        if line.strip():
            try:
                yield f"line {number}", json.loads(line, strict=False)
            except json.JSONDecodeError as error:
                raise MoelmError(f"{path}, line {number}: not valid JSON ({error.msg})") from error


class _AsUtf8:
    """A text stream as the bytes that ijson reads."""

    def __init__(self, stream: IO[str]) -> None:
        self._stream = stream

    def read(self, size: int) -> bytes:
        return self._stream.read(size).encode()


def _records_prefix(stream: IO[str], fields: Sequence[str]) -> str:
    """Where a JSON file's records are, in ijson's terms: in a list, in a list under a key, or at the top level."""
    lists: list[str] = []
    for prefix, event, value in ijson.parse(_AsUtf8(stream), multiple_values=True):
        if prefix == "" and event == "start_array":
            return "item"
        if event == "map_key" and value.lower() in fields and prefix in ["", *lists]:
            return prefix
        if event in ("start_map", "string") and prefix.partition(".")[2] == "item" and prefix not in lists:
            lists.append(prefix)
        if prefix == "" and event == "end_map":
            break
    return lists[0] if len(lists) == 1 and "text" in fields else ""


def _table(stream: IO[str], path: Path, fields: Sequence[str]) -> Iterator[Row]:
    """A delimited table. Its header is the first line that names a text field, or else the first line."""
    csv.field_size_limit(2**31 - 1)
    head = list(islice(stream, 20))
    candidates = [
        (number, delimiter, [cell.strip().lower() for cell in next(csv.reader([line], delimiter=delimiter))])
        for number, line in enumerate(head)
        if line.strip()
        for delimiter in ("\t,;|" if name_and_format(path)[1] == ".tsv" else ",;\t|")
    ]
    if not candidates:
        return
    skipped, delimiter, _ = max(candidates, key=lambda c: (not set(fields).isdisjoint(c[2]), -c[0], len(c[2])))
    spaced = 0 < head[skipped].count(delimiter) == head[skipped].count(f"{delimiter} ")  # As in `id, text`.
    rows = csv.reader(
        chain(head[skipped:], stream), delimiter=delimiter, skipinitialspace=spaced, strict=delimiter != "\t"
    )
    try:
        header = [name.strip() for name in next(rows)]
        for row in rows:
            place = f"line {skipped + rows.line_num}"
            if any(row[len(header) :]):
                raise MoelmError(f"{path}, {place}: {len(row)} cells under {len(header)} headings; quote the text")
            yield place, dict(zip(header, chain(row, [""] * len(header)), strict=False))
    except csv.Error as error:
        raise MoelmError(f"{path}, line {skipped + rows.line_num}: {error}") from error
