"""The choice of the fastest decoding step that serves a model."""

import logging
from functools import partial
from typing import NamedTuple

import torch

from moelm.config import measure
from moelm.errors import first_line
from moelm.evaluate import Steering
from moelm.generate.plain import plain_draw, plain_step
from moelm.generate.state import Draw, State, Step
from moelm.model import Transformer

STRIDE = 8
QUICK_MODEL = 5_000_000  # Active parameters. Below this, a stride takes a CPU a few milliseconds.


class Steps(NamedTuple):
    name: str
    step: Step
    draw: Draw = plain_draw
    graphed: bool = False
    stride: int = 1
    """Tokens between two visits of the host. A row that ends among them runs on for nothing."""


def choose_step(model: Transformer, steering: Steering, int8: bool) -> Steps:
    """The fast steps know Mixtral's block, dense or not, and its raw-weight variant."""
    shape, moe, device, dtype = model.settings.model, model.settings.moe, model.device, model.head_weight.dtype
    plain = partial(plain_step, model, steering)
    usual = (moe.router, moe.scoring, moe.balance, moe.activation) == ("learned", "softmax", "loss", "swiglu") and not (
        steering or moe.d_shared or shape.qk_norm or shape.qkv_bias
    )
    if device.type == "cpu" and usual and dtype == torch.float32:
        from moelm.generate.lean import LeanStep

        stride = STRIDE if measure(model.settings).active_parameters < QUICK_MODEL else 1
        return Steps("lean", LeanStep(model, plain, int8), stride=stride)
    if device.type != "cuda":
        return Steps("plain", plain)
    graphed = model.moe_layers[0].choose_backend(device, dtype).name in ("triton", "dense")
    if usual and graphed and dtype.itemsize == 2:
        try:
            from moelm.generate.fused import FusedStep, draw

            fused = FusedStep(model)
            require_agreement(model, fused, plain)
            require_same_draws(model, draw)
            return Steps("fused", fused, draw, graphed, STRIDE)
        except Exception as error:  # Triton, the C compiler and the driver each raise their own kinds.
            logging.getLogger("moelm").warning("decoding without the fused kernels: %s", first_line(error))
    return Steps("plain", plain, graphed=graphed, stride=STRIDE if graphed else 1)


def require_agreement(model: Transformer, step: Step, reference: Step) -> None:
    """A trial of three tokens, since kernels cannot be tested on every card. Most of its logits must be close."""
    moe, n_tokens, results = model.settings.moe, model.settings.model.vocab_size, []
    for each in (step, reference):
        state, logits = State.new(model, n_tokens, 1, 16), []
        for token in range(3):
            record = state.logits.new_zeros(1, 2, len(model.blocks), moe.top_k)
            each(state, state.positions.new_full((1,), (37 * token + 70) % n_tokens), record)
            state.positions.add_(1)
            logits.append(state.logits[0].clone())
        results.append(torch.stack(logits))
    # The median, because rounding may tip a near-tie in a router.
    gap = float(((results[0] - results[1]).norm(dim=1) / results[1].norm(dim=1).clamp(min=1e-9)).median())
    if not gap < 0.1:
        raise RuntimeError(f"their logits are off by {gap:.1e}")


def require_same_draws(model: Transformer, draw: Draw) -> None:
    """Logits with three likely tokens, so that no draw is near a border."""
    found = []
    for each in (draw, plain_draw):
        state = State.new(model, model.settings.model.vocab_size, 3, 16)
        state.logits[:, 1] = state.logits[:, 2] = state.logits[:, -1] = 30
        results = state.logits.new_zeros(3, 2)
        each(state, state.logits, 1.0, state.logits.new_tensor([0.1, 0.5, 0.9]), results)
        found.append(results)
    if not torch.allclose(found[0], found[1], atol=1e-3):
        raise RuntimeError("they draw other tokens")
