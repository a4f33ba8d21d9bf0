"""Changing a model's number of experts. Each operation gives new settings and weights, and leaves the model alone."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from moelm.ablation import ablation
from moelm.config import Settings, override
from moelm.data.documents import Tokenized
from moelm.data.tokenizer import Tokenizer
from moelm.errors import MoelmError
from moelm.evaluate import evaluate, recorded
from moelm.model import Transformer
from moelm.progress import Progress, quiet

Result = tuple[Settings, dict[str, Tensor]]
PER_EXPERT = ("router", "gate_up", "down", "selection_bias")
SPREAD = 0.1  # The difference between an expert's copies, relative to its weights.
MARGIN = 4.0  # How far a token's preference between copies outweighs that between its chosen experts.


def upcycle(
    model: Transformer, n_experts: int, top_k: int | None, documents: Sequence[Tokenized], tokenizer: Tokenizer
) -> Result:
    """Copies of the dense MLP under a random router. Weights that add up to 1 leave the outputs as they were.

    The router is blind to what all tokens of `documents` have in common, which would send them all one way.
    """
    top_k = 2 if top_k is None else top_k
    if (found := model.settings.moe.n_experts) > 1:
        raise MoelmError(f"upcycle takes a dense model, and this one has {found} experts; use grow")
    if top_k == 1:
        raise MoelmError("upcycle needs --top-k 2 or more: a top-1 weight stays raw, which would change the outputs")
    settings = _resized(model, n_experts, top_k, {"moe.renormalize": None, "moe.router": "learned"})
    generator, inputs = torch.Generator().manual_seed(0), _router_inputs(model, documents, tokenizer)

    def change(layer: int, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        copies = {name: tensor.repeat_interleave(n_experts, 0) for name, tensor in tensors.items()}
        router = _off_mean(torch.randn(n_experts, settings.model.d_model, generator=generator), inputs[layer])
        return copies | {"router": router / (inputs[layer] @ router.T).std(0)[:, None].clamp(min=1e-6)}

    return settings, _changed(model, change)


def grow(
    model: Transformer, n_experts: int, top_k: int | None, documents: Sequence[Tokenized], tokenizer: Tokenizer
) -> Result:
    """Copies of each expert.

    If top_k grows in step, a token takes all copies of its experts, in equal parts, and the outputs stay as they
    were. Otherwise the tokens are divided between the copies, by where they lie among those of `documents`.
    """
    moe = model.settings.moe
    if moe.n_experts == 1:
        raise MoelmError("this model is dense; use upcycle")
    if n_experts <= moe.n_experts or n_experts % moe.n_experts:
        raise MoelmError(f"--experts must be a larger multiple of the model's {moe.n_experts}, not {n_experts}")
    copies, top_k = n_experts // moe.n_experts, moe.top_k if top_k is None else top_k
    settings, together = _resized(model, n_experts, top_k), top_k == copies * moe.top_k
    inputs = [] if together else _router_inputs(model, documents, tokenizer)
    generator = torch.Generator().manual_seed(0)

    def change(layer: int, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        grown = {name: tensor.repeat_interleave(copies, 0) for name, tensor in tensors.items()}
        if not together:
            offsets = _dividers(inputs[layer], tensors["router"], copies, moe.top_k)
            return grown | {"router": grown["router"] + offsets.repeat(moe.n_experts, 1)}
        # Equal copies that are chosen together would learn alike for ever. These differences cancel in their sum.
        noise = torch.randn(moe.n_experts, copies, *tensors["down"].shape[1:], generator=generator)
        grown["down"] += (noise - noise.mean(1, keepdim=True)).flatten(0, 1) * SPREAD * tensors["down"].std()
        if moe.scoring == "sigmoid" and not moe.renormalizes:  # Each copy keeps the whole weight.
            grown["down"] /= copies
        if moe.balance == "bias" and moe.scoring == "softmax":  # Each copy has a part of the probability.
            grown["selection_bias"] /= copies
        return grown

    return settings, _changed(model, change)


def prune(
    model: Transformer,
    n_experts: int,
    top_k: int | None,
    documents: Sequence[Tokenized],
    tokenizer: Tokenizer,
    progress: Progress = quiet,
) -> Result:
    """Each layer keeps the experts whose absence raises the loss on `documents` most."""
    moe = model.settings.moe
    if not 1 <= n_experts < moe.n_experts:
        raise MoelmError(f"--experts must be from 1 to {moe.n_experts - 1} to prune {moe.n_experts}, not {n_experts}")
    if moe.top_k == moe.n_experts:
        raise MoelmError("every token uses every expert of this model, so none can be tried switched off")
    settings = _resized(model, n_experts, min(moe.top_k, n_experts) if top_k is None else top_k)
    layers = ablation(model, documents, tokenizer, progress)

    def change(layer: int, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        costs = torch.tensor([expert["loss"] for expert in layers[layer]["experts"]])
        return {name: tensor[costs.topk(n_experts).indices.sort().values] for name, tensor in tensors.items()}

    return settings, _changed(model, change)


def _resized(model: Transformer, n_experts: int, top_k: int, more: dict[str, Any] | None = None) -> Settings:
    moe = model.settings.moe
    if moe.router == "hash" and moe.n_experts > 1:
        raise MoelmError("hash routing depends on the number of experts, so that cannot be changed")
    # Raw weights stay raw as top_k grows; renormalised ones stay so, unless one choice is left.
    values = {"moe.n_experts": n_experts, "moe.top_k": top_k, "moe.renormalize": None if moe.renormalizes else False}
    return override(model.settings, values | (more or {}))


def _changed(model: Transformer, change: Callable[[int, dict[str, Tensor]], dict[str, Tensor]]) -> dict[str, Tensor]:
    """The model's weights, with each layer's per-expert tensors put through `change` on the CPU."""
    weights = {name: tensor.cpu() for name, tensor in model.state_dict().items()}
    for layer in range(len(model.blocks)):
        prefix = f"blocks.{layer}.moe."
        tensors = {name: weights[prefix + name] for name in PER_EXPERT if prefix + name in weights}
        weights |= {prefix + name: tensor for name, tensor in change(layer, tensors).items()}
    return weights


def _router_inputs(model: Transformer, documents: Sequence[Tokenized], tokenizer: Tokenizer) -> list[Tensor]:
    """[T, D] for each layer."""
    with recorded(model.moe_layers, lambda x, mask, *_: x[mask].cpu()) as inputs:
        evaluate(model, documents, tokenizer)
    return [torch.cat(parts).float() for parts in inputs]


def _off_mean(rows: Tensor, x: Tensor) -> Tensor:
    """The rows without their part along the mean of x."""
    mean = torch.nn.functional.normalize(x.mean(0), dim=0)
    return rows - (rows @ mean)[:, None] * mean


def _dividers(x: Tensor, router: Tensor, copies: int, top_k: int) -> Tensor:
    """[copies, D] What to add to the router's row of each copy, the same for every expert.

    All experts' best copies then gain the same score, so a token keeps its experts and weights, unless it lies so near
    a border that a second copy of one beats another. The borders cut the main axes of x through its mean.
    """
    centred = _off_mean(x, x)
    variances, axes = torch.linalg.eigh(centred.T @ centred / len(x))
    if copies >= min(centred.shape):
        raise MoelmError(f"{len(x)} tokens of width {x.shape[1]} are too few to divide among {copies} copies")
    directions = (axes[:, -copies:] / variances[-copies:].sqrt()).T
    best = (x @ router.float().T).topk(max(2, top_k)).values
    return (directions - directions.mean(0)) * MARGIN * (best[:, 0] - best[:, -1]).mean()
