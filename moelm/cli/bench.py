from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from moelm.cli.options import PRESET_HELP, AsJson, Device, Dtype, Overrides
from moelm.cli.output import print_json, print_table, say
from moelm.errors import MoelmError

if TYPE_CHECKING:
    from moelm.data.store import TokenData

COLUMNS = {
    **{
        "milliseconds": ("ms", "{:,.1f}"),
        "tokens_per_second": ("tokens/s", "{:,.0f}"),
        "tflops": ("TFLOP/s", "{:.3g}"),
    },
    **{"peak_gib": ("peak GiB", "{:.2f}"), "first_call_seconds": ("first call, s", "{:.1f}")},
    **{"speedup": ("moelm's speed-up", "{:.2f}x"), "steps": ("steps", "{:,}"), "loss": ("held-out loss", "{:.4f}")},
    **{"seconds": ("seconds", "{:.1f}"), "compile_seconds": ("compiling, s", "{:.0f}")},
}


def bench(
    job: Annotated[
        Literal["layer", "train", "time-to-loss", "decode"],
        Argument(help="One MoE layer, the training step, whole runs to the peer's loss, or generation."),
    ],
    preset: Annotated[
        str | None, Argument(metavar="[PRESET]", help=f"{PRESET_HELP} By default nano, or small on a GPU.")
    ] = None,
    overrides: Overrides = None,
    data: Annotated[str, Option(metavar="DIR_OR_SOURCE", help="The text to train on.")] = "python",
    rounds: Annotated[int, Option(metavar="N", min=1, help="Turns of about a second that each contender gets.")] = 7,
    tokens: Annotated[
        int | None, Option(metavar="N", min=1, help="The peer's budget in time-to-loss; new tokens per row in decode.")
    ] = None,
    rates: Annotated[
        list[float] | None, Option("--rate", metavar="LR", help="The peer's rates in time-to-loss.")
    ] = None,
    plot: Annotated[Path | None, Option(metavar="FILE.svg", help="Draw time-to-loss's curves in a new file.")] = None,
    batch: Annotated[int, Option(metavar="N", min=1, help="Rows in decode.")] = 1,
    full_context: Annotated[bool, Option("--full-context", help="Decode the context's last tokens.")] = False,
    device: Device = "auto",
    dtype: Dtype = "auto",
    as_json: AsJson = False,
) -> None:
    """Check moelm's results, then time it beside its dense twin, compiled plain PyTorch and transformers."""
    import torch

    from moelm.bench import decode, layer, time_to_loss, timing, train
    from moelm.config import load_settings
    from moelm.hardware import DTYPE_NAMES, choose_device, choose_dtype, keep_freed_memory, processor

    if plot and plot.exists():
        raise MoelmError(f"{plot} already exists; choose another name, or delete it")
    hardware = choose_device(device)
    precision, on_gpu = choose_dtype(dtype, hardware, training=job != "decode"), hardware.type == "cuda"
    if preset and "=" in preset:
        overrides, preset = [preset, *(overrides or ())], None
    preset = preset or ("nano" if not on_gpu else "tiny" if job == "time-to-loss" else "small")
    # Dropless, as the peers are: dropped assignments would be work that only moelm is spared.
    settings = load_settings(preset, overrides or (), defaults={"moe.capacity_factor": None})
    setting = timing.Bench(settings, hardware, precision, rounds, say)
    keep_freed_memory()  # As `moelm train` does. The peers gain from it too.
    if job == "layer":
        result = layer.bench_layer(setting)
    elif job == "decode":
        result = decode.bench_decode(setting, batch, tokens or 128, full_context)
    else:
        with token_data(data, settings.model.vocab_size) as text:
            if job == "train":
                result = train.bench_train(setting, text)
            else:
                budget = tokens or (40_000_000 if on_gpu else 2_500_000)
                result = time_to_loss.bench_time_to_loss(setting, text, budget, rates or (0.001, 0.002, 0.004))
    about = {
        "preset": preset,
        "hardware": processor(hardware),
        "dtype": DTYPE_NAMES[precision],
        "torch": torch.__version__,
    }
    (print_json if as_json else show)({"job": job, **about, **result})
    if plot and job == "time-to-loss":
        from vl_convert import vegalite_to_svg

        plot.write_text(vegalite_to_svg(time_to_loss.loss_chart(result)), encoding="utf-8")


@contextmanager
def token_data(source: str, vocab_size: int) -> Iterator["TokenData"]:
    from moelm.data.prepare import prepare
    from moelm.data.sources import Reader
    from moelm.data.store import TokenData, holds_tokens

    with TemporaryDirectory(ignore_cleanup_errors=True) as scratch:
        say(f"reading {source}")
        yield (
            TokenData(Path(source))
            if holds_tokens(source)
            else prepare(Reader([source]), Path(scratch, "tokens"), vocab_size)
        )


def show(result: dict[str, Any]) -> None:
    print("{job} {preset}: {hardware}; {dtype}; torch {torch}".format(**result))
    if "check" in result:
        print("Backend: {backend}. Check: {check}.".format(**result))
    rows = [row for row in result["results"] if "failed" not in row]
    columns = {key: column for key, column in COLUMNS.items() if key in rows[0]}
    print_table(
        ["", *(heading for heading, _ in columns.values())],
        [(row["name"], *(form.format(row[key]) for key, (_, form) in columns.items())) for row in rows],
    )
    for row in result["results"]:
        if "failed" in row:
            say(f"{row['name']} did not run: {row['failed']}")
    if "peer_loss" in result:
        reached = "reaches it {speedup:.2f}x sooner: {recipe_gain:.2f}x fewer steps, each {step_gain:.2f}x as fast"
        outcome = reached.format(**result) if result["speedup"] else "did not reach it"
        print(f"The peer ends at {result['peer_loss']:.4f}. moelm {outcome}.")
        if not result["bracketed"]:
            print("The peer's best rate is at the edge of those tried; give others with --rate.")
