"""One MoE layer with its router, forward and backward, on normal inputs."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from moelm.bench.peer import mixtral
from moelm.bench.timing import PEERS, Work, dense_twin, race, require_close
from moelm.config import Settings, measure, override
from moelm.model import Transformer
from moelm.moe import MoE
from moelm.moe.check import TOLERANCE


def bench_layer(
    settings: Settings, device: torch.device, dtype: torch.dtype, rounds: int, announce: Callable[[str], None]
) -> dict[str, Any]:
    """Every contender has its weights in `dtype`."""
    settings = override(settings, {"model.n_layers": 1})
    compiled, train = settings.train.compile is not False, settings.train
    with device, torch.random.fork_rng(devices=[device] * (device.type == "cuda")):
        torch.manual_seed(train.seed)
        model, twin = Transformer(settings), Transformer(dense_twin(settings))
        x, dy = torch.randn(2, train.batch_size, train.seq_len, settings.model.d_model, dtype=dtype)
    x.requires_grad_()
    peers = {name: mixtral(model, dtype, experts).model.layers[0].mlp for name, (experts, _) in PEERS.items()}
    layer = model.moe_layers[0].to(dtype)

    def results(module: nn.Module) -> tuple[Tensor, ...]:
        y = module(x)
        y = y[0] if isinstance(module, MoE) else y
        return y, *torch.autograd.grad(y, [x, *module.parameters()], dy, materialize_grads=True)

    def build(module: nn.Module, compile_it: bool) -> Work:
        if compile_it and compiled:
            module.compile(dynamic=False)
        return partial(results, module)

    announce("checking the output and gradients against the loop")
    loop = deepcopy(layer)
    loop.backend = "loop"
    names = ["the output", *(f"the gradient of {name}" for name in ("the input", *dict(layer.named_parameters())))]
    checks = zip(names, results(layer), results(loop), strict=True)
    error = max(require_close(*check, TOLERANCE[dtype]) for check in checks)

    contenders = {
        "moelm": partial(build, layer, True),
        "dense twin": partial(build, twin.moe_layers[0].to(dtype), True),
    }
    contenders |= {
        name: partial(build, peers[name], wants) for name, (_, wants) in PEERS.items() if compiled or not wants
    }
    flops = measure(settings).expert_flops_per_token
    return {
        "backend": layer.choose_backend(device, dtype).name,
        "check": f"output and gradients are within {error:.0e} of the loop's",
        "results": race(contenders, device, train.tokens_per_step, flops, rounds, announce),
    }
