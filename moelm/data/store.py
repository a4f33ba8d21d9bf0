"""Prepared token data on disk. docs/formats.md describes the files."""

import hashlib
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import numpy as np

from moelm.data.batches import Batches
from moelm.data.documents import Tokenized
from moelm.data.tokenizer import Tokenizer
from moelm.errors import MoelmError
from moelm.storage import read_manifest, write_manifest

FORMAT_VERSION = 1
MANIFEST = "tokens.json"
SPLITS = ("train", "val")
INDEX = np.dtype([("tokens", "<u4"), ("bytes", "<u4"), ("domain", "<u4")])


def holds_tokens(path: str | Path) -> bool:
    return (Path(path) / MANIFEST).is_file() and (Path(path) / "train.bin").exists()


class TokenData:
    """A prepared folder, memory-mapped."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.manifest = read_manifest(folder / MANIFEST, FORMAT_VERSION)
        self.tokenizer = Tokenizer.load(folder)
        self._tokens, self._index = {}, {}
        for split, counts in self.manifest["splits"].items():
            self._tokens[split] = _map(folder / f"{split}.bin", np.dtype(self.manifest["dtype"]), counts["tokens"] + 1)
            self._index[split] = _map(folder / f"{split}.idx", INDEX, counts["documents"])

    @property
    def fingerprint(self) -> str:
        return self.manifest["fingerprint"]

    def n_tokens(self, split: str) -> int:
        return len(self._tokens[split]) - 1

    def tokens(self, split: str) -> np.ndarray:
        """All of a split's documents, with an end-of-text token before the first and after each."""
        return self._tokens[split]

    def batches(self, batch_size: int, seq_len: int, seed: int) -> Batches:
        index = self._index["train"]

        def domains_at(positions: np.ndarray) -> np.ndarray:
            return index["domain"][np.cumsum(index["tokens"], dtype=np.int64).searchsorted(positions)]

        return Batches(self._tokens["train"], batch_size, seq_len, seed, domains_at)

    def documents(self, split: str, max_tokens: int | None = None) -> Iterator[Tokenized]:
        """A split's documents, or an even sample of them that has about `max_tokens` tokens."""
        tokens, index, stride = self._tokens[split], self._index[split], 1
        if max_tokens:
            # Among documents of uneven length, the stride that fits on average may meet only short ones.
            strides = range(min(-(-len(tokens) // max_tokens), len(index)), 1, -1)
            stride = next((each for each in strides if index["tokens"][::each].sum() >= max_tokens / 2), 1)
        ends = np.cumsum(index["tokens"], dtype=np.int64)
        for end, (n_tokens, n_bytes, domain) in zip(ends[::stride], index[::stride], strict=True):
            yield Tokenized(tokens[end - n_tokens + 1 : end], int(n_bytes), self.manifest["domains"][domain])

    def adopt_tokenizer(self, tokenizer: Tokenizer, owner: Path) -> None:
        """Take a checkpoint's tokenizer, with its way of opening a document, if it gives the same ids."""
        if not self.tokenizer.same_as(tokenizer):
            raise MoelmError(
                f"{self.folder} was prepared with another tokenizer than the checkpoint's; "
                f"prepare the text again with --tokenizer {owner}"
            )
        self.tokenizer = tokenizer


def write_tokens(
    folder: Path, tokenizer: Tokenizer, documents: Iterator[tuple[str, Tokenized]], domains: Sequence[str], **notes: Any
) -> None:
    """Fill a folder from (split, document) pairs. The notes go into its manifest."""
    dtype = np.dtype("<u2" if tokenizer.size <= 2**16 else "<u4")
    end_of_text = np.array([tokenizer.end_of_text], dtype).tobytes()
    domain_ids = {domain: number for number, domain in enumerate(domains)}
    counts = {split: {"documents": 0, "tokens": 0, "bytes": 0} for split in SPLITS}
    fingerprint = hashlib.sha256(tokenizer.backend.to_str().encode())
    with ExitStack() as stack:
        files = {
            split: [stack.enter_context((folder / f"{split}.{kind}").open("wb")) for kind in ("bin", "idx")]
            for split in SPLITS
        }
        for tokens, _ in files.values():
            tokens.write(end_of_text)
        for split, (ids, n_bytes, domain) in documents:
            (tokens, index), block = files[split], ids.astype(dtype).tobytes() + end_of_text
            tokens.write(block)
            index.write(np.array((len(ids) + 1, n_bytes, domain_ids[domain]), INDEX).tobytes())
            fingerprint.update(split.encode() + block)
            for key, amount in (("documents", 1), ("tokens", len(ids) + 1), ("bytes", n_bytes)):
                counts[split][key] += amount
    tokenizer.save(folder)
    contents = {"dtype": dtype.str, "fingerprint": fingerprint.hexdigest(), "domains": domains, "splits": counts}
    write_manifest(folder / MANIFEST, FORMAT_VERSION, contents | notes)


def _map(path: Path, dtype: np.dtype, length: int) -> np.ndarray:
    if (size := path.stat().st_size) != length * dtype.itemsize:
        raise MoelmError(f"{path} is damaged: it has {size:,} bytes instead of {length * dtype.itemsize:,}")
    return np.memmap(path, dtype, "r") if length else np.empty(0, dtype)
