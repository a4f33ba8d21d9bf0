"""From documents to a folder of tokens, in memory that does not grow with the corpus."""

import struct
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import tee
from pathlib import Path
from tempfile import TemporaryFile
from typing import IO

from moelm.data.documents import Document, cut, tokenize_ahead
from moelm.data.sources import Reader
from moelm.data.split import Split, lot
from moelm.data.store import TokenData, write_tokens
from moelm.data.tokenizer import SMALLEST_VOCABULARY, Tokenizer
from moelm.errors import MoelmError
from moelm.progress import Progress, quiet
from moelm.storage import atomic_folder

TOKENIZER_SAMPLE = 100_000_000  # Bytes of training text that a new tokenizer learns from, at most.


def prepare(
    reader: Reader,
    out: Path,
    vocab_size: int | None = None,
    tokenizer: Tokenizer | None = None,
    progress: Progress = quiet,
) -> TokenData:
    """Split and tokenize the reader's documents. Without a tokenizer, one is trained on the training split."""
    if vocab_size is not None and tokenizer is not None:
        raise MoelmError("an existing tokenizer has its own vocabulary; give --vocab-size or --tokenizer, not both")
    if vocab_size is not None and not SMALLEST_VOCABULARY <= vocab_size <= 2**20:
        raise MoelmError(f"the vocabulary size must be from {SMALLEST_VOCABULARY} to {2**20:,}, not {vocab_size:,}")
    with atomic_folder(out) as folder, TemporaryFile(dir=folder) as file:
        spool = _Spool(file, reader, progress)
        split = Split(spool.read("splitting"), spool.domains)
        if tokenizer is None:
            share = TOKENIZER_SAMPLE / spool.n_bytes
            lots = ((text, lot(text)) for text, _ in spool.read("learning a vocabulary"))
            sample = (text for text, drawn in lots if drawn >= 1 - share and not split.holds_out(drawn))
            tokenizer = Tokenizer.train(sample, vocab_size or default_vocab_size(spool.n_bytes))
        documents, again = tee(spool.read("tokenizing"))
        sides = ("val" if split.holds_out(lot(text)) else "train" for text, _ in again)
        pairs = zip(sides, tokenize_ahead(documents, tokenizer), strict=True)
        notes = {"sources": reader.sources, "documents_read": spool.n_documents, "skipped": dict(reader.skipped)}
        write_tokens(folder, tokenizer, pairs, list(spool.domains), reading=reader.digest(), **notes)
    return TokenData(out)


def default_vocab_size(n_bytes: int) -> int:
    """The vocabulary of the preset that suits this much text."""
    return 4096 if n_bytes < 64e6 else 8192 if n_bytes < 1e9 else 32768


class _Spool:
    """The documents in a temporary file, so that each source is read, decoded or downloaded only once."""

    HEADER = struct.Struct("<II")

    def __init__(self, file: IO[bytes], documents: Iterable[Document], progress: Progress) -> None:
        self._file, self._progress = file, progress
        self.domains = Counter[str]()  # Each one's bytes.
        numbers: dict[str, int] = {}
        self.n_documents = self.n_bytes = 0
        for text, domain in documents:
            encoded = text.encode()
            file.write(self.HEADER.pack(len(encoded), numbers.setdefault(domain, len(numbers))) + encoded)
            self.n_documents += 1
            self.domains[domain] += len(encoded)
            self.n_bytes += len(encoded)
            progress("reading", self.n_bytes, None)

    def read(self, stage: str) -> Iterator[Document]:
        """A document that is over a tenth of the corpus comes in pieces, so that it need not be held out whole."""
        self._file.seek(0)
        domains, done = list(self.domains), 0
        while header := self._file.read(self.HEADER.size):
            length, domain = self.HEADER.unpack(header)
            text = self._file.read(length).decode()
            for piece in cut([text], max(2000, self.n_bytes // 50)) if length > self.n_bytes / 10 else [text]:
                yield Document(piece, domains[domain])
            done += length
            self._progress(stage, done, self.n_bytes)
