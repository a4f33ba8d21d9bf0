"""int8 weights, with a scale per row."""

import torch
from torch import Tensor

from moelm.model.transformer import Transformer


def quantize(matrices: Tensor) -> tuple[Tensor, Tensor]:
    scales = matrices.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 127
    return (matrices / scales).round_().to(torch.int8), scales


def round_to_int8(model: Transformer) -> None:
    """Give the matrices the values that int8 can hold, so that prompts, losses and traces see what decoding does."""
    for name, parameter in model.named_parameters():
        if parameter is model.head_weight or (parameter.ndim > 1 and not name.endswith(("router", "embedding.weight"))):
            parameter.data = torch.mul(*quantize(parameter.data))
