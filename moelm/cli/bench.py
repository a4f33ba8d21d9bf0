from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any, Literal

from typer import Argument, Option

from moelm.cli.options import PRESET_HELP, AsJson, Device, Dtype, Overrides
from moelm.cli.output import print_json, print_table, say


def bench(
    job: Annotated[Literal["layer", "train"], Argument(help="One MoE layer, or the whole training step.")],
    preset: Annotated[
        str | None, Argument(metavar="[PRESET]", help=f"{PRESET_HELP} By default nano, or small on a GPU.")
    ] = None,
    overrides: Overrides = None,
    data: Annotated[str, Option(metavar="DIR_OR_SOURCE", help="The text that `train` trains on.")] = "python",
    rounds: Annotated[int, Option(metavar="N", min=1, help="Turns of about a second that each contender gets.")] = 7,
    device: Device = "auto",
    dtype: Dtype = "auto",
    as_json: AsJson = False,
) -> None:
    """Check moelm's results, then time it beside its dense twin and transformers' Mixtral."""
    import torch

    from moelm.bench.layer import bench_layer
    from moelm.bench.train import bench_train
    from moelm.config import load_settings
    from moelm.data.prepare import prepare
    from moelm.data.sources import Reader
    from moelm.data.store import TokenData, holds_tokens
    from moelm.hardware import DTYPE_NAMES, choose_device, choose_dtype, processor

    hardware = choose_device(device)
    precision = choose_dtype(dtype, hardware, training=True)
    if preset and "=" in preset:
        overrides = [preset, *(overrides or ())]
        preset = None
    preset = preset or ("small" if hardware.type == "cuda" else "nano")
    # Dropless, as transformers is: dropped assignments would be work that only moelm is spared.
    settings = load_settings(preset, overrides or (), inherited={"moe.capacity_factor": None})
    if job == "layer":
        result = bench_layer(settings, hardware, precision, rounds, say)
    else:
        with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
            say(f"reading {data}")
            if holds_tokens(data):
                tokens = TokenData(Path(data))
            else:
                tokens = prepare(Reader([data]), Path(scratch, "tokens"), settings.model.vocab_size)
            result = bench_train(settings, tokens, hardware, precision, rounds, say)
    setting = {
        "preset": preset,
        "hardware": processor(hardware),
        "dtype": DTYPE_NAMES[precision],
        "torch": torch.__version__,
    }
    (print_json if as_json else _show)({"job": job, **setting, **result})


def _show(result: dict[str, Any]) -> None:
    print("{job} {preset}: {hardware}; {dtype}; torch {torch}; {backend} backend\nCheck: {check}.".format(**result))
    formats = {"milliseconds": ",.1f", "tokens_per_second": ",.0f", "tflops": ".3g", "first_call_seconds": ".1f"}
    print_table(
        ["", "ms", "tokens/s", "TFLOP/s", "first call, s", "moelm's speed-up"],
        [
            (row["name"], *(format(row[key], spec) for key, spec in formats.items()), f"{row['speedup']:.2f}x")
            for row in result["results"]
            if "failed" not in row
        ],
    )
    for row in result["results"]:
        if "failed" in row:
            say(f"{row['name']} did not run: {row['failed']}")
