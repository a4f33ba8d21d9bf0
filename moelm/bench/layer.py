"""One MoE layer with its router, forward and backward, on normal inputs."""

from collections.abc import Callable, Mapping
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from moelm.bench.peer import mixtral
from moelm.bench.plain import PlainBlock, Stack
from moelm.bench.timing import TRANSFORMERS, Bench, Work, dense_twin, race, require_close, seeded
from moelm.bench.train import STACKS
from moelm.config import measure, override
from moelm.model import Transformer
from moelm.moe.check import TOLERANCE


def bench_layer(bench: Bench, stacks: Mapping[str, Stack] = STACKS) -> dict[str, Any]:
    """Every contender has its weights in the products' dtype."""
    settings, dtype = override(bench.settings, {"model.n_layers": 1}), bench.dtype
    with seeded(bench.device):
        model, twin = Transformer(settings).to(dtype), Transformer(dense_twin(settings)).to(dtype)
        x, dy = torch.randn(2, settings.train.tokens_per_step, settings.model.d_model, dtype=dtype)
    x.requires_grad_()
    layer = model.moe_layers[0]

    def results(forward: Callable[[Tensor], Any], owner: nn.Module) -> tuple[Tensor, ...]:
        y = forward(x)[0]
        return y, *torch.autograd.grad(y, [x, *owner.parameters()], dy, materialize_grads=True)

    def build(forward: Callable[[Tensor], Any], owner: nn.Module, compile_it: bool = True) -> Work:
        return partial(
            results, torch.compile(forward, dynamic=False, disable=not (compile_it and bench.compiled)), owner
        )

    def theirs(experts: str, compile_it: bool) -> Work:
        peer = mixtral(model, dtype, experts).model.layers[0].mlp
        return build(lambda x: peer(x[None]), peer, compile_it)

    bench.announce("checking the output and gradients against the loop")
    loop = deepcopy(layer)
    loop.backend = "loop"
    names = ["the output", *(f"the gradient of {name}" for name in ("the input", *dict(layer.named_parameters())))]
    checks = zip(names, results(layer, layer), results(loop, loop), strict=True)
    error = max(require_close(*check, TOLERANCE[dtype]) for check in checks)

    own = {"moelm": partial(build, layer, layer), "dense twin": partial(build, twin.moe_layers[0], twin.moe_layers[0])}
    peers = {
        name: partial(build, PlainBlock(model.blocks[0], stack, dtype).experts, layer) for name, stack in stacks.items()
    }
    peers |= {name: partial(theirs, *setup) for name, setup in TRANSFORMERS.items() if bench.compiled or not setup[1]}
    return {
        "backend": layer.choose_backend(bench.device, dtype).name,
        "check": f"output and gradients are within {error:.0e} of the loop's",
        "results": race(bench, own, peers, len(x), measure(settings).expert_flops_per_token),
    }
