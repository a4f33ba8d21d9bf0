"""Every token's experts and weights, at every layer."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor

from moelm.data.documents import Tokenized
from moelm.data.tokenizer import Tokenizer
from moelm.evaluate import scan
from moelm.model import Transformer
from moelm.moe import Routing


@dataclass(frozen=True, eq=False)
class Trace:
    """The routing of one document."""

    tokens: Tensor
    """[T] Token ids."""
    experts: Tensor
    """[T, L, K] The chosen experts, best first."""
    weights: Tensor
    """[T, L, K]"""
    domain: str
    tokenizer: Tokenizer = field(repr=False)

    @cached_property
    def pieces(self) -> list[str]:
        """[T] Each token's text; joined, they give the document."""
        return self.tokenizer.pieces(self.tokens.tolist())


def trace(model: Transformer, tokenizer: Tokenizer, documents: Iterable[Tokenized]) -> Iterator[Trace]:
    def choices(hidden: Tensor, routings: list[Routing], targets: Tensor) -> list[Tensor]:
        return [torch.stack([r.experts for r in routings], 1), torch.stack([r.weights for r in routings], 1)]

    for document, (experts, weights) in scan(model, documents, tokenizer.end_of_text, choices):
        # The first row is the end-of-text token that opens the document.
        yield Trace(torch.tensor(document.ids, dtype=torch.long), experts[1:], weights[1:], document.domain, tokenizer)
