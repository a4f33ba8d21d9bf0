from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from moelm.cli.options import PRESET_HELP, AsJson, Overrides
from moelm.cli.output import print_json


def inspect(
    source: Annotated[str, Argument(metavar="PRESET_OR_CHECKPOINT", help=f"A checkpoint, or {PRESET_HELP}")],
    overrides: Overrides = None,
    gpus: Annotated[int, Option(metavar="N", min=1, help="Plan a run on this many GPUs.")] = 1,
    as_json: AsJson = False,
) -> None:
    """Count a model's parameters, FLOPs and memory, without building it."""
    from moelm.config import PRESETS, lay_out, load_settings, measure
    from moelm.convert import read_settings

    launch = {"train.micro_batch_size": None, "parallel.experts": 1, "parallel.shard": False}  # Not the model's own.
    stored = source not in PRESETS and (Path(source).is_dir() or ("/" in source and not source.endswith(".toml")))
    settings = load_settings(
        read_settings(source) if stored else source, overrides or (), inherited=launch if stored else {}
    )
    size, layout, model, moe = measure(settings), lay_out(settings, gpus), settings.model, settings.moe
    if as_json:
        print_json(size._asdict() | {"per_rank": layout._asdict(), "settings": settings.model_dump()})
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
        "training, per GPU": f"{_bytes(layout.weight_bytes)} of weights, as much in gradients, "
        f"{_bytes(layout.optimizer_bytes)} for the optimizer",
    }
    if layout.all_to_all_bytes:
        lines["all-to-all per GPU"] = f"{_bytes(layout.all_to_all_bytes)} sent per step, in 16 bits"
    for name, value in lines.items():
        print(f"{name:<19}{value}")


def _bytes(number: int) -> str:
    return f"{number / 2**30:,.1f} GiB" if number >= 2**30 else f"{number / 2**20:,.1f} MiB"


def short(number: int) -> str:
    """46.7B for 46,702,792,704."""
    unit, suffix = next((pair for pair in ((1e9, "B"), (1e6, "M")) if number >= pair[0]), (1e3, "k"))
    return f"{number / unit:,.1f}{suffix}"
