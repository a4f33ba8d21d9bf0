"""What switching off an expert costs in loss.

The layers below the expert's are run only once. If the text is short, several experts are tried in one pass, each on a
copy of it.
"""

from collections.abc import Iterator, Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor

from moelm.data.documents import Tokenized
from moelm.data.tokenizer import Tokenizer
from moelm.data.windows import Windows, windows
from moelm.evaluate import batch_tokens, recorded, token_losses
from moelm.model import Transformer
from moelm.moe import Steer
from moelm.moe.steering import at_random, pinned
from moelm.progress import Progress, quiet

TOKENS_PER_EXPERT, MOST_TOKENS = 32, 8192  # A pass has a cost for each expert, however few tokens it gets.


@torch.no_grad()
def ablation(
    model: Transformer, documents: Sequence[Tokenized], tokenizer: Tokenizer, progress: Progress = quiet
) -> list[dict[str, Any]]:
    """Per layer, the rise in loss with each of the `experts` switched off, and with `random` routing in that layer.

    Each rise is a `loss` and the same for the `domains`.
    """
    n_layers, n_experts = len(model.blocks), model.settings.moe.n_experts
    domains = {name: number for number, name in enumerate(sorted({document.domain for document in documents}))}
    controls = [at_random(torch.Generator(model.device).manual_seed(layer)) for layer in range(n_layers)]
    batches = list(windows(documents, tokenizer, model.settings.context, batch_tokens(model)))
    nats, tokens = torch.zeros(n_layers, n_experts + 1, len(domains)).double(), torch.zeros(len(domains)).double()
    trials = list(product(range(n_layers), range(n_experts + 1)))
    for done, batch in enumerate(batches):
        owners = torch.tensor([domains[documents[number].domain] for number, _ in batch.spans])
        tokens.index_add_(0, owners, torch.from_numpy(batch.mask).sum(1).double())
        for number, (trial, rises) in enumerate(zip(trials, _rises(model, batch, controls), strict=True)):
            progress("switching off experts", done * len(trials) + number, len(batches) * len(trials))
            nats[trial].index_add_(0, owners, rises)

    def figures(sums: Tensor) -> dict[str, Any]:
        by_domain = dict(zip(domains, (sums / tokens).tolist(), strict=True))
        return {"loss": float(sums.sum() / tokens.sum()), "domains": by_domain}

    return [{"random": figures(layer[0]), "experts": list(map(figures, layer[1:]))} for layer in nats]


def _rises(model: Transformer, batch: Windows, controls: Sequence[Steer]) -> Iterator[Tensor]:
    """[B] The rise in each row's nats: layer by layer, for the control and then for each expert."""
    n_experts, (n_rows, width) = model.settings.moe.n_experts, batch.inputs.shape
    room = max(batch_tokens(model), min(TOKENS_PER_EXPERT * n_experts, MOST_TOKENS))
    n_copies = max(1, min(n_experts, room // batch.inputs.size))
    inputs, targets, mask = (torch.from_numpy(array).to(model.device).repeat(n_copies, 1) for array in batch[:3])

    def nats(layer: int, x: Tensor | None, steer: Steer | None, copies: int = n_copies) -> Tensor:
        rows = slice(copies * n_rows)
        entering = None if x is None else (layer, x[rows])
        hidden, _ = model.hidden_states(inputs[rows], mask[rows], steering=steer and {layer: steer}, entering=entering)
        losses = token_losses(model, hidden.flatten(0, 1), targets[rows].flatten()).view(-1, width)
        return losses.where(mask[rows], 0).cpu().double().sum(1).view(copies, n_rows)

    # The plain pass has the trials' shape, so that the two round as nearly alike as they can.
    with recorded(model.blocks, lambda x, *_: x) as entered:
        plain = nats(0, None, None)
    experts = torch.arange(n_experts, device=model.device)
    copy_of_token = torch.arange(inputs.numel(), device=model.device) // batch.inputs.size
    for layer, (x,) in enumerate(entered):
        yield (nats(layer, x, controls[layer], copies=1) - plain)[0]
        for first in range(0, n_experts, n_copies):
            off = experts == first + copy_of_token[:, None]
            yield from (nats(layer, x, pinned(off, torch.zeros_like(off[0]))) - plain)[: n_experts - first]
