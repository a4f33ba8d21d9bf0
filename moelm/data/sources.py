"""From a SOURCE, which is a file, a folder, a named corpus or a hub data set, to documents."""

import codecs
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from hashlib import sha256
from itertools import chain, islice
from pathlib import Path
from typing import Any

from moelm.data.builtin import python_documents
from moelm.data.documents import Document
from moelm.data.files import BinaryFileError, NoTextError, Row, name_and_format, read_rows
from moelm.data.hub import CORPORA, hub_rows
from moelm.data.store import holds_tokens
from moelm.errors import MoelmError
from moelm.storage import RUN_MARK

MAX_DOCUMENT = 20_000_000  # Characters. The tokenizer needs about 100 bytes of memory for each.
MAX_DOMAINS = 1024


class Reader:
    """Iterates over the documents of some sources, and counts in `skipped` what it leaves out."""

    def __init__(
        self,
        sources: Sequence[str | Path],
        text_fields: Sequence[str] = (),
        encoding: str | None = None,
        max_bytes: int | None = None,
        usual_fields: Sequence[str] = ("text",),
        keep_empty: bool = False,
    ) -> None:
        """`max_bytes` ends each source after that much text. The `usual_fields` are tried if none is asked for."""
        self._usual, self._keep_empty = list(usual_fields), keep_empty
        self.sources = [str(source) for source in sources]
        self.skipped: Counter[str] = Counter()
        self._labelled = [_split_label(source) for source in self.sources]
        self._fields = [field.lower() for field in text_fields]
        self._names: dict[str, str] = {}  # Every field met so far, by its lower-case name.
        self._several = len(sources) > 1 or any(Path(source).is_dir() for _, source in self._labelled)
        self._max_bytes = max_bytes
        try:
            self._encoding = encoding and codecs.lookup(encoding).name
            "".encode(self._encoding or "utf-8")  # Some codecs, such as hex, are not for text.
        except LookupError as error:
            raise MoelmError(f"unknown encoding {encoding}") from error

    def __iter__(self) -> Iterator[Document]:
        domains: set[str] = set()
        for label, source in self._labelled:
            limit, n_bytes = self._max_bytes or (CORPORA[source].max_bytes if source in CORPORA else None), 0
            for text, domain in self._documents(source):
                if not text.strip() and not self._keep_empty:
                    self.skipped["empty"] += 1
                    continue
                if len(text) > MAX_DOCUMENT:
                    raise MoelmError(
                        f"{source} has a document of {len(text):,} characters; the limit is {MAX_DOCUMENT:,}"
                    )
                domains.add(label or domain)
                if len(domains) > MAX_DOMAINS:
                    raise MoelmError(f"more than {MAX_DOMAINS} domains; give {source} a single one, as LABEL={source}")
                # JSON can spell half of a surrogate pair, which is no character.
                encoded = text.encode(errors="replace")
                encoded = encoded[: limit - n_bytes] if limit else encoded
                yield Document(encoded.decode(errors="ignore") or text[:1], label or domain)
                n_bytes += len(encoded)
                if limit and n_bytes >= limit:
                    break
        for field in self._fields:
            if self._names and field not in self._names:
                raise _no_field(", ".join(self.sources), field, self._names)
        if not domains:
            raise MoelmError(f"the corpus is empty: there is no text in {', '.join(self.sources)}")

    def digest(self) -> str:
        """Changes with the options, the sources, or a local file's size or first 64 KiB; but not with its path."""
        digest = sha256(repr((self._fields, self._encoding)).encode())
        for _, source in self._labelled:
            if _is_named(source):
                digest.update(source.encode())
                continue
            for file in _files(Path(source), Counter()) if Path(source).is_dir() else [Path(source)]:
                with file.open("rb") as stream:
                    digest.update(b"%d" % file.stat().st_size + stream.read(1 << 16))
        return digest.hexdigest()[:16]

    def _documents(self, source: str) -> Iterator[Document]:
        path = Path(source)
        if source == "python":
            yield from python_documents()
        elif source in CORPORA:
            yield from self._from_rows(hub_rows(CORPORA[source].address), source, source)
        elif source.startswith("hf:"):
            yield from self._from_rows(hub_rows(source), source, source.split(":")[1].rpartition("/")[2])
        elif path.is_dir():
            if holds_tokens(path):
                raise MoelmError(
                    f"{path} holds prepared tokens, which cannot be mixed with other sources or relabelled"
                )
            yield from self._from_folder(path, path.resolve().name)
        else:
            yield from self._from_file(path, name_and_format(path)[0])

    def _from_folder(self, folder: Path, domain: str) -> Iterator[Document]:
        for path in _files(folder, self.skipped):
            try:
                yield from self._from_file(path, domain, skip_binary=True)
            except BinaryFileError:
                self.skipped["binary"] += 1
            except NoTextError:
                if name_and_format(path)[1] != ".json":
                    raise
                self.skipped["JSON without a text field"] += 1

    def _from_file(self, path: Path, domain: str, skip_binary: bool = False) -> Iterator[Document]:
        return self._from_rows(
            read_rows(path, self._fields or self._usual, self._encoding, skip_binary), str(path), domain
        )

    def _from_rows(self, rows: Iterator[Row], origin: str, domain: str) -> Iterator[Document]:
        head = list(islice(rows, 100))
        fields = self._text_fields([record for _, record in head if isinstance(record, Mapping)], origin)
        for place, record in chain(head, rows):
            if not isinstance(record, Mapping):
                yield Document(_text(record, origin, place), domain)
                continue
            values = {str(name).lower(): value for name, value in record.items()}
            texts = [_text(values.get(field), origin, place) for field in fields]
            own = values.get("domain")
            yield Document("\n\n".join(filter(None, texts)), domain if own in (None, "") else str(own))

    def _text_fields(self, records: Sequence[Mapping[str, Any]], origin: str) -> Sequence[str]:
        """Those of the fields asked for that the records have; or else `text`; or else the only one with prose."""
        names = {str(name).lower(): str(name) for record in records for name in record}
        self._names |= names
        if not names or any(field in names for field in self._fields):
            return self._fields or self._usual
        # Among several files, the fields asked for may be meant for others.
        if not self._fields or self._several:
            wordy = [field for field, name in names.items() if _is_wordy(record.get(name) for record in records)]
            usual = [field for field in self._usual if field in names]
            if usual or len(wordy) == 1:
                return usual[:1] or wordy
        raise _no_field(origin, (self._fields or self._usual)[0], names)


def _files(folder: Path, skipped: Counter[str], parents: tuple[Path, ...] = ()) -> Iterator[Path]:
    """A folder's files at any depth, without hidden ones, what moelm itself wrote there, or links that loop."""
    parents = (*parents, folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.name.startswith("."):
            skipped["hidden"] += 1
        elif path.is_file():
            yield path
        elif path.is_dir() and not (holds_tokens(path) or (path / RUN_MARK).exists() or path.resolve() in parents):
            yield from _files(path, skipped, parents)
        else:
            skipped["not text"] += 1


def _no_field(origin: str, field: str, names: Mapping[str, str]) -> MoelmError:
    return NoTextError(f"{origin} has no field {field!r}; choose with --text-field from: {', '.join(names.values())}")


def _is_named(source: str) -> bool:
    return source == "python" or source in CORPORA or source.startswith("hf:")


def _split_label(source: str) -> tuple[str | None, str]:
    """(label, source) from `LABEL=SOURCE`, having checked that the source is there."""

    def exists(name: str) -> bool:
        return _is_named(name) or (name != "" and Path(name).exists())

    label, equals, rest = source.partition("=")
    if exists(source):
        return None, source
    rest = str(Path(rest).expanduser()) if rest.startswith("~/") else rest  # A shell leaves it after `=`.
    if exists(rest):
        return label, rest
    raise MoelmError(
        f"no such file or folder: {rest if equals else source} (named corpora: python, {', '.join(CORPORA)})"
    )


def _text(value: Any, origin: str, place: str) -> str:
    if isinstance(value, list | Mapping | bytes):
        raise MoelmError(f"{origin}, {place}: expected text, found {type(value).__name__}")
    text = "" if value is None else str(value)
    return re.sub(r"\r\n?", "\n", text) if "\r" in text else text


def _is_wordy(values: Iterable[Any]) -> bool:
    """Whether the values are strings of 30 characters or more on average, not labels or numbers."""
    lengths = [len(value) for value in values if isinstance(value, str) and value]
    return bool(lengths) and sum(lengths) >= 30 * len(lengths)
