"""How long moelm takes to reach the held-out loss at which the peer ends. No run sees a token twice."""

from collections.abc import Callable, Sequence
from functools import partial
from math import ceil
from statistics import median
from typing import Any

import torch

from moelm.bench.plain import Stack, grouped, plain_training
from moelm.bench.timing import Bench, dense_twin, seconds, seeded
from moelm.bench.train import for_training, our_step
from moelm.config import Settings, override
from moelm.data.store import TokenData
from moelm.errors import MoelmError
from moelm.evaluate import evaluate
from moelm.model import Transformer
from moelm.train.recipe import schedule

CURVE_POINTS, WARM_STEPS, MOST_TRIES = 8, 3, 4
Run = dict[str, Any]


def bench_time_to_loss(
    bench: Bench, data: TokenData, n_tokens: int, rates: Sequence[float], stack: Stack = grouped
) -> dict[str, Any]:
    """The peer is compiled plain PyTorch with transformers' initialisation and AdamW, at the best of the `rates`.

    Each run has its schedule fitted to its length, so moelm's shortest sufficient run is found by trying lengths.
    """
    settings = for_training(bench, data)
    if n_tokens > data.n_tokens("train") or not data.n_tokens("val"):
        raise MoelmError(
            f"the budget is {n_tokens:,} tokens and a held-out part, but the data has {data.n_tokens('train'):,}"
        )
    budget, train = max(WARM_STEPS + 1, n_tokens // settings.train.tokens_per_step), partial(_train, bench, data)

    def peer(rate: float) -> Run:
        model = _as_transformers_starts(settings, bench.device)
        step, warm_up = plain_training(model, bench.dtype, stack), max(1, budget // 20)
        return train(
            f"peer, rate {rate:g}", model, budget,
            lambda batch, n: step(batch, rate * min((n + 1) / warm_up, 1, (1 - n / budget) / 0.6)),
        )  # fmt: skip

    def ours(name: str, settings: Settings, n_steps: int) -> Run:
        step = our_step(override(settings, {"train.steps": n_steps}), bench)
        return train(
            name, step.model, n_steps, lambda batch, n: step(batch, schedule(settings.train, n, n / n_steps), n)
        )

    peers = [peer(rate) for rate in sorted(rates)]
    best, tries, n_steps = min(peers, key=lambda run: run["loss"]), list[Run](), budget // 4
    while len(tries) < MOST_TRIES and (n_steps := max(WARM_STEPS + 1, min(n_steps, budget))) not in [
        t["steps"] for t in tries
    ]:
        tries.append(ours("moelm", settings, n_steps))
        if -0.01 < (gap := tries[-1]["loss"] - best["loss"]) <= 0:
            break
        n_steps = ceil(n_steps * 2.7 ** (2 * (gap + 0.005)))  # Early on, e times the steps gain about half a nat.
    enough = [run for run in tries if run["loss"] <= best["loss"]]
    winner = min(enough, key=lambda run: run["steps"]) if enough else max(tries, key=lambda run: run["steps"])
    # The twin gets the same time. A short run first tells how many steps that is.
    trial = ours("dense twin", dense_twin(settings), WARM_STEPS + min(20, winner["steps"]))
    twin_steps = min(
        round(winner["seconds"] * trial["steps"] / trial["seconds"]),
        data.n_tokens("train") // settings.train.tokens_per_step,
    )
    twin = ours("dense twin", dense_twin(settings), max(WARM_STEPS + 1, twin_steps))
    return {
        "peer_loss": best["loss"],
        "bracketed": peers[0] is not best is not peers[-1],
        "speedup": best["seconds"] / winner["seconds"] if enough else None,
        "recipe_gain": best["steps"] / winner["steps"] if enough else None,
        "step_gain": best["seconds"] / best["steps"] / (winner["seconds"] / winner["steps"]),
        "shown": [winner, twin, best],
        "results": [*tries, twin, *peers],
    }


def loss_chart(result: dict[str, Any]) -> dict[str, Any]:
    """Vega-Lite: held-out loss against time for moelm, its twin and the best peer."""
    points = [{"run": run["name"], "seconds": at, "loss": loss} for run in result["shown"] for at, loss in run["curve"]]
    encoding = {
        "x": {"field": "seconds", "type": "quantitative", "title": "seconds of training"},
        "y": {"field": "loss", "type": "quantitative", "title": "held-out loss", "scale": {"zero": False}},
        "color": {"field": "run", "title": None, "sort": None, "scale": {"range": ["#0072b2", "#e69f00", "#777"]}},
    }
    return {
        "data": {"values": points},
        "mark": {"type": "line", "point": True},
        "encoding": encoding,
        "width": 480,
        "height": 260,
    }


def _train(
    bench: Bench, data: TokenData, name: str, model: Transformer, n_steps: int, step: Callable[..., None]
) -> Run:
    """Its time is its steps at the median speed of its eighths. What the first steps take beyond that is compiling."""
    train, times, losses = model.settings.train, list[float](), list[float]()
    batches = data.batches(train.batch_size, train.seq_len, train.seed)
    ends = sorted({WARM_STEPS, *(max(WARM_STEPS, n_steps * n // CURVE_POINTS) for n in range(1, CURVE_POINTS + 1))})
    for start, end in zip([0, *ends], ends, strict=False):
        numbers = iter(range(start, end))
        times.append(seconds(lambda: step(batches[n := next(numbers)], n), bench.device, end - start))  # noqa: B023
        if start:
            with torch.compiler.set_stance("force_eager"):
                figures = evaluate(model.eval(), data.documents("val", train.eval_tokens), data.tokenizer)
            model.train()
            losses.append(figures["loss"])
    per_step = median(times[1:])
    bench.announce(f"{name}: loss {losses[-1]:.4f} after {n_steps:,} steps, in {n_steps * per_step:.1f} s")
    return {
        "name": name,
        "steps": n_steps,
        "loss": losses[-1],
        "seconds": n_steps * per_step,
        "compile_seconds": max(0.0, WARM_STEPS * (times[0] - per_step)),
        "curve": [(end * per_step, loss) for end, loss in zip(ends[1:], losses, strict=True)],
    }


def _as_transformers_starts(settings: Settings, device: torch.device) -> Transformer:
    with seeded(device):
        model = Transformer(settings)
        for parameter in model.parameters():
            if parameter.ndim > 1:
                torch.nn.init.normal_(parameter, std=0.02)
    return model
