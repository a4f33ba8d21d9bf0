"""Documents as text and as tokens."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from heapq import heappop, heappush
from random import Random
from typing import NamedTuple, TypeVar

import numpy as np

from moelm.data.tokenizer import Tokenizer

ENCODE_BATCH = 2_000_000  # Characters.
Item = TypeVar("Item")


class Document(NamedTuple):
    text: str
    domain: str


class Tokenized(NamedTuple):
    """A document's ids, with no end-of-text token, and the length of its text in UTF-8."""

    ids: np.ndarray
    n_bytes: int
    domain: str


def tokenize(documents: Iterable[Document], tokenizer: Tokenizer) -> Iterator[Tokenized]:
    """Encodes in batches, which the library spreads over the cores."""
    for batch in _batches(documents):
        yield from _encoded(batch, tokenizer)


def tokenize_ahead(documents: Iterable[Document], tokenizer: Tokenizer) -> Iterator[Tokenized]:
    """The same, with the library at work on later batches while Python handles one. Nothing else may encode."""
    with ThreadPoolExecutor(2) as pool:
        pending = deque[Future[list[Tokenized]]]()
        for batch in _batches(documents):
            pending.append(pool.submit(_encoded, batch, tokenizer))
            # Two batches with very long documents would need too much memory together.
            ahead = 0 if len(batch[-1].text) > ENCODE_BATCH else 2
            while len(pending) > ahead:
                yield from pending.popleft().result()
        for future in pending:
            yield from future.result()


def _batches(documents: Iterable[Document]) -> Iterator[list[Document]]:
    """Even a short document costs the library some memory."""
    return grouped(documents, lambda document: len(document.text) + 100, ENCODE_BATCH)


def _encoded(batch: list[Document], tokenizer: Tokenizer) -> list[Tokenized]:
    pairs = zip(batch, tokenizer.encode_batch([text for text, _ in batch]), strict=True)
    return [Tokenized(np.array(ids, np.uint32), len(text.encode()), domain) for (text, domain), ids in pairs]


def grouped(items: Iterable[Item], size: Callable[[Item], int], full: int) -> Iterator[list[Item]]:
    """Consecutive items, in lists that end once their sizes add up to `full`."""
    group, total = [], 0
    for item in items:
        group.append(item)
        total += size(item)
        if total >= full:
            yield group
            group, total = [], 0
    if group:
        yield group


def cut(blocks: Iterable[str], limit: int) -> Iterator[str]:
    """The joined blocks in pieces of at most `limit` characters, ending at a paragraph, line or word if one is near."""
    text = ""
    for block in blocks:
        text, start = text + block, 0
        while len(text) - start > limit:
            breaks = ((text.rfind(gap, start + limit // 2, start + limit), gap) for gap in ("\n\n", "\n", " "))
            end = next((found + len(gap) for found, gap in breaks if found >= 0), start + limit)
            yield text[start:end]
            start = end
        text = text[start:]
    yield text


def passages(documents: Iterable[Tokenized], n_tokens: int, length: int) -> list[Tokenized]:
    """An even draw of about `n_tokens` tokens, in passages of at most `length`. Their `n_bytes` are estimates."""
    random, heap, total = Random(0), list[tuple[float, Tokenized]](), 0
    for ids, n_bytes, domain in documents:
        for start in range(0, len(ids), length):
            part = np.array(ids[start : start + length])
            heappush(heap, (random.random(), Tokenized(part, max(1, n_bytes * len(part) // len(ids)), domain)))
            total += len(part)
            while total - len(heap[0][1].ids) >= n_tokens:
                total -= len(heappop(heap)[1].ids)
    return [passage for _, passage in heap]
