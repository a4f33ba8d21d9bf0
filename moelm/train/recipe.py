"""The recipe: how each weight starts, how fast it learns, and the schedule."""

from typing import Literal

import torch

from moelm.config import Settings, TrainSettings
from moelm.model import Transformer

Role = Literal["embedding", "matrix", "readout", "norm"]


def role(name: str) -> Role:
    """What a parameter is to the optimizer. A readout, which is a router or the head, gives scores for a softmax."""
    if name.startswith("embedding."):
        return "embedding"
    if name.endswith("norm.weight"):
        return "norm"
    return "readout" if name.endswith(("router", "head.weight")) else "matrix"


def new_model(settings: Settings, device: torch.device) -> Transformer:
    """Whatever writes to the residual stream or the logits starts at zero, so each block starts as the identity."""
    with torch.device("meta"):
        model = Transformer(settings)
    generator, weights = torch.Generator(device).manual_seed(settings.train.seed), {}
    for name, parameter in model.named_parameters():
        weight = weights[name] = torch.zeros(parameter.shape, device=device)
        if role(name) == "norm":
            weight.fill_(1)
        elif not name.endswith(("out.weight", "down", "head.weight")):
            weight.normal_(std=1 if role(name) == "embedding" else weight.shape[-1] ** -0.5, generator=generator)
    model.load_state_dict(weights, assign=True)
    return model


def learning_rates(settings: Settings) -> dict[Role, float]:
    """Peak rates. Unless they are set, AdamW's fall as the model widens; Muon's carries over."""
    train = settings.train
    adamw = 0.004 * (128 / settings.model.d_model) ** 0.5 if train.lr is None else train.lr
    default_matrix = 0.02 if train.optimizer == "muon" else adamw
    matrix = default_matrix if train.matrix_lr is None else train.matrix_lr
    return {"embedding": train.embedding_lr, "matrix": matrix, "readout": adamw, "norm": adamw}


def schedule(train: TrainSettings, step: int, done: float) -> float:
    """The rates' factor for a step, counted from 0, when the share `done` of the run is over: up, flat, down."""
    warmup = (step + 1) / max(1, train.warmup_steps)
    decay = (1 - done) / train.decay_share if train.decay_share else 1
    return min(1, warmup, decay)
