"""The whole training step on real text: forward, backward, clipping and the optimizer."""

from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

import torch

from moelm.bench.peer import mixtral
from moelm.bench.timing import PEERS, Work, dense_twin, race, require_close
from moelm.config import Settings, measure, override
from moelm.data.store import TokenData
from moelm.errors import MoelmError
from moelm.model import Transformer
from moelm.train.plan import micro_batch_size
from moelm.train.recipe import new_model
from moelm.train.step import TrainStep

LR_FACTOR = 0.25  # There is no warm-up here, so the rates stay low.


def bench_train(
    settings: Settings,
    data: TokenData,
    device: torch.device,
    dtype: torch.dtype,
    rounds: int,
    announce: Callable[[str], None],
) -> dict[str, Any]:
    """All see the same batches with a learning router, and all but the row that says so use AdamW."""
    if data.tokenizer.size > settings.model.vocab_size:
        raise MoelmError(f"the data has {data.tokenizer.size} tokens in its vocabulary; raise model.vocab_size")
    train = settings.train
    compiled = train.compile is not False
    micro = train.micro_batch_size or micro_batch_size(settings, device, dtype)
    settings = override(
        settings, {"train.compile": compiled, "train.micro_batch_size": micro, "train.optimizer": "adamw"}
    )
    batches = data.batches(train.batch_size, train.seq_len, train.seed)

    def ours(settings: Settings) -> Work:
        step, steps = TrainStep(new_model(settings, device), dtype), count()
        if step.compile_fault:
            raise MoelmError(f"torch.compile does not work here ({step.compile_fault}); pass train.compile=false")
        return lambda: step(batches[next(steps)], LR_FACTOR)

    def theirs(experts: str, compile_it: bool) -> Work:
        peer, steps = mixtral(new_model(settings, device), dtype, experts).train(), count()
        if compile_it:
            for layer in peer.model.layers:
                layer.compile(dynamic=False)
            peer.loss_function = torch.compile(peer.loss_function, dynamic=False)
        optimizer = torch.optim.AdamW(peer.parameters(), 5e-4, fused=True)

        def step() -> None:
            for tokens in torch.from_numpy(batches[next(steps)][:, :-1]).to(device).split(micro):
                # Collecting the router's logits breaks the compiled graph, so that peer is spared the balance loss.
                peer(tokens, labels=tokens, output_router_logits=not compile_it).loss.backward()
            torch.nn.utils.clip_grad_norm_(peer.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()

        return step

    announce("checking the logits against transformers'")
    error, backend = _check(settings, torch.from_numpy(batches[0][:1, :64]).to(device), dtype)
    contenders = {
        "moelm": partial(ours, settings),
        "moelm, Muon": partial(ours, override(settings, {"train.optimizer": "muon"})),
        "dense twin": partial(ours, dense_twin(settings)),
    }
    contenders |= {name: partial(theirs, *setup) for name, setup in PEERS.items() if compiled or not setup[1]}
    return {
        "backend": backend,
        "check": f"fp32 logits are within {error:.0e} of transformers'",
        "results": race(contenders, device, train.tokens_per_step, measure(settings).flops_per_token, rounds, announce),
    }


@torch.no_grad()
def _check(settings: Settings, tokens: torch.Tensor, dtype: torch.dtype) -> tuple[float, str]:
    """On weights with no zeros among them. In fp32, since 16 bits would tip near-ties in the routers."""
    with tokens.device, torch.random.fork_rng(devices=[tokens.device] * tokens.is_cuda):
        torch.manual_seed(settings.train.seed)
        model = Transformer(settings).eval()
    expected = mixtral(model, torch.float32, "eager").eval()(tokens).logits
    backend = model.moe_layers[0].choose_backend(tokens.device, dtype).name
    return require_close("the model's logits", model(tokens)[0], expected, 1e-3), backend
