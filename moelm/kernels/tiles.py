"""Pinned tile sizes, so that no run waits for an autotuner."""

from typing import Any, NamedTuple

import torch


class Tile(NamedTuple):
    """A product's tile is rows x columns, and it advances `depth` at a time through the summed dimension."""

    columns: int
    depth: int
    warps: int
    stages: int

    def options(self) -> dict[str, int]:
        return {"COLUMNS": self.columns, "DEPTH": self.depth, "num_warps": self.warps, "num_stages": self.stages}


class Tiles(NamedTuple):
    product: Tile
    activation_backward: Tile
    """Narrower, because its epilogue holds three more tiles in registers."""
    weight_gradient: Tile
    """More stages, because a gather in the loop halves the depth of the pipeline."""


class Card(NamedTuple):
    shared_memory: int
    """The most bytes that one program can have."""
    multiprocessors: int


def card(device: torch.device) -> Card:
    """What a GPU offers. Triton's interpreter, which runs on a CPU, stands for a small one."""
    if device.type != "cuda":
        from triton import knobs

        if not knobs.runtime.interpret:
            raise RuntimeError(f"they need an NVIDIA GPU, and the device is {device}")
        return Card(99 * 1024, 8)
    properties: Any = torch.cuda.get_device_properties(device)
    if properties.major < 8:
        raise RuntimeError(f"they need compute capability 8.0, and this card has {properties.major}.{properties.minor}")
    return Card(properties.shared_memory_per_block_optin, properties.multi_processor_count)


def row_tile(n_assignments: int, n_experts: int, dtype: torch.dtype) -> int:
    """Rows in a tile, and so the multiple to which segments are padded: few when decoding leaves experts few tokens."""
    if n_assignments <= 32 * n_experts:
        return 16
    return 128 if dtype.itemsize == 2 else 64


def choose_tiles(shared_memory: int, rows: int, dtype: torch.dtype, width: int) -> Tiles:
    """Tiles that fit the card. `width` is the result's: wide tiles are used only where they divide it."""
    if dtype.itemsize == 4:
        return Tiles(Tile(64, 32, 4, 3), Tile(64, 32, 8, 3), Tile(64, 16, 8, 3))
    if rows == 16:
        return Tiles(Tile(64, 128, 4, 3), Tile(64, 64, 4, 3), Tile(64, 16, 4, 2))
    columns = 256 if width % 256 == 0 else 128
    if shared_memory >= 200 * 1024:  # H100, H200
        return Tiles(Tile(columns, 64, 8, 4), Tile(64, 64, 8, 4), Tile(columns, 64, 8, 7))
    if shared_memory >= 160 * 1024:  # A100
        return Tiles(Tile(columns, 64, 8, 3), Tile(64, 64, 8, 4), Tile(128, 64, 8, 7))
    return Tiles(Tile(128, 64, 8, 3), Tile(64, 64, 8, 3), Tile(128, 32, 8, 7))
