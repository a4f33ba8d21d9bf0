"""Running a model over whole documents: loss and bits per byte, overall and per domain."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from moelm.data.documents import Tokenized, grouped
from moelm.data.windows import windows
from moelm.model import Transformer
from moelm.moe import Routing

GROUP_TOKENS = 1 << 17  # Enough for windows of like length to meet, few enough to keep memory flat.

Measure = Callable[[Tensor, list[Routing], Tensor], Sequence[Tensor]]
"""From a batch's hidden states [T, D], routings and targets [T] to tensors with a row per token."""


def scan(
    model: Transformer, documents: Iterable[Tokenized], end_of_text: int, measure: Measure
) -> Iterator[tuple[Tokenized, list[Tensor]]]:
    """Each document with its measurements: a row for the end-of-text token that opens it, then one per token.

    Nothing is dropped, and a document longer than the context is read in consecutive windows.
    """
    batch_tokens = 1024 if model.device.type == "cpu" else 8192
    for group in grouped(documents, lambda document: len(document.ids) + 1, GROUP_TOKENS):
        parts: list[dict[int, list[Tensor]]] = [{} for _ in group]
        for batch in windows(group, end_of_text, model.settings.context, batch_tokens):
            inputs, targets, mask = (torch.from_numpy(array).to(model.device) for array in batch[:3])
            with torch.no_grad():
                hidden, routings = model.hidden_states(inputs, mask)
                results = measure(hidden.flatten(0, 1), routings, targets.flatten())
            results = [result.cpu().unflatten(0, inputs.shape) for result in results]
            for row, (number, span) in enumerate(batch.spans):
                parts[number][span.start] = [result[row, : span.stop - span.start] for result in results]
        for document, found in zip(group, parts, strict=True):
            yield document, [torch.cat(pieces) for pieces in zip(*map(found.get, sorted(found)), strict=True)]


@dataclass
class Score:
    """Sums over documents. The end of each counts as a token to predict, and has no bytes."""

    nats: float = 0.0
    tokens: int = 0
    n_bytes: int = 0

    def figures(self) -> dict[str, Any]:
        bits_per_byte = self.nats / math.log(2) / self.n_bytes
        return {"loss": self.nats / self.tokens, "bits_per_byte": bits_per_byte, "tokens": self.tokens}


def evaluate(model: Transformer, documents: Iterable[Tokenized], end_of_text: int) -> dict[str, Any]:
    """`loss` in nats per token, `bits_per_byte` and `tokens`; and the same for each of the `domains`."""

    def losses(hidden: Tensor, routings: list[Routing], targets: Tensor) -> list[Tensor]:
        return [F.cross_entropy(model.head(hidden).float(), targets, reduction="none")]

    overall, domains = Score(), defaultdict[str, Score](Score)
    for document, (nats,) in scan(model, documents, end_of_text, losses):
        for score in (overall, domains[document.domain]):
            score.nats += float(nats.sum(dtype=torch.float64))
            score.tokens += len(nats)
            score.n_bytes += document.n_bytes
    return overall.figures() | {"domains": {name: domains[name].figures() for name in sorted(domains)}}
