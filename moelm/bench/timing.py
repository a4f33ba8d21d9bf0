"""What the benchmarks share: their setting, the check and the clock."""

import gc
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from statistics import median
from time import perf_counter
from typing import Any, NamedTuple

import torch
from torch import Tensor

from moelm.config import Settings, override
from moelm.errors import MoelmError, first_line
from moelm.hardware import synchronize

Work = Callable[[], object]
Contenders = Mapping[str, Callable[[], Work]]
WARMUP_CALLS = 3
ROUND_SECONDS = 1.0
# transformers' set-ups: how it runs its experts, and whether it is compiled. Its expert loop does not compile.
TRANSFORMERS = {
    "transformers, compiled": ("grouped_mm", True),
    "transformers": ("grouped_mm", False),
    "transformers, expert loop": ("eager", False),
}


class Bench(NamedTuple):
    settings: Settings
    device: torch.device
    dtype: torch.dtype
    rounds: int
    announce: Callable[[str], None]

    @property
    def compiled(self) -> bool:
        return self.settings.train.compile is not False


@contextmanager
def seeded(device: torch.device) -> Iterator[None]:
    """New tensors go to the device, and random ones are the same each time."""
    with device, torch.random.fork_rng(devices=[device] * (device.type == "cuda")):
        torch.manual_seed(0)
        yield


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


def seconds(work: Work, device: torch.device, calls: int = 1) -> float:
    synchronize(device)
    start = perf_counter()
    for _ in range(calls):
        work()
    synchronize(device)
    return (perf_counter() - start) / calls


def race(bench: Bench, own: Contenders, peers: Contenders, n_tokens: int, flops_per_token: int) -> list[dict[str, Any]]:
    """Builds each contender and times it. `speedup` is the first one's speed over a row's: the median of the rounds'.

    On a CPU they take turns, so that a drifting machine treats all alike. A GPU is steadier and has room for one at
    a time, whose `peak_gib` is then its own.
    """
    device, on_gpu = bench.device, bench.device.type == "cuda"
    waiting: dict[str, tuple[Work, int]] = {}
    rows: dict[str, dict[str, Any]] = {}
    times: dict[str, list[float]] = {}

    def take_turns() -> None:
        for number in range(bench.rounds):
            bench.announce(f"timing: round {number + 1} of {bench.rounds}")
            for name, (work, calls) in waiting.items():
                if not on_gpu:  # The others' turns push its kernels out of the CPU library's cache.
                    seconds(work, device, -(-calls // 2))
                times.setdefault(name, []).append(seconds(work, device, calls))
        waiting.clear()

    def warmed_up(name: str, work: Work) -> tuple[Work, int]:
        rows[name] = {"name": name, "first_call_seconds": seconds(work, device)}
        if on_gpu:
            seconds(work, device, WARMUP_CALLS)
            rows[name]["peak_gib"] = torch.cuda.max_memory_allocated(device) / 2**30
        return work, max(1, round(ROUND_SECONDS / seconds(work, device)))

    for name, build in {**own, **peers}.items():
        bench.announce(f"warming up: {name}")
        try:
            if on_gpu:
                torch.compiler.reset()
                gc.collect()
                torch.cuda.empty_cache()
                torch.cuda.reset_peak_memory_stats(device)
            waiting[name] = warmed_up(name, build())
        except Exception as error:  # A peer that cannot run this shape on this device is reported as such.
            if name in own:
                raise
            rows[name] = {"name": name, "failed": first_line(error)}
        if on_gpu:
            take_turns()
    if waiting:
        take_turns()
    ours = next(iter(times.values()))
    for name, theirs in times.items():
        rows[name] |= {
            "milliseconds": median(theirs) * 1e3,
            "tokens_per_second": n_tokens / median(theirs),
            "tflops": n_tokens * flops_per_token / median(theirs) / 1e12,
            "speedup": median(their / our for their, our in zip(theirs, ours, strict=True)),
        }
    return list(rows.values())
