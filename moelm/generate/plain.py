"""The decoding step and the draw in plain PyTorch. They serve every model and device, and specify the faster ones."""

import torch
from torch import Tensor

from moelm.evaluate import Steering
from moelm.generate.sampling import pick
from moelm.generate.state import State
from moelm.model import Transformer


def plain_step(model: Transformer, steering: Steering, state: State, tokens: Tensor, record: Tensor) -> None:
    hidden, routings = model.hidden_states(tokens[:, None], None, state.cache, state.positions, steering)
    state.logits.copy_(model.logits(hidden[:, 0])[:, : state.logits.shape[1]])
    record[:, 0] = torch.stack([routing.experts for routing in routings], 1)
    record[:, 1] = torch.stack([routing.weights for routing in routings], 1)


def plain_draw(state: State, narrowed: Tensor, scale: float, draws: Tensor, results: Tensor) -> Tensor:
    tokens = pick(narrowed, scale, draws)
    results.copy_(torch.cat([tokens[:, None], state.logits.log_softmax(-1).gather(1, tokens[:, None])], 1))
    state.positions.add_(1).clamp_(max=state.length - 1)
    return tokens
