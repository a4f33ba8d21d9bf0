"""Where each assignment goes in a buffer of R rows that is sorted by expert."""

from typing import NamedTuple

import torch
from torch import Tensor

from moelm.moe.routing import Routing


class Dispatch(NamedTuple):
    rows: Tensor
    """[T, K] Each assignment's row, or -1 if it was dropped."""
    assignments: Tensor
    """[R] Each row's assignment, as token x K + choice, or -1 for padding."""
    ends: Tensor
    """[E] Where each expert's segment ends. Rows past the last are never read or written."""


def dispatch(routing: Routing, tile: int) -> Dispatch:
    """Pad each segment to a multiple of `tile` rows. R is the worst case, so no count has to reach the host.

    Nothing is sorted: an assignment's place in its expert's buffer is already its rank in the segment.
    """
    n_assignments, device = routing.experts.numel(), routing.experts.device
    n_segments = min(len(routing.filled), n_assignments)
    n_rows = (n_assignments + n_segments * (tile - 1)) // tile * tile
    sizes = (routing.filled + (tile - 1)) // tile * tile
    ends = sizes.cumsum(0)
    rows = (ends - sizes)[routing.experts] + routing.places
    # Dropped assignments all land on one spare row, which is cut off.
    assignments = torch.full((n_rows + 1,), -1, dtype=torch.int32, device=device).scatter(
        0, rows.where(routing.kept, n_rows).flatten(), torch.arange(n_assignments, dtype=torch.int32, device=device)
    )
    return Dispatch(rows.where(routing.kept, -1).int(), assignments[:n_rows], ends.int())
