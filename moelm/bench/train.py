"""The whole training step on real text: forward, backward, clipping and the optimizer."""

from collections.abc import Callable, Mapping
from functools import partial
from itertools import count
from typing import Any

import torch

from moelm.bench.peer import mixtral
from moelm.bench.plain import Stack, grouped, plain_training
from moelm.bench.timing import TRANSFORMERS, Bench, Work, dense_twin, race, require_close, seeded
from moelm.config import Settings, measure, override
from moelm.data.store import TokenData
from moelm.errors import MoelmError
from moelm.model import Transformer
from moelm.parallel import World
from moelm.train.plan import micro_batch_size
from moelm.train.recipe import new_model
from moelm.train.step import TrainStep

LR_FACTOR, PEER_LR = 0.25, 5e-4  # There is no warm-up here, so the rates stay low.
STACKS: Mapping[str, Stack] = {"plain PyTorch, grouped_mm": grouped}


def bench_train(bench: Bench, data: TokenData, stacks: Mapping[str, Stack] = STACKS) -> dict[str, Any]:
    """All see the same batches with a learning router, and all but the row that says so use AdamW."""
    settings, device, dtype = (
        override(for_training(bench, data), {"train.optimizer": "adamw"}),
        bench.device,
        bench.dtype,
    )
    train = settings.train
    batches = data.batches(train.batch_size, train.seq_len, train.seed)

    def fed(step: Callable[..., None], rate: float) -> Work:
        steps = count()
        return lambda: step(batches[next(steps)], rate)

    def theirs(experts: str, compile_it: bool) -> Work:
        peer = mixtral(new_model(settings, device), dtype, experts).train()
        if compile_it:
            for layer in peer.model.layers:
                layer.compile(dynamic=False)
            peer.loss_function = torch.compile(peer.loss_function, dynamic=False)
        optimizer = torch.optim.AdamW(peer.parameters(), PEER_LR, fused=True)

        def step(batch: Any, rate: float) -> None:
            for tokens in torch.from_numpy(batch[:, :-1]).to(device).split(train.micro_batch_size):
                # Collecting the router's logits breaks the compiled graph, so that peer is spared the balance loss.
                peer(tokens, labels=tokens, output_router_logits=not compile_it, use_cache=False).loss.backward()
            torch.nn.utils.clip_grad_norm_(peer.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

        return fed(step, PEER_LR)

    def ours(settings: Settings) -> Work:
        return fed(our_step(settings, bench), LR_FACTOR)

    def plain(stack: Stack) -> Work:
        return fed(plain_training(new_model(settings, device), dtype, stack), PEER_LR)

    bench.announce("checking the logits against transformers'")
    error, backend = _check(settings, torch.from_numpy(batches[0][:1, :64]).to(device), dtype)
    own = {
        "moelm": partial(ours, settings),
        "moelm, Muon": partial(ours, override(settings, {"train.optimizer": "muon"})),
        "dense twin": partial(ours, dense_twin(settings)),
    }
    peers = {name: partial(plain, stack) for name, stack in stacks.items()}
    peers |= {name: partial(theirs, *setup) for name, setup in TRANSFORMERS.items() if train.compile or not setup[1]}
    return {
        "backend": backend,
        "check": f"fp32 logits are within {error:.0e} of transformers'",
        "results": race(bench, own, peers, train.tokens_per_step, measure(settings).flops_per_token),
    }


def for_training(bench: Bench, data: TokenData) -> Settings:
    """The benchmark's settings, compiled unless they say not, and with a micro-batch that all contenders share."""
    settings = bench.settings
    if data.tokenizer.size > settings.model.vocab_size:
        raise MoelmError(f"the data has {data.tokenizer.size} tokens in its vocabulary; raise model.vocab_size")
    micro = settings.train.micro_batch_size or micro_batch_size(settings, World(bench.device), bench.dtype)
    return override(settings, {"train.compile": bench.compiled, "train.micro_batch_size": micro})


def our_step(settings: Settings, bench: Bench) -> TrainStep:
    step = TrainStep(new_model(settings, bench.device), bench.dtype)
    if step.compile_fault:
        raise MoelmError(f"torch.compile does not work here ({step.compile_fault}); pass train.compile=false")
    return step


@torch.no_grad()
def _check(settings: Settings, tokens: torch.Tensor, dtype: torch.dtype) -> tuple[float, str]:
    """On weights with no zeros among them. In fp32, since 16 bits would tip near-ties in the routers."""
    with seeded(tokens.device):
        model = Transformer(settings).eval()
    expected = mixtral(model, torch.float32, "eager").eval()(tokens).logits
    backend = model.moe_layers[0].choose_backend(tokens.device, dtype).name
    return require_close("the model's logits", model(tokens)[0], expected, 1e-3), backend
