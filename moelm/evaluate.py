"""Running a model over whole documents: its loss and bits per byte, as it is or steered."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from moelm.data.documents import Tokenized, grouped
from moelm.data.tokenizer import Tokenizer
from moelm.data.windows import windows
from moelm.errors import MoelmError
from moelm.model import Transformer
from moelm.moe import Routing, Steer
from moelm.moe.steering import pinned

GROUP_TOKENS = 1 << 17  # Enough for windows of like length to meet, few enough to keep memory flat.

Steering = Mapping[int, Steer] | None
Measure = Callable[[Tensor, list[Routing], Tensor], Sequence[Tensor]]
"""From a batch's hidden states [T, D], routings and targets [T] to tensors with a row per token."""


def batch_tokens(model: Transformer) -> int:
    return 2048 if model.device.type == "cpu" else 16384


def scan(
    model: Transformer,
    documents: Iterable[Tokenized],
    tokenizer: Tokenizer,
    measure: Measure,
    steering: Steering = None,
) -> Iterator[tuple[Tokenized, list[Tensor]]]:
    """Each document with its measurements: a row for the token that opens it, if any, then one per token.

    Nothing is dropped, and a document longer than the context is read in consecutive windows.
    """
    for group in grouped(documents, lambda document: len(document.ids) + 1, GROUP_TOKENS):
        parts: list[dict[int, list[Tensor]]] = [{} for _ in group]
        for batch in windows(group, tokenizer, model.settings.context, batch_tokens(model)):
            inputs, targets, mask = (torch.from_numpy(array).to(model.device) for array in batch[:3])
            with torch.no_grad():
                hidden, routings = model.hidden_states(inputs, mask, steering=steering)
                results = measure(hidden.flatten(0, 1), routings, targets.flatten())
            results = [result.cpu().unflatten(0, inputs.shape) for result in results]
            for row, (number, span) in enumerate(batch.spans):
                parts[number][span.start] = [result[row, : span.stop - span.start] for result in results]
        for document, found in zip(group, parts, strict=True):
            yield document, [torch.cat(pieces) for pieces in zip(*map(found.get, sorted(found)), strict=True)]


@contextmanager
def recorded(modules: Sequence[nn.Module], keep: Callable[..., Tensor]) -> Iterator[list[list[Tensor]]]:
    """For each module, what `keep` makes of the arguments of every call to it meanwhile."""
    seen: dict[nn.Module, list[Tensor]] = {module: [] for module in modules}
    with ExitStack() as hooks:
        for module in modules:
            hooks.enter_context(module.register_forward_pre_hook(lambda called, args: seen[called].append(keep(*args))))
        yield list(seen.values())


def token_losses(model: Transformer, hidden: Tensor, targets: Tensor) -> Tensor:
    """[T] In nats, a chunk of logits at a time."""
    chunk = max(256, (2**20 if hidden.device.type == "cpu" else 2**27) // model.settings.model.vocab_size)
    pairs = zip(hidden.split(chunk), targets.split(chunk), strict=True)
    return torch.cat([F.cross_entropy(model.logits(rows).float(), labels, reduction="none") for rows, labels in pairs])


@dataclass
class Score:
    """Sums over documents. The end of each counts as a token to predict, and has no bytes."""

    nats: float = 0.0
    tokens: int = 0
    n_bytes: int = 0

    def figures(self) -> dict[str, Any]:
        bits_per_byte = self.nats / math.log(2) / self.n_bytes
        return {"loss": self.nats / self.tokens, "bits_per_byte": bits_per_byte, "tokens": self.tokens}


def evaluate(
    model: Transformer, documents: Iterable[Tokenized], tokenizer: Tokenizer, steering: Steering = None
) -> dict[str, Any]:
    """`loss` in nats per token, `bits_per_byte` and `tokens`; and the same for each of the `domains`."""

    def losses(hidden: Tensor, routings: list[Routing], targets: Tensor) -> list[Tensor]:
        return [token_losses(model, hidden, targets)]

    overall, domains = Score(), defaultdict[str, Score](Score)
    for document, (nats,) in scan(model, documents, tokenizer, losses, steering):
        for score in (overall, domains[document.domain]):
            score.nats += float(nats.sum(dtype=torch.float64))
            score.tokens += len(nats)
            score.n_bytes += document.n_bytes
    return overall.figures() | {"domains": {name: domains[name].figures() for name in sorted(domains)}}


def steering_for(
    model: Transformer, disable: Iterable[tuple[int, int]] = (), force: Iterable[tuple[int, int]] = ()
) -> dict[int, Steer]:
    """Each argument lists (layer, expert) pairs."""
    disabled, forced, moe = {*map(tuple, disable)}, {*map(tuple, force)}, model.settings.moe
    steering = {}
    for layer, expert in sorted(disabled | forced):
        if not (0 <= layer < len(model.blocks) and 0 <= expert < moe.n_experts):
            last = f"{len(model.blocks) - 1}:{moe.n_experts - 1}"
            raise MoelmError(f"there is no expert {layer}:{expert}; the model's run from 0:0 to {last}")
        off, on = ({each for where, each in pairs if where == layer} for pairs in (disabled, forced))
        if off & on:
            raise MoelmError(f"expert {layer}:{min(off & on)} cannot be both disabled and forced")
        if not len(on) <= moe.top_k <= moe.n_experts - len(off):
            raise MoelmError(
                f"layer {layer} chooses {moe.top_k} of {moe.n_experts} experts: too many are disabled or forced"
            )
        masks = ([each in some for each in range(moe.n_experts)] for some in (off, on))
        steering[layer] = pinned(*(torch.tensor(mask, device=model.device) for mask in masks))
    return steering
