"""Plain tensors and DTensors alike. The DTensor module takes a second to import, so one process does without it."""

from typing import Any

import torch
from torch import Tensor


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "placements")


def local(tensor: Any) -> Tensor:
    """This rank's part, in the same memory."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def whole(tensor: Any) -> Tensor:
    """All ranks must call it together."""
    return tensor.full_tensor() if is_sharded(tensor) else tensor


@torch.no_grad()
def fill(target: Any, values: Tensor) -> None:
    """Copy this rank's part of the whole `values` into the target."""
    if is_sharded(target):
        from torch.distributed.tensor import distribute_tensor

        values = local(distribute_tensor(values, target.device_mesh, target.placements, src_data_rank=None))
    local(target).copy_(values)
