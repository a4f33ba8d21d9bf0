"""The figures in words."""

from collections.abc import Mapping, Sequence
from statistics import mean
from typing import Any

from moelm.config import Settings

TOKENS_PER_EXPERT = 50  # Expected of each, before an idle or a busy one means anything.
MOST_DROPPED = 0.02


def health(
    layers: Sequence[Mapping[str, Any]], n_tokens: int, settings: Settings, record: Mapping[str, Any]
) -> list[str]:
    """`record` is the checkpoint's line of the training log, if it has one."""
    moe = settings.moe
    if moe.top_k == moe.n_experts:
        return ["Every token goes to every expert of this model, so nothing can collapse or be dropped."]
    remedy = (
        "Hash routing cannot balance itself; use a learned router"
        if moe.router == "hash"
        else f"Train with moe.bias_rate above {moe.bias_rate:g}"
        if moe.balance == "bias"
        else f"Train with moe.aux_loss_weight above {moe.balance_weight:g}"
    )
    enough = TOKENS_PER_EXPERT * moe.n_experts // moe.top_k
    if n_tokens < enough:
        sentences = [f"{n_tokens:,} tokens are too few to judge the balance; analyze a source of {enough:,} or more."]
    else:
        sentences = [_balance(layers, moe.top_k, remedy), _dead(layers)]
    if (dropped := record.get("dropped_share")) is not None:
        advice = f" Raise moe.capacity_factor. {remedy}, too." if dropped > MOST_DROPPED else ""
        sentences.append(f"Training dropped {dropped:.1%} of assignments in its last steps.{advice}")
    explained = [figures["token_explained"] for figures in layers]
    if n_tokens >= enough and None not in explained and len(layers) > 1:
        sentences.append(
            f"The token id alone explains {explained[0]:.0%} of the routing in the first layer, "
            f"and {mean(explained[1:]):.0%} in the others."
        )
    return sentences


def _balance(layers: Sequence[Mapping[str, Any]], top_k: int, remedy: str) -> str:
    def collapsed(load: Sequence[float]) -> bool:
        """Nearly all the work falls to half of the experts, or to a single set of them."""
        return sum(sorted(load)[-max(top_k, len(load) // 2) :]) > 0.95

    worst = max(range(len(layers)), key=lambda layer: layers[layer]["imbalance"])
    busiest = f"the busiest expert, in layer {worst}, takes {layers[worst]['imbalance']:.1f} times an even share"
    unlike = f"{remedy}, unless this text is narrower than the training text."
    if broken := [str(layer) for layer, figures in enumerate(layers) if collapsed(figures["load"])]:
        return f"Routing has collapsed in layer{'s' * (len(broken) > 1)} {', '.join(broken)}: {busiest}. {unlike}"
    if layers[worst]["imbalance"] > 2 * layers[worst]["imbalance_chance"]:
        return f"The load is uneven, though no layer has collapsed: {busiest}. {unlike}"
    return f"No layer has collapsed: {busiest}."


def _dead(layers: Sequence[Mapping[str, Any]]) -> str:
    dead = [f"{layer}:{expert}" for layer, figures in enumerate(layers) for expert in figures["dead_experts"]]
    if not dead:
        return "Every expert is in use."
    listed = ", ".join(dead[:8]) + ", ..." * (len(dead) > 8)
    return f"Dead experts, which got no token: {len(dead)} ({listed}). `moelm experts prune` removes the least useful."
