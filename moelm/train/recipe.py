"""The recipe: how each weight starts, how fast it learns, and the schedule."""

from collections.abc import Iterator
from typing import Literal

import torch
from torch import Tensor

from moelm.config import Settings, TrainSettings
from moelm.model import Transformer

Role = Literal["embedding", "head", "matrix", "other"]
Start = Literal["new", "trained", "imported"]
RATE_SETTINGS: dict[Role, str] = {"embedding": "embedding_lr", "head": "head_lr", "matrix": "matrix_lr", "other": "lr"}
WRITERS = ("out.weight", "down")
SHORT_RUN = 400  # Steps. A longer run does better at lower rates.
CONTINUING = 0.3  # The share of the full rates with which a run from a checkpoint starts.
# An outside model's weights have other scales than ours, and far more training to lose.
IMPORTED_ADAMW, IMPORTED_MUON = 1e-4, 0.002


def role(name: str) -> Role:
    """What a parameter is to the optimizer. The others are routers, norms and biases."""
    if name.endswith(("router", "norm.weight", "bias")):
        return "other"
    return "embedding" if name.startswith("embedding.") else "head" if name.startswith("head.") else "matrix"


def muon_roles(settings: Settings) -> tuple[Role, ...]:
    return ("matrix", "head") if settings.train.optimizer == "muon" else ()


def muon_factor(name: str) -> float:
    """The matrices that write to the residual stream start at zero, and have the further way to go."""
    return 2.0 if name.endswith(WRITERS) else 1.0


def initial_weights(settings: Settings, device: torch.device) -> Iterator[tuple[str, Tensor]]:
    """Whatever writes to the residual stream or the logits starts at zero, so each block starts as the identity."""
    generator = torch.Generator(device).manual_seed(settings.train.seed)
    for name, like in Transformer.empty(settings).state_dict().items():
        weight = torch.zeros(like.shape, device=device)
        if name.endswith("norm.weight"):
            # A tied head cannot be zero, so the norm before it is.
            weight.fill_(name != "norm.weight" or not settings.model.tie_embeddings)
        elif not name.endswith((*WRITERS, "head.weight", "bias")):
            weight.normal_(std=1 if role(name) == "embedding" else weight.shape[-1] ** -0.5, generator=generator)
        yield name, weight


def new_model(settings: Settings, device: torch.device) -> Transformer:
    model = Transformer.empty(settings)
    model.load_state_dict(dict(initial_weights(settings, device)), assign=True)
    return model


def learning_rates(settings: Settings, start: Start = "new", n_steps: int | None = None) -> dict[Role, float]:
    """Peak rates: those that are set, or else the recipe's, which follow the model's width and the run's length."""
    narrowness, muon = (128 / settings.model.d_model) ** 0.5, settings.train.optimizer == "muon"
    rates: dict[Role, float] = {
        "embedding": 0.2,
        "head": 0.1 * narrowness if muon else 0.012 * narrowness**2,
        "matrix": 0.02 if muon else 0.004 * narrowness,
        "other": 0.005 * narrowness,
    }
    patience = min(1, max(0.5, (SHORT_RUN / (n_steps or settings.train.steps or 1)) ** 0.25))
    for kind, key in RATE_SETTINGS.items():
        if (given := getattr(settings.train, key)) is not None:
            rates[kind] = given
        elif start == "imported":
            rates[kind] = IMPORTED_MUON if kind in muon_roles(settings) else IMPORTED_ADAMW
        else:
            rates[kind] *= CONTINUING if start == "trained" else patience
    return rates


def schedule(train: TrainSettings, step: int, done: float) -> float:
    """The rates' factor for a step, counted from 0, when the share `done` of the run is over: up, flat, down."""
    warmup = (step + 1) / max(1, train.warmup_steps)
    decay = (1 - done) / train.decay_share if train.decay_share else 1
    return min(1, warmup, decay)
