"""Whole documents as padded batches, for evaluation and analysis. No row holds text of two documents."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from moelm.data.documents import Tokenized
from moelm.data.tokenizer import Tokenizer


class Windows(NamedTuple):
    """A batch. A document's inputs are the tokenizer's opening and its ids; its last target is the end of text."""

    inputs: np.ndarray
    targets: np.ndarray
    mask: np.ndarray
    """[B, S] False on padding."""
    spans: list[tuple[int, slice]]
    """For each row, its document's number in the group, and which of that document's inputs it holds."""


def windows(group: Sequence[Tokenized], tokenizer: Tokenizer, context: int, batch_tokens: int) -> Iterator[Windows]:
    """Each document in consecutive windows of at most `context` tokens, batched with others of like length."""
    opening, end_of_text = np.array(tokenizer.opening, np.int64), tokenizer.end_of_text
    streams = [np.concatenate([opening, document.ids, [end_of_text]]) for document in group]
    spans = [
        (number, slice(start, min(start + context, len(stream) - 1)))
        for number, stream in enumerate(streams)
        for start in range(0, len(stream) - 1, context)
    ]
    spans.sort(key=lambda span: span[1].start - span[1].stop)
    while spans:
        width = spans[0][1].stop - spans[0][1].start
        height = max(1, batch_tokens // width)
        batch, spans = spans[:height], spans[height:]
        tokens, mask = np.full((len(batch), width + 1), end_of_text, np.int64), np.zeros((len(batch), width), bool)
        for row, (number, span) in enumerate(batch):
            tokens[row, : span.stop - span.start + 1] = streams[number][span.start : span.stop + 1]
            mask[row, : span.stop - span.start] = True
        yield Windows(tokens[:, :-1], tokens[:, 1:], mask, batch)
