"""Muon (Jordan et al., 2024) for one matrix or a stack of them; torch.optim.Muon refuses stacks."""

import torch
from torch import Tensor

MOMENTUM, ROW_MEMORY = 0.9, 0.95
# Quintics of the Polar Express sequence (Amsel et al., 2025), stretched a little: each rises steeply just past the
# largest value that the one before can give, and bf16's rounding would land there.
QUINTICS = ((4.107, -2.948, 0.545), (3.949, -2.909, 0.552), (3.318, -2.488, 0.510), (2.300, -1.669, 0.419))
POLYNOMIALS = tuple((a / 1.03, b / 1.03**3, c / 1.03**5) for a, b, c in QUINTICS)
TOP = 1.9  # The largest singular value that the first is given.
NARROW = 128  # A matrix this narrow has a narrow spectrum, and does without the first polynomial.


def orthogonalize(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Each of the matrices [N, rows, columns] with its singular values brought near 1."""
    tall, narrow = matrices.shape[1] > matrices.shape[2], min(matrices.shape[1:]) <= NARROW
    x = (matrices / torch.linalg.vector_norm(matrices, dim=(1, 2), keepdim=True).clamp(min=1e-12)).to(dtype)
    for number, (a, b, c) in enumerate(POLYNOMIALS[narrow:]):
        gram = x.mT @ x if tall else x @ x.mT
        if number:
            polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
            polynomial.diagonal(dim1=1, dim2=2).add_(a)
        else:
            # The squared Gram matrix bounds the top singular value far more tightly than x's norm, which saves a round.
            square = (gram @ gram).float()
            scale = TOP / torch.linalg.vector_norm(square, dim=(1, 2), keepdim=True).clamp(min=1e-8) ** 0.25
            identity = torch.eye(gram.shape[1], device=x.device)
            polynomial = (identity * (a * scale)).addcmul_(gram, b * scale**3).addcmul_(square, c * scale**5).to(dtype)
        x = x @ polynomial if tall else polynomial @ x
    return x


def muon_step(
    weight: Tensor,
    gradient: Tensor,
    momentum: Tensor,
    row_variance: Tensor | None,
    lr: Tensor,
    weight_decay: float,
    divisor: Tensor,
    dtype: torch.dtype,
) -> None:
    """Update weight and state in place from gradient / divisor. A divisor of NaN leaves them as they are.

    With a `row_variance`, rows are first brought to one scale, so that the head's rare tokens learn too.
    """
    live = divisor.isfinite().float()
    gradient = gradient.div(divisor).nan_to_num_()
    momentum.lerp_(gradient, live * (1 - MOMENTUM))
    if row_variance is not None:
        row_variance.lerp_(gradient.square().mean(-1, keepdim=True), live * (1 - ROW_MEMORY))
    direction, (rows, columns) = gradient.lerp_(momentum, MOMENTUM), weight.shape[-2:]
    if row_variance is not None:
        direction.div_(row_variance.sqrt() + 1e-12)
    update = orthogonalize(direction.view(-1, rows, columns), dtype).view_as(weight)
    weight.mul_(1 - live * lr * weight_decay).addcmul_(update, -live * lr * max(1, rows / columns) ** 0.5)
