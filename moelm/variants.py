"""Which MoE layers make sense. The layer and the settings both ask here, and the settings must do without torch."""

from typing import Any, Literal, get_args

from moelm.errors import MoelmError, suggest

BackendName = Literal["auto", "triton", "portable", "loop"]
RouterName = Literal["learned", "hash"]
Scoring = Literal["softmax", "sigmoid"]
Overflow = Literal["drop", "backup"]
Balance = Literal["loss", "bias"]
Activation = Literal["swiglu", "gelu"]
CHOICES = {
    "backend": BackendName,
    "router": RouterName,
    "scoring": Scoring,
    "overflow": Overflow,
    "balance": Balance,
    "activation": Activation,
}
MAX_EXPERTS = 1024


def check_variant(options: dict[str, Any], prefix: str = "") -> None:
    """Refuses the layer's options, named as in `MoE`, if they cannot work together. Messages put `prefix` on names."""
    for name, choices in CHOICES.items():
        if options[name] not in get_args(choices):
            raise MoelmError(
                f"unknown {prefix}{name} {options[name]!r}; {suggest(str(options[name]), get_args(choices))}"
            )
    n_experts, top_k, hashing = options["n_experts"], options["top_k"], options["router"] == "hash"
    backup, bias = options["overflow"] == "backup", options["balance"] == "bias"
    refusals = {
        f"@n_experts ({n_experts}) cannot exceed {MAX_EXPERTS}": n_experts > MAX_EXPERTS,
        f"@top_k ({top_k}) cannot exceed @n_experts ({n_experts})": top_k > n_experts,
        "@renormalize with @top_k=1 makes every weight 1, so the router could not learn": (
            options["renormalize"] and top_k == 1 < n_experts and not hashing
        ),
        "@overflow=backup needs a @capacity_factor: without one, nothing overflows": (
            backup and options["capacity_factor"] is None
        ),
        "@overflow=backup needs @top_k below @n_experts: no expert is left as a backup": backup and top_k == n_experts,
        "@balance=bias needs @top_k below @n_experts: every expert is chosen anyway": bias and top_k == n_experts,
        "@router=hash has no scores, so @scoring, @noise, @balance=bias and raw weights do not apply": hashing
        and (options["scoring"] != "softmax" or options["noise"] or bias or options["renormalize"] is False),
        "a single expert has no router, so @scoring and @noise do not apply": (
            n_experts == 1 and (options["scoring"] != "softmax" or options["noise"])
        ),
    }
    for reason, holds in refusals.items():
        if holds:
            raise MoelmError(reason.replace("@", prefix))


def renormalizes(renormalize: bool | None, top_k: int, router: object) -> bool:
    """Whether a token's weights are scaled to add up to 1. By default they are, unless that would stop learning."""
    return top_k > 1 or router == "hash" if renormalize is None else renormalize
