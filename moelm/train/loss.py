"""The training objective: cross-entropy, and the routers' two losses."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from moelm.moe import Routing


def losses(hidden: Tensor, head: Tensor, targets: Tensor, routings: Sequence[Routing]) -> Tensor:
    """[3] The language loss, and the balance loss and z-loss averaged over layers."""
    balance = torch.stack([routing.balance_loss() for routing in routings]).mean()
    z = torch.stack([routing.z_loss() for routing in routings]).mean()
    return torch.stack([HeadCrossEntropy.apply(hidden.flatten(0, -2), head, targets.flatten()), balance, z])


class HeadCrossEntropy(torch.autograd.Function):
    """cross_entropy(hidden @ head.T, targets), a chunk of tokens at a time, with the products in hidden's dtype.

    A chunk's gradients are taken while its logits are at hand, so the batch's logits are never held.
    """

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, head: Tensor, targets: Tensor) -> Tensor:
        # A CPU wants logits that stay in its cache; a GPU wants a few large products.
        chunk = max(256, (2**21 if hidden.device.type == "cpu" else 2**28) // len(head))
        if hidden.dtype == torch.float16:  # The head's gradient is a sum over the chunk that no loss scale shrinks.
            chunk = min(chunk, 2048)
        weight = head.to(hidden.dtype)
        total, d_hidden, d_head = hidden.new_zeros((), dtype=torch.float32), [], torch.zeros_like(head)
        for rows, labels in zip(hidden.split(chunk), targets[:, None].split(chunk), strict=True):
            loss, d_logits = _loss_and_gradient(rows @ weight.T, labels)
            total += loss
            d_hidden.append(d_logits @ weight)
            d_head += d_logits.T @ rows
        ctx.save_for_backward(torch.cat(d_hidden), d_head)
        return total / len(targets)

    @staticmethod
    def backward(ctx: Any, d_loss: Tensor) -> tuple[Tensor, Tensor, None]:
        d_hidden, d_head = ctx.saved_tensors
        scale = d_loss / len(d_hidden)
        return (d_hidden.float() * scale).to(d_hidden.dtype), d_head * scale, None


def _loss_and_gradient(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The summed loss, and softmax - one_hot in the logits' dtype."""
    if torch.compiler.is_compiling():
        # Without a scatter, all of this fuses into one kernel, and nothing in fp32 is stored.
        hit = torch.arange(logits.shape[1], device=logits.device) == labels
        normaliser = logits.float().logsumexp(-1, keepdim=True)
        loss = normaliser - logits.float().where(hit, 0).sum(-1, keepdim=True)
        return loss.sum(), ((logits.float() - normaliser).exp() - hit.float()).to(logits.dtype)
    probs = logits.softmax(-1, dtype=torch.float32 if logits.dtype == torch.float16 else None)  # bf16 has the range.
    # A probability below fp32's range counts as a loss of 87; its gradient is exact all the same.
    loss = -probs.gather(-1, labels).float().clamp(min=1e-38).log().sum()
    # p - 1 would round to zero for a likely token, but the sum of the other probabilities does not.
    hits = torch.arange(len(labels), device=labels.device), labels[:, 0]  # scatter_ would copy bf16 to fp32 and back.
    probs[hits] = probs.new_zeros(())
    probs[hits] = -probs.sum(-1)
    return loss, probs.to(logits.dtype)
