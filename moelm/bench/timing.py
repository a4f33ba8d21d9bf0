"""What both benchmarks share: the contenders, the check and the clock."""

from collections.abc import Callable, Mapping
from statistics import median
from time import perf_counter
from typing import Any

import torch
from torch import Tensor

from moelm.config import Settings, override
from moelm.errors import MoelmError, first_line
from moelm.hardware import synchronize

Work = Callable[[], object]
WARMUP_CALLS = 4
ROUND_SECONDS = 1.0
# transformers' set-ups: how it runs its experts, and whether it is compiled. Its expert loop does not compile.
PEERS = {
    "transformers, compiled": ("grouped_mm", True),
    "transformers": ("grouped_mm", False),
    "transformers, expert loop": ("eager", False),
}


def dense_twin(settings: Settings) -> Settings:
    """One expert as wide as the chosen ones together: the same arithmetic with no routing."""
    moe = settings.moe
    return override(settings, {"moe.n_experts": 1, "moe.top_k": 1, "moe.d_expert": moe.top_k * moe.d_expert})


def require_close(what: str, result: Tensor, expected: Tensor, tolerance: float) -> float:
    """The error relative to the expected norm. A benchmark of wrong results stops here."""
    error = float((result.detach().float() - expected.detach().float()).norm() / expected.detach().float().norm())
    if not error <= tolerance:
        raise MoelmError(f"the check failed: {what} is off by {error:.1e}, and {tolerance:.0e} is allowed")
    return error


def race(
    contenders: Mapping[str, Callable[[], Work]],
    device: torch.device,
    n_tokens: int,
    flops_per_token: int,
    rounds: int,
    announce: Callable[[str], None],
) -> list[dict[str, Any]]:
    """Builds each contender, then times them in turns, so that a drifting machine treats all alike.

    `speedup` is the first contender's speed over a row's, as the median of the rounds' ratios.
    """

    def seconds(work: Work, calls: int) -> float:
        synchronize(device)
        start = perf_counter()
        for _ in range(calls):
            work()
        synchronize(device)
        return (perf_counter() - start) / calls

    ready, rows = {}, {}
    for name, build in contenders.items():
        announce(f"warming up: {name}")
        try:
            work = build()
            first = seconds(work, 1)
            seconds(work, WARMUP_CALLS - 1)
            ready[name] = work, max(1, round(ROUND_SECONDS / seconds(work, 1)))
            rows[name] = {"name": name, "first_call_seconds": first}
        except Exception as error:  # A peer that cannot run this shape on this device is reported as such.
            if name not in PEERS:
                raise
            rows[name] = {"name": name, "failed": first_line(error)}

    times: dict[str, list[float]] = {name: [] for name in ready}
    for number in range(rounds):
        announce(f"timing: round {number + 1} of {rounds}")
        for name, (work, calls) in ready.items():
            times[name].append(seconds(work, calls))
    ours = next(iter(times.values()))
    for name, theirs in times.items():
        rows[name] |= {
            "milliseconds": median(theirs) * 1e3,
            "tokens_per_second": n_tokens / median(theirs),
            "tflops": n_tokens * flops_per_token / median(theirs) / 1e12,
            "speedup": median(their / our for their, our in zip(theirs, ours, strict=True)),
        }
    return list(rows.values())
