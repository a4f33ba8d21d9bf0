"""Filling in the settings that depend on the data and the machine."""

from typing import Any

import torch

from moelm.config import Settings, lay_out, measure, override
from moelm.errors import MoelmError
from moelm.hardware import memory_bytes
from moelm.model.causal import LONGEST
from moelm.parallel import World

LENGTH = ("train.steps", "train.tokens", "train.passes", "train.minutes")
VOCABULARY_MULTIPLE = 64  # Keeps the head's products on the fast kernels.
# Compiling takes about a minute. These are the runs, in FLOPs and in minutes, that earn it back.
COMPILE_FROM_FLOPS = {"cpu": 5e13, "cuda": 2e15}
COMPILE_FROM_MINUTES = 8


def plan(
    settings: Settings,
    n_tokens: int,
    device: torch.device,
) -> Settings:
    """Settings with a length and a decision on compiling, for a corpus of `n_tokens`."""
    train = settings.train
    values: dict[str, Any] = {}
    steps = last_step(settings, n_tokens)
    if steps is None and train.minutes is None:
        steps = values["train.steps"] = default_steps(settings, n_tokens)
    if train.compile is None:
        flops = (steps or torch.inf) * train.tokens_per_step * measure(settings).flops_per_token
        values["train.compile"] = (
            device.type in COMPILE_FROM_FLOPS
            and flops >= COMPILE_FROM_FLOPS[device.type]
            and (train.minutes or torch.inf) >= COMPILE_FROM_MINUTES
        )
    return override(settings, values)


def padded_vocabulary(n_tokens: int) -> int:
    return -(-n_tokens // VOCABULARY_MULTIPLE) * VOCABULARY_MULTIPLE


def last_step(settings: Settings, n_tokens: int) -> int | None:
    """Where `train.steps`, `train.tokens` or `train.passes` ends the run, whichever comes first."""
    train = settings.train
    by_tokens = train.tokens and -(-train.tokens // train.tokens_per_step)
    by_passes = train.passes and max(1, int(train.passes * n_tokens / train.tokens_per_step))
    return min((int(steps) for steps in (train.steps, by_tokens, by_passes) if steps), default=None)


def default_steps(settings: Settings, n_tokens: int) -> int:
    """One pass. A large corpus stops at 20 tokens per parameter; a small one gets up to 4 passes to reach 200 steps."""
    per_step = settings.train.tokens_per_step
    tokens = min(n_tokens, 20 * measure(settings).total_parameters)
    return max(tokens // per_step, min(200, -(-4 * n_tokens // per_step)))


def micro_batch_size(settings: Settings, world: World, dtype: torch.dtype) -> int:
    """The largest divisor of a rank's batch that fits in every rank's memory, by a cautious estimate."""
    model, moe, train, device = settings.model, settings.moe, settings.train, world.device
    layout = lay_out(settings, world.size)
    # Weights, gradients, the 16-bit copy that the products read, and the optimizer's state.
    fixed = 2.5 * layout.weight_bytes + layout.optimizer_bytes
    # What a layer keeps for the backward pass, the layer at work counted twice more, and a chunk of logits.
    units = moe.top_k * moe.d_expert + 2 * moe.d_shared
    layer = model.d_model * (20 + 8 * dtype.itemsize) + 2 * units * dtype.itemsize + 16 * moe.n_experts
    if device.type == "cpu":
        layer += 3 * model.n_heads * min(train.seq_len, LONGEST)  # Attention's probabilities.
    per_token = 3 * layer + model.n_layers * (4 * model.d_model + 16 * moe.n_experts if train.recompute else layer)

    def needed(size: int) -> float:
        n_tokens = size * train.seq_len
        return fixed + n_tokens * per_token + 12 * min(n_tokens * model.vocab_size, 2**28)

    available = -world.largest(-memory_bytes(device) * (0.85 if device.type == "cuda" else 0.6 / world.size))[0]
    if needed(1) > available:
        raise MoelmError(
            f"training {measure(settings).total_parameters:,} parameters on {train.seq_len}-token sequences "
            f"needs about {needed(1) / 2**30:,.1f} GiB, and {device} has {available / 2**30:,.1f} GiB to give; "
            "choose a smaller preset or train.seq_len, or set train.recompute=true"
        )
    batch_size = train.batch_size // world.size
    return next(n for n in range(batch_size, 0, -1) if batch_size % n == 0 and needed(n) <= available)
