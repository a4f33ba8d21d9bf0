"""Reading one file, as a stream of rows: a string for plain text, a mapping for a record."""

import bz2
import gzip
import io
import json
import lzma
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import chain
from pathlib import Path
from typing import IO, Any

import chardet
import ijson
import pyarrow

from moelm.data.documents import cut
from moelm.data.tables import table_rows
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


class NoTextError(MoelmError):
    """The file does not show where its text is. A folder's reader skips a .json file like that, such as a config."""


def name_and_format(path: Path) -> tuple[str, str]:
    """('Books', '.jsonl') for Books.JSONL.gz."""
    inner = Path(path.stem) if path.suffix.lower() in DECOMPRESSORS else path
    return inner.stem, inner.suffix.lower()


def read_rows(path: Path, fields: Sequence[str], encoding: str | None, skip_binary: bool = False) -> Iterator[Row]:
    """`fields` are the lower-case names of the text fields to look for.

    With `skip_binary`, a file is checked for being text even if its encoding is named.
    """
    if not path.is_file():  # It is read more than once.
        raise MoelmError(f"{path} is a pipe or a device; save its text to a file first")
    suffix = name_and_format(path)[1]
    try:
        if suffix == ".parquet":
            yield from _parquet(path)
            return
        detected = _detect_encoding(path) if skip_binary or not encoding else encoding
        if detected is None:
            raise BinaryFileError(f"{path} is not a text file; if it is, name its --encoding")
        with _open_text(path, encoding or detected) as stream:
            if suffix in (".jsonl", ".ndjson"):
                yield from _json_lines(stream, path)
            elif suffix == ".json":
                yield from _json_records(stream, path, fields)
            elif suffix in (".csv", ".tsv"):
                delimiters = "\t,;|" if suffix == ".tsv" else ",;\t|"
                yield from table_rows(partial(_open_text, path, stream.encoding), path, fields, delimiters)
            else:
                yield from _numbered(cut(iter(partial(stream.read, TEXT_PIECE), ""), TEXT_PIECE))
    except UnicodeError as error:
        raise MoelmError(f"{path} is not text in the expected encoding ({error}); name it with --encoding") from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError, pyarrow.ArrowException) as error:
        raise MoelmError(f"cannot read {path}: {first_line(error)}") from error


def _open_bytes(path: Path) -> IO[bytes]:
    return DECOMPRESSORS.get(path.suffix.lower(), partial(Path.open, mode="rb"))(path)


def _detect_encoding(path: Path) -> str | None:
    """None for a file that is not text."""
    with _open_bytes(path) as stream:
        sample = stream.read(SAMPLE)
    return chardet.detect(sample, max_bytes=SAMPLE, encoding_era=chardet.EncodingEra.MODERN_WEB)["encoding"]


def _open_text(path: Path, encoding: str) -> io.TextIOWrapper:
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


def _json_records(stream: io.TextIOWrapper, path: Path, fields: Sequence[str]) -> Iterator[Row]:
    number = 0
    try:
        with _open_text(path, stream.encoding) as ahead:
            prefix = _records_prefix(ahead, path, fields)
        for number, record in enumerate(ijson.items(_AsUtf8(stream), prefix, multiple_values=True), 1):
            yield f"record {number}", record
    except ijson.JSONError as error:
        raise MoelmError(f"cannot read {path}, after {number} records: {first_line(error)}") from error


def _records_prefix(stream: IO[str], path: Path, fields: Sequence[str]) -> str:
    """Where a JSON file's records are, in ijson's terms: in a list, at the top level, or in a list under a key."""
    lists: dict[str, int] = {}  # How much each looks like the records: it has strings, objects, or a text field.
    for prefix, event, value in ijson.parse(_AsUtf8(stream), multiple_values=True):
        named = event == "map_key" and value.lower() in fields
        if prefix == "" and (event == "start_array" or named):
            return "" if named else "item"
        if prefix == "" and event == "end_map":
            break
        if prefix.partition(".")[2] == "item" and event in ("string", "map_key"):
            lists[prefix] = max(lists.get(prefix, 0), 1 + (event == "map_key") + named)
    best = [prefix for prefix, merit in lists.items() if merit == max(lists.values())]
    if best[1:] and lists[best[0]] > 1:
        names = ", ".join(prefix.removesuffix(".item") for prefix in best)
        raise NoTextError(f"{path} has several lists of records ({names}); save the ones to read in files of their own")
    return best[0] if len(best) == 1 and (lists[best[0]] > 1 or "text" in fields) else ""
