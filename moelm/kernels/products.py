"""The kernels of the experts' forward and backward passes.

They work on R rows sorted by expert, each expert's segment padded to whole tiles of ROWS, so a tile has one expert and
needs no row mask. `ends` says where each segment ends; tiles past the last do nothing. `assignments` gives each row's
token x K + choice, or -1 for padding, which reads as zeros. All tensors are contiguous. No kernel uses atomics.
Without GATED, the experts are GELU ones, and 2F below is F.
"""

import triton
import triton.language as tl


@triton.jit
def _inside(offsets: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> tl.tensor:
    """The mask offsets < SIZE, as a constant that compiles away where blocks fit exactly."""
    return tl.full(offsets.shape, True, tl.int1) if SIZE % BLOCK == 0 else offsets < SIZE


@triton.jit
def _locate(ends: tl.tensor, E: tl.int32, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple:
    """This program's expert, rows and column tile. Neighbours share rows and an expert, and so the cache."""
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    row_tile = tl.program_id(0) // across
    rows = row_tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    numbers = tl.arange(0, 1024)  # The most experts that a layer can have.
    passed = tl.load(ends + numbers, numbers < E, 2**31 - 1) <= row_tile * ROWS
    return tl.sum(passed.to(tl.int32)).to(tl.int64), rows, tl.program_id(0) % across


@triton.jit
def _normal_cdf(x: tl.tensor) -> tl.tensor:
    return 0.5 + 0.5 * tl.erf(x * 0.7071067811865476)


@triton.jit
def _product(
    row_starts: tl.tensor,
    row_mask: tl.tensor,
    column_starts: tl.tensor,
    column_mask: tl.tensor,
    LENGTH: tl.constexpr,
    STRIDE: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    """One fp32 tile of a product of contiguous rows and of columns whose LENGTH elements lie STRIDE apart."""
    steps = tl.arange(0, DEPTH)
    left, right = row_starts[:, None] + steps[None, :], column_starts[None, :] + steps[:, None] * STRIDE
    total = tl.zeros((row_starts.shape[0], column_starts.shape[0]), tl.float32)
    for start in range(0, LENGTH, DEPTH):
        inside = _inside(start + steps, LENGTH, DEPTH)
        a = tl.load(left + start, row_mask[:, None] & inside[None, :], 0.0)
        b = tl.load(right + start * STRIDE, inside[:, None] & column_mask[None, :], 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    return total


@triton.jit(do_not_specialize=["E"])
def activation_forward(
    x: tl.tensor,  # [T, D]
    weights: tl.tensor,  # [T, K]
    gate_up: tl.tensor,  # [E, 2F, D]
    hidden: tl.tensor,  # [R, 2F], written
    activation: tl.tensor,  # [R, F], written
    assignments: tl.tensor,
    ends: tl.tensor,
    E: tl.int32,
    D: tl.constexpr,
    F: tl.constexpr,
    K: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Gather, gate_up and SwiGLU or GELU, with the routing weight folded into the activation."""
    WIDTH: tl.constexpr = 2 * F if GATED else F
    expert, rows, column_tile = _locate(ends, E, WIDTH, ROWS, COLUMNS)
    if expert >= E:
        return
    assignment = tl.load(assignments + rows)
    real = assignment >= 0
    # Gate and up columns alternate in the tile, so one product gives both, with each pair in one thread's registers.
    across = column_tile * COLUMNS + tl.arange(0, COLUMNS)
    column_starts = gate_up + (expert * WIDTH + (across % 2 * F + across // 2 if GATED else across)) * D
    row_starts = x + (assignment // K).to(tl.int64) * D
    product = _product(row_starts, real, column_starts, _inside(across, WIDTH, COLUMNS), D, 1, DEPTH)

    UNITS: tl.constexpr = COLUMNS // 2 if GATED else COLUMNS
    columns = column_tile * UNITS + tl.arange(0, UNITS)
    inside = _inside(columns, F, UNITS)[None, :]
    firsts = hidden + rows[:, None] * WIDTH + columns[None, :]
    if GATED:
        gate, up = tl.split(tl.reshape(product, (ROWS, UNITS, 2)))
        tl.store(firsts, gate, inside)
        tl.store(firsts + F, up, inside)
        result = gate * tl.sigmoid(gate) * up
    else:
        tl.store(firsts, product, inside)
        result = product * _normal_cdf(product)
    weight = tl.load(weights + assignment, real, 0.0)[:, None]
    tl.store(activation + rows[:, None] * F + columns[None, :], result * weight, inside)


@triton.jit(do_not_specialize=["E"])
def activation_backward(
    dy: tl.tensor,  # [T, D]
    weights: tl.tensor,  # [T, K]
    down: tl.tensor,  # [E, D, F]
    hidden: tl.tensor,  # [R, 2F]
    d_hidden: tl.tensor,  # [R, 2F], written
    activation: tl.tensor,  # [R, F], written
    d_weights: tl.tensor,  # [T, K, column tiles], written where kept
    assignments: tl.tensor,
    ends: tl.tensor,
    E: tl.int32,
    D: tl.constexpr,
    F: tl.constexpr,
    K: tl.constexpr,
    GATED: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Gather dy, multiply by down, and take the activation's derivative.

    The routing weight's gradient is that product's dot with the activation, so the experts' outputs are never stored.
    """
    expert, rows, column_tile = _locate(ends, E, F, ROWS, COLUMNS)
    if expert >= E:
        return
    assignment = tl.load(assignments + rows).to(tl.int64)
    real = assignment >= 0
    columns = column_tile * COLUMNS + tl.arange(0, COLUMNS)
    inside = _inside(columns, F, COLUMNS)
    d_activation = _product(dy + assignment // K * D, real, down + expert * D * F + columns, inside, D, F, DEPTH)

    firsts = rows[:, None] * (2 * F if GATED else F) + columns[None, :]
    gate = tl.load(hidden + firsts, inside[None, :], 0.0).to(tl.float32)
    weight = tl.load(weights + assignment, real, 0.0)[:, None]
    if GATED:
        up = tl.load(hidden + firsts + F, inside[None, :], 0.0).to(tl.float32)
        sigmoid = tl.sigmoid(gate)
        silu = gate * sigmoid
        tl.store(d_hidden + firsts + F, d_activation * weight * silu, inside[None, :])
        result, slope = silu * up, up * (sigmoid + silu * (1 - sigmoid))
    else:
        cdf = _normal_cdf(gate)
        result, slope = gate * cdf, cdf + gate * tl.exp(-0.5 * gate * gate) * 0.3989422804014327
    tl.store(d_hidden + firsts, d_activation * weight * slope, inside[None, :])
    tl.store(activation + rows[:, None] * F + columns[None, :], result * weight, inside[None, :])
    d_weight = tl.sum(d_activation * result, 1)
    tl.store(d_weights + assignment * ((F + COLUMNS - 1) // COLUMNS) + column_tile, d_weight, real)


@triton.jit(do_not_specialize=["E"])
def project(
    inputs: tl.tensor,  # [R, N]
    matrices: tl.tensor,  # [E, N, D], with the strides given
    outputs: tl.tensor,  # [R, D], written
    ends: tl.tensor,
    E: tl.int32,
    N: tl.constexpr,
    D: tl.constexpr,
    STRIDE_N: tl.constexpr,
    STRIDE_D: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Each row times its expert's matrix: down on the way forward, gate_up on the way back."""
    expert, rows, column_tile = _locate(ends, E, D, ROWS, COLUMNS)
    if expert >= E:
        return
    columns = column_tile * COLUMNS + tl.arange(0, COLUMNS)
    inside, every_row = _inside(columns, D, COLUMNS), _inside(rows, ROWS, ROWS)
    column_starts = matrices + expert * N * D + columns * STRIDE_D
    result = _product(inputs + rows * N, every_row, column_starts, inside, N, STRIDE_N, DEPTH)
    tl.store(outputs + rows[:, None] * D + columns[None, :], result, inside[None, :])


@triton.jit
def combine(
    outputs: tl.tensor,  # [R, D]
    rows: tl.tensor,  # [T, K], -1 where dropped
    y: tl.tensor,  # [T, D], written
    D: tl.constexpr,
    K: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Each token's sum of its rows."""
    token = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    inside = _inside(columns, D, COLUMNS)
    total = tl.zeros((COLUMNS,), tl.float32)
    for choice in tl.static_range(K):
        row = tl.load(rows + token * K + choice).to(tl.int64)
        total += tl.load(outputs + row * D + columns, inside & (row + 0 * columns >= 0), 0.0).to(tl.float32)
    tl.store(y + token * D + columns, total, inside)


@triton.jit
def weight_gradient(
    by_row: tl.tensor,  # [R, N]
    by_token: tl.tensor,  # [T, D]
    parts: tl.tensor,  # [splits, E, N, D] with the strides given, written
    assignments: tl.tensor,
    ends: tl.tensor,  # [E]
    N: tl.constexpr,
    D: tl.constexpr,
    K: tl.constexpr,
    STRIDE_N: tl.constexpr,
    STRIDE_D: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The sum of outer products over one split of one expert's rows. An expert with no rows gets zeros."""
    across: tl.constexpr = (D + COLUMNS - 1) // COLUMNS
    n = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)
    d = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)
    n_inside, d_inside = _inside(n, N, ROWS), _inside(d, D, COLUMNS)
    split, expert = tl.program_id(1), tl.program_id(2)
    first, end = tl.load(ends + expert - 1, expert > 0, 0), tl.load(ends + expert)
    share = tl.cdiv((end - first) // DEPTH, tl.num_programs(1)) * DEPTH
    first += split * share

    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    for start in range(first, tl.minimum(first + share, end), DEPTH):
        rows = (start + tl.arange(0, DEPTH)).to(tl.int64)
        assignment = tl.load(assignments + rows)
        tokens, real = (assignment // K).to(tl.int64), assignment >= 0
        a = tl.load(by_row + rows[None, :] * N + n[:, None], n_inside[:, None], 0.0)
        b = tl.load(by_token + tokens[:, None] * D + d[None, :], real[:, None] & d_inside[None, :], 0.0)
        total = tl.dot(a, b, total, input_precision="ieee")
    part = parts + (split * tl.num_programs(2) + expert).to(tl.int64) * N * D
    tl.store(part + n[:, None] * STRIDE_N + d[None, :] * STRIDE_D, total, n_inside[:, None] & d_inside[None, :])
