"""Choosing experts and laying out their rows. Torch's top-k and running sums are slow on so narrow a matrix."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton import cdiv, next_power_of_2


def choose(preferences: Tensor, mask: Tensor, top_k: int) -> tuple[Tensor, Tensor, Tensor]:
    """Each token's top_k experts [T, K], its places in their queues [T, K], and the queues' lengths [E]."""
    n_tokens, n_experts = preferences.shape
    width = next_power_of_2(n_experts)
    height = max(8, min(256, 8192 // width))
    n_blocks = cdiv(n_tokens, height)
    experts = preferences.new_empty(n_tokens, top_k, dtype=torch.long)
    places, counts = torch.empty_like(experts, dtype=torch.int32), experts.new_empty(n_blocks, n_experts)
    with torch.cuda.device_of(preferences):
        choose_in_block[(n_blocks,)](
            preferences, mask, experts, places, counts, n_tokens, n_blocks, n_experts, top_k, height, width, num_warps=8
        )
        if n_blocks == 1:
            return experts, places, counts[0]
        totals = counts.view(n_experts, n_blocks).cumsum(1)
        add_earlier_blocks[(n_blocks,)](experts, places, totals, n_tokens, n_blocks, top_k, height)
    return experts, places, totals[:, -1].clone(memory_format=torch.contiguous_format)


def dispatch(
    experts: Tensor, places: Tensor, kept: Tensor, filled: Tensor, n_rows: int, tile: int
) -> tuple[Tensor, Tensor, Tensor]:
    """Each assignment's row, each row's assignment, and the ends of the experts' segments."""
    rows, ends = torch.empty_like(places), places.new_empty(len(filled))
    assignments, width = places.new_full((n_rows,), -1), next_power_of_2(len(filled))
    height = max(16, min(512, 16384 // width))
    with torch.cuda.device_of(places):
        lay_out[(cdiv(places.numel(), height),)](
            experts, places, kept, filled, rows, assignments, ends, places.numel(), len(filled), tile, height, width,
            num_warps=8,
        )  # fmt: skip
    return rows, assignments, ends


@triton.jit
def first_best(values: tl.tensor, free: tl.tensor, columns: tl.tensor, AXIS: tl.constexpr) -> tl.tensor:
    """The first free column with the largest value. It is always a free one, even if the values are NaN."""
    values = tl.where(free & (values == values), values, -float("inf"))
    return tl.min(tl.where(free & (values == tl.max(values, AXIS, keep_dims=True)), columns, 1 << 30), AXIS)


@triton.jit(do_not_specialize=["n_tokens", "n_blocks"])
def choose_in_block(
    preferences: tl.tensor,  # [T, E]
    mask: tl.tensor,  # [T]
    experts: tl.tensor,  # [T, K], written
    places: tl.tensor,  # [T, K], written, counted from the block's first token
    counts: tl.tensor,  # [E, blocks], written
    n_tokens: tl.int32,
    n_blocks: tl.int32,
    E: tl.constexpr,
    K: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    tokens, columns = tl.program_id(0).to(tl.int64) * HEIGHT + tl.arange(0, HEIGHT), tl.arange(0, WIDTH)
    real, inside = (tokens < n_tokens)[:, None], (columns < E)[None, :]
    values = tl.load(preferences + tokens[:, None] * E + columns[None, :], real & inside, 0.0)
    turns = tl.full((HEIGHT, WIDTH), K, tl.int32)  # Which choice each expert is for the token; K if none.
    for choice in range(K):
        best = first_best(values, inside & (turns == K), columns[None, :], 1)
        turns = tl.where(columns[None, :] == best[:, None], choice, turns)
    wanted = ((turns < K) & (tl.load(mask + tokens[:, None], real, 0) != 0)).to(tl.int32)
    slots = tokens[:, None] * K + turns
    tl.store(experts + slots, tl.broadcast_to(columns[None, :], (HEIGHT, WIDTH)), real & (turns < K))
    tl.store(places + slots, tl.cumsum(wanted, 0) - 1, real & (turns < K))
    tl.store(counts + columns * n_blocks + tl.program_id(0), tl.sum(wanted, 0), columns < E)


@triton.jit(do_not_specialize=["n_tokens", "n_blocks"])
def add_earlier_blocks(
    experts: tl.tensor,
    places: tl.tensor,  # updated
    totals: tl.tensor,  # [E, blocks], running sums
    n_tokens: tl.int32,
    n_blocks: tl.int32,
    K: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> None:
    block = tl.program_id(0)
    for part in range(K):
        slots = (block.to(tl.int64) * K + part) * HEIGHT + tl.arange(0, HEIGHT)
        live = (slots // K < n_tokens) & (slots >= K * HEIGHT)
        earlier = tl.load(totals + tl.load(experts + slots, live, 0) * n_blocks + block - 1, live, 0)
        tl.store(places + slots, tl.load(places + slots, live, 0) + earlier, live)


@triton.jit(do_not_specialize=["n_assignments"])
def lay_out(
    experts: tl.tensor,
    places: tl.tensor,
    kept: tl.tensor,
    filled: tl.tensor,  # [E]
    rows: tl.tensor,  # [T, K], written
    assignments: tl.tensor,  # [R], written where a row is used
    ends: tl.tensor,  # [E], written
    n_assignments: tl.int32,
    E: tl.constexpr,
    TILE: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    slots, columns = tl.program_id(0) * HEIGHT + tl.arange(0, HEIGHT), tl.arange(0, WIDTH)
    real = slots < n_assignments
    sizes = (tl.load(filled + columns, columns < E, 0).to(tl.int32) + TILE - 1) // TILE * TILE
    tl.store(ends + columns, tl.cumsum(sizes, 0), columns + tl.program_id(0) * E < E)
    expert = tl.load(experts + slots, real, 0).to(tl.int32)
    row = tl.sum(tl.where(columns[None, :] < expert[:, None], sizes[None, :], 0), 1) + tl.load(places + slots, real, 0)
    placed = real & (tl.load(kept + slots, real, 0) != 0)
    tl.store(rows + slots, tl.where(placed, row, -1), real)
    tl.store(assignments + row, slots, placed)
