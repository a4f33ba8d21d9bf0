from pathlib import Path
from typing import Annotated

from typer import Argument

from moelm.cli.options import PRESET_HELP, AsJson, Overrides
from moelm.cli.output import print_json


def inspect(
    source: Annotated[str, Argument(metavar="PRESET_OR_CHECKPOINT", help=f"A checkpoint, or {PRESET_HELP}")],
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Count a model's parameters and FLOPs, without building it."""
    from moelm.checkpoint import Checkpoint
    from moelm.config import PRESETS, load_settings, measure

    stored = source not in PRESETS and Path(source).is_dir()
    settings = load_settings(Checkpoint(source).settings if stored else source, overrides or ())
    size, model, moe = measure(settings), settings.model, settings.moe
    if as_json:
        print_json(size._asdict() | {"settings": settings.model_dump()})
        return
    lines = {
        "layers": f"{model.n_layers}, of width {model.d_model:,}",
        "heads": f"{model.n_heads}, with {model.n_kv_heads} for keys and values",
        "experts": f"{moe.n_experts} per layer, of width {moe.d_expert:,}; top-{moe.top_k}",
        "vocabulary": f"{model.vocab_size:,}",
        "context": f"{settings.context:,}",
        "total parameters": f"{short(size.total_parameters)} ({size.total_parameters:,})",
        "active parameters": f"{short(size.active_parameters)} ({size.active_parameters:,})",
        "FLOPs per token": f"{short(size.flops_per_token)} to train, {short(size.flops_per_token // 3)} forward",
    }
    for name, value in lines.items():
        print(f"{name:<19}{value}")


def short(number: int) -> str:
    """46.7B for 46,702,792,704."""
    unit, suffix = next((pair for pair in ((1e9, "B"), (1e6, "M")) if number >= pair[0]), (1e3, "k"))
    return f"{number / unit:,.1f}{suffix}"
