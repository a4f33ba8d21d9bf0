"""Every token's experts and weights, at every layer."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property
from html import escape
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from moelm.data.documents import Tokenized
from moelm.data.tokenizer import Tokenizer
from moelm.evaluate import Steering, scan, token_losses
from moelm.model import Transformer
from moelm.moe import Routing
from moelm.palette import colour

TENSORS = ("tokens", "experts", "weights", "entropy", "loss")
NOTEBOOK_TOKENS = 500


@dataclass(frozen=True, eq=False)
class Trace:
    """The routing of one document."""

    tokens: Tensor
    """[T] Token ids."""
    experts: Tensor
    """[T, L, K] The chosen experts, best first."""
    weights: Tensor
    """[T, L, K]"""
    entropy: Tensor
    """[T, L] Of the router's probabilities, in nats."""
    loss: Tensor
    """[T] Of predicting the token, in nats; NaN for a first token that nothing stands before."""
    domain: str
    document: int
    tokenizer: Tokenizer = field(repr=False)

    @cached_property
    def pieces(self) -> list[str]:
        """[T] Each token's text; joined, they give the document."""
        return self.tokenizer.pieces(self.tokens.tolist())

    @cached_property
    def offsets(self) -> Tensor:
        """[T, 2] Where each piece starts and ends in the document, in characters."""
        lengths = torch.tensor([len(piece) for piece in self.pieces], dtype=torch.long)
        return torch.stack([lengths.cumsum(0) - lengths, lengths.cumsum(0)], 1)

    def part(self, start: int, end: int) -> "Trace":
        """A copy of some tokens. Decoding starts a little early, so that a character cut at the start stays whole."""
        part, early = replace(self, **{name: getattr(self, name)[start:end].clone() for name in TENSORS}), min(start, 8)
        pieces = self.tokenizer.pieces(self.tokens[start - early : end + 4].tolist())[early : early + len(part.tokens)]
        part.__dict__["pieces"] = pieces
        return part

    def table(self) -> Any:
        """A pyarrow table with a row per assignment; its `to_pandas()` gives a data frame."""
        from moelm.analysis.table import rows

        return rows([self])

    def _repr_html_(self) -> str:
        shown, layers = self.part(0, NOTEBOOK_TOKENS), []
        for layer, (experts, weights) in enumerate(zip(shown.experts.unbind(1), shown.weights.unbind(1), strict=True)):
            spans = "".join(
                f'<span title="experts {chosen}, weights {[round(share, 2) for share in shares]}" '
                f'style="background:{colour(chosen[0])};color:#000">{escape(piece)}<sub>{chosen[0]}</sub></span>'
                for piece, chosen, shares in zip(shown.pieces, experts.tolist(), weights.tolist(), strict=True)
            )
            layers.append(f'<b>layer {layer}</b><pre style="white-space:pre-wrap">{spans}</pre>')
        rest = len(self.tokens) - len(shown.tokens)
        return "".join(layers) + f"<i>and {rest:,} more tokens</i>" * (rest > 0)


def trace(
    model: Transformer, tokenizer: Tokenizer, documents: Iterable[Tokenized], steering: Steering = None
) -> Iterator[Trace]:
    def measure(hidden: Tensor, routings: list[Routing], targets: Tensor) -> list[Tensor]:
        columns = zip(*((r.experts, r.weights, r.entropy()) for r in routings), strict=True)
        return [*(torch.stack(column, 1) for column in columns), token_losses(model, hidden, targets)]

    opening = len(tokenizer.opening)
    for number, (document, found) in enumerate(scan(model, documents, tokenizer, measure, steering)):
        n_layers, top_k = len(model.blocks), model.settings.moe.top_k
        nothing = [torch.empty(0, n_layers, top_k).long(), torch.empty(0, n_layers, top_k), torch.empty(0, n_layers)]
        experts, weights, entropy, next_loss = found or [*nothing, torch.empty(0)]
        loss = F.pad(next_loss, (1, 0), value=torch.nan)[opening:-1]
        routing = experts[opening:], weights[opening:], entropy[opening:]
        yield Trace(torch.tensor(document.ids, dtype=torch.long), *routing, loss, document.domain, number, tokenizer)
