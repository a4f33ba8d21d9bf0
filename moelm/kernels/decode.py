"""The kernels of one decoding step. The residual stream x [B, D] is in fp32, and is updated in place.

`_linear` serves up to 16 rows in a program, so that a batch shares the reading of the weights. The experts' two kernels
serve one row, and index its chosen experts directly.
"""

import triton
import triton.language as tl

from moelm.kernels.routing import first_best


@triton.jit
def _linear(
    x: tl.tensor,  # [B, N]
    gain: tl.tensor,  # [N], if NORM
    matrix_rows: tl.tensor,  # Pointers to the matrix's rows that are wanted.
    wanted: tl.tensor,
    n_rows: tl.int32,
    EPS: tl.constexpr,
    N: tl.constexpr,
    NORM: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tuple:
    """This program's rows, and their products. RMSNorm's scale is applied last, so that x is read once."""
    rows, steps = tl.program_id(1).to(tl.int64) * 16 + tl.arange(0, 16), tl.arange(0, DEPTH)
    total, squares = tl.zeros((16, matrix_rows.shape[0]), tl.float32), tl.zeros((16,), tl.float32)
    for start in range(0, N, DEPTH):
        inside = start + steps < N
        a = tl.load(x + rows[:, None] * N + start + steps[None, :], (rows < n_rows)[:, None] & inside[None, :], 0.0)
        b = tl.load(matrix_rows[None, :] + start + steps[:, None], inside[:, None] & wanted[None, :], 0.0)
        if NORM:
            squares += tl.sum(a * a, 1)
            a *= tl.load(gain + start + steps, inside, 0.0).to(tl.float32)[None, :] * 0.0625  # Room for fp16.
        total = tl.dot(a.to(b.dtype), b, total, input_precision="ieee")
    if NORM:
        total *= 16 * tl.rsqrt(squares / N + EPS)[:, None]
    return rows, total


@triton.jit(do_not_specialize=["n_rows"])
def linear(
    x: tl.tensor,  # [B, N]
    gain: tl.tensor,
    matrix: tl.tensor,  # [at least M, N]
    y: tl.tensor,  # [B, M]
    n_rows: tl.int32,
    EPS: tl.constexpr,
    N: tl.constexpr,
    M: tl.constexpr,
    HEAD: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """As the HEAD, y = matrix x norm(x). Otherwise y += matrix x x, which is attention's output and residual."""
    columns = tl.program_id(0).to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    rows, total = _linear(x, gain, matrix + columns * N, columns < M, n_rows, EPS, N, HEAD, DEPTH)
    places, inside = y + rows[:, None] * M + columns[None, :], (rows < n_rows)[:, None] & (columns < M)[None, :]
    tl.store(places, total if HEAD else total + tl.load(places, inside, 0.0), inside)


@triton.jit(do_not_specialize=["n_rows", "length"])
def rotated_qkv(
    x: tl.tensor,
    gain: tl.tensor,
    matrix: tl.tensor,  # [(H + 2G) x d_head, D]
    frequencies: tl.tensor,  # [d_head / 2]
    positions: tl.tensor,  # [B]
    queries: tl.tensor,  # [B, H, d_head], written
    keys: tl.tensor,  # [B, G, length, d_head], written at the positions
    values: tl.tensor,
    n_rows: tl.int32,
    length: tl.int32,
    EPS: tl.constexpr,
    D: tl.constexpr,
    H: tl.constexpr,
    G: tl.constexpr,
    HALF: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """Norm, QKV, RoPE and the cache, for 8 pairs of one head."""
    across: tl.constexpr = (HALF + 7) // 8
    head, first = tl.program_id(0) // across, tl.program_id(0) % across * 8
    lanes, pairs = tl.arange(0, 16), first + tl.arange(0, 8)
    within, wanted = lanes % 2 * HALF + first + lanes // 2, first + lanes // 2 < HALF
    rows, total = _linear(x, gain, matrix + (head * 2 * HALF + within) * D, wanted, n_rows, EPS, D, True, DEPTH)
    position = tl.load(positions + rows, rows < n_rows, 0)[:, None]
    frequency = tl.load(frequencies + pairs, pairs < tl.where(head < H + G, HALF, 0), 0.0)  # Values are not rotated.
    angles = position.to(tl.float32) * frequency[None, :]
    cos, sin = tl.cos(angles), tl.sin(angles)
    a, b = tl.split(tl.reshape(total, (16, 8, 2)))
    total = tl.reshape(tl.join(a * cos - b * sin, b * cos + a * sin), (16, 16))

    inside, heads = (rows < n_rows)[:, None] & wanted[None, :], head + tl.zeros((16, 16), tl.int32)
    # H is a multiple of G, so a key's or a value's head has its group's number modulo G.
    cached = ((rows[:, None] * G + head % G) * length + position) * 2 * HALF + within[None, :]
    tl.store(queries + (rows[:, None] * H + head) * 2 * HALF + within[None, :], total, inside & (heads < H))
    tl.store(keys + cached, total, inside & (heads >= H) & (heads < H + G))
    tl.store(values + cached, total, inside & (heads >= H + G))


@triton.jit(do_not_specialize=["length"])
def attend(
    queries: tl.tensor,  # [B, H, d_head], replaced by the result
    keys: tl.tensor,
    values: tl.tensor,
    positions: tl.tensor,
    length: tl.int32,
    H: tl.constexpr,
    G: tl.constexpr,
    D_HEAD: tl.constexpr,
    WIDTH: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """One head of one row, over the cache up to its position and no further."""
    head, row, lanes = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.arange(0, WIDTH)
    query = queries + (row * H + head) * D_HEAD + lanes
    q = tl.load(query, lanes < D_HEAD, 0.0).to(tl.float32) * D_HEAD**-0.5
    end, base = tl.load(positions + row).to(tl.int32) + 1, (row * G + head // (H // G)) * length * D_HEAD
    best, odds_sum, total = -float("inf"), 0.0, tl.zeros((WIDTH,), tl.float32)
    for start in range(0, end, SPAN):
        times = start + tl.arange(0, SPAN)
        places, inside = (
            base + times[:, None] * D_HEAD + lanes[None, :],
            (times < end)[:, None] & (lanes < D_HEAD)[None, :],
        )
        k, v = tl.load(keys + places, inside, 0.0).to(tl.float32), tl.load(values + places, inside, 0.0).to(tl.float32)
        scores = tl.where(times < end, tl.sum(k * q[None, :], 1), -float("inf"))
        new_best = tl.maximum(best, tl.max(scores))
        odds, fading = tl.exp(scores - new_best), tl.exp(best - new_best)
        best, odds_sum, total = (
            new_best,
            odds_sum * fading + tl.sum(odds),
            total * fading + tl.sum(odds[:, None] * v, 0),
        )
    tl.store(query, total / odds_sum, lanes < D_HEAD)


@triton.jit
def routed_swiglu(
    x: tl.tensor,
    gain: tl.tensor,
    router: tl.tensor,  # [E, D]
    gate_up: tl.tensor,  # [E, 2F, D]
    activations: tl.tensor,  # [B, K, F], written, with the routing weights folded in
    experts: tl.tensor,  # [B, K] as floats, rows RECORD apart, written
    weights: tl.tensor,  # The same.
    RECORD: tl.constexpr,
    EPS: tl.constexpr,
    D: tl.constexpr,
    F: tl.constexpr,
    E: tl.constexpr,
    K: tl.constexpr,
    RENORMALIZE: tl.constexpr,
    D_WIDTH: tl.constexpr,
    E_WIDTH: tl.constexpr,
    UNITS: tl.constexpr,
) -> None:
    """Norm, router, gate_up and SwiGLU, for some units of one choice. Every program works out the routing."""
    choice, row, lanes, numbers = tl.program_id(1), tl.program_id(2), tl.arange(0, D_WIDTH), tl.arange(0, E_WIDTH)
    inside = (lanes < D)[None, :]
    normed = tl.load(x + row * D + lanes[None, :], inside, 0.0)
    normed *= tl.rsqrt(tl.sum(normed * normed) / D + EPS) * tl.load(gain + lanes[None, :], inside, 0.0).to(tl.float32)
    free = numbers < E
    scores = tl.sum(tl.load(router + numbers[:, None] * D + lanes[None, :], free[:, None] & inside, 0.0) * normed, 1)
    odds = tl.where(free, tl.exp(scores - tl.max(tl.where(free, scores, -float("inf")))), 0.0)
    expert = tl.zeros_like(choice)
    for turn in tl.static_range(K):
        best = first_best(scores, free, numbers, 0)
        expert, free = tl.where(turn == choice, best, expert), free & (numbers != best)
    weight = tl.sum(tl.where(numbers == expert, odds, 0.0)) / tl.sum(tl.where(free, 0.0, odds) if RENORMALIZE else odds)
    tl.store(experts + row * RECORD + choice, expert.to(tl.float32), tl.program_id(0) == 0)
    tl.store(weights + row * RECORD + choice, weight, tl.program_id(0) == 0)

    units = tl.program_id(0) * UNITS + tl.arange(0, UNITS)
    gates = gate_up + (expert.to(tl.int64) * 2 * F + units[:, None]) * D + lanes[None, :]
    gate = tl.sum(tl.load(gates, (units < F)[:, None] & inside, 0.0).to(tl.float32) * normed, 1)
    up = tl.sum(tl.load(gates + F * D, (units < F)[:, None] & inside, 0.0).to(tl.float32) * normed, 1)
    tl.store(activations + (row * K + choice) * F + units, gate * tl.sigmoid(gate) * up * weight, units < F)


@triton.jit
def combined_down(
    activations: tl.tensor,  # [B, K, F]
    down: tl.tensor,  # [E, D, F]
    experts: tl.tensor,
    x: tl.tensor,  # updated
    RECORD: tl.constexpr,
    D: tl.constexpr,
    F: tl.constexpr,
    K: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """down, the sum over choices, and the residual."""
    row, columns = tl.program_id(1), tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros((COLUMNS, DEPTH), tl.float32)
    for choice in tl.static_range(K):
        matrix_rows = down + (tl.load(experts + row * RECORD + choice).to(tl.int64) * D + columns[:, None]) * F
        for start in range(0, F, DEPTH):
            units = start + tl.arange(0, DEPTH)[None, :]
            matrix = tl.load(matrix_rows + units, (columns < D)[:, None] & (units < F), 0.0).to(tl.float32)
            total += matrix * tl.load(activations + (row * K + choice) * F + units, units < F, 0.0)
    tl.store(x + row * D + columns, tl.load(x + row * D + columns, columns < D, 0.0) + tl.sum(total, 1), columns < D)


@triton.jit(do_not_specialize=["last_position"])
def draw(
    logits: tl.tensor,  # [B, V]
    narrowed: tl.tensor,  # [B, V], the logits to sample from
    draws: tl.tensor,  # [B], uniform in [0, 1)
    tokens: tl.tensor,  # [B], written
    results: tl.tensor,  # [B, 2], rows RECORD apart: the token and its log-probability, written
    positions: tl.tensor,  # [B], advanced
    last_position: tl.int32,
    scale: tl.float32,  # 0 is greedy
    RECORD: tl.constexpr,
    V: tl.constexpr,
    SPAN: tl.constexpr,
) -> None:
    """The first token at which the running sum of probabilities reaches 1 - draw."""
    row, lanes = tl.program_id(0).to(tl.int64), tl.arange(0, SPAN)
    raw_tops, tops = tl.full((SPAN,), -float("inf"), tl.float32), tl.full((SPAN,), -float("inf"), tl.float32)
    for start in range(0, V, SPAN):
        raw_tops = tl.maximum(raw_tops, tl.load(logits + row * V + start + lanes, start + lanes < V, -float("inf")))
        tops = tl.maximum(tops, tl.load(narrowed + row * V + start + lanes, start + lanes < V, -float("inf")))
    raw_top, top = tl.max(raw_tops), tl.max(tops)
    raw_sums, sums = tl.zeros((SPAN,), tl.float32), tl.zeros((SPAN,), tl.float32)
    for start in range(0, V, SPAN):
        raw_sums += tl.exp(tl.load(logits + row * V + start + lanes, start + lanes < V, -float("inf")) - raw_top)
        sums += _odds(narrowed + row * V, start + lanes, top, scale, V)
    goal = tl.where(scale > 0, (1 - tl.load(draws + row)) * tl.sum(sums), 0.0)
    reached, token, last_possible = 0.0, V, 0
    for start in range(0, V, SPAN):
        odds = _odds(narrowed + row * V, start + lanes, top, scale, V)
        token = tl.minimum(
            token, tl.min(tl.where((reached + tl.cumsum(odds, 0) >= goal) & (odds > 0), start + lanes, V))
        )
        reached, last_possible = (
            reached + tl.sum(odds),
            tl.maximum(last_possible, tl.max(tl.where(odds > 0, start + lanes, 0))),
        )
    token = tl.minimum(token, last_possible)  # Rounding may leave the running sum just short of the goal.
    tl.store(tokens + row, token)
    tl.store(results + row * RECORD, token.to(tl.float32))
    tl.store(results + row * RECORD + 1, tl.load(logits + row * V + token) - raw_top - tl.log(tl.sum(raw_sums)))
    tl.store(positions + row, tl.minimum(tl.load(positions + row) + 1, last_position))


@triton.jit
def _odds(logits: tl.tensor, ids: tl.tensor, top: tl.tensor, scale: tl.tensor, V: tl.constexpr) -> tl.tensor:
    values = tl.load(logits + ids, ids < V, -float("inf"))
    return tl.where(scale > 0, tl.exp((values - top) * tl.maximum(scale, 1e-30)), (values == top).to(tl.float32))
