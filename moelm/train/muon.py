"""Muon (Jordan et al., 2024) for one matrix or a stack of them; torch.optim.Muon refuses stacks."""

import torch
from torch import Tensor

MOMENTUM = 0.95
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
ITERATIONS = 5


def orthogonalize(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Each of the matrices [N, rows, columns] with its singular values brought near 1."""
    tall = matrices.shape[1] > matrices.shape[2]
    a, b, c = NEWTON_SCHULZ
    x = (matrices / torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp(min=1e-12)).to(dtype)
    for _ in range(ITERATIONS):
        gram = x.mT @ x if tall else x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, x, polynomial, beta=a) if tall else torch.baddbmm(x, polynomial, x, beta=a)
    return x


def muon_step(
    weight: Tensor,
    gradient: Tensor,
    momentum: Tensor,
    lr: Tensor,
    weight_decay: float,
    divisor: Tensor,
    dtype: torch.dtype,
) -> None:
    """Update weight and momentum in place from gradient / divisor. A divisor of NaN leaves both as they are."""
    live = divisor.isfinite().float()
    gradient = gradient.div(divisor).nan_to_num_()
    momentum.lerp_(gradient, live * (1 - MOMENTUM))
    rows, columns = weight.shape[-2:]
    update = orthogonalize(gradient.lerp_(momentum, MOMENTUM).view(-1, rows, columns), dtype).view_as(weight)
    weight.mul_(1 - live * lr * weight_decay).addcmul_(update, -live * lr * max(1, rows / columns) ** 0.5)
