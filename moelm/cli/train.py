from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from moelm.cli.evaluate import print_scores
from moelm.cli.options import PRESET_HELP, SOURCE_HELP, AsJson, Device, Dtype, Encoding, Overrides, TextFields
from moelm.cli.output import print_json, printable, progress_bar, say


def train(
    preset: Annotated[str, Argument(metavar="PRESET_OR_TOML", help=PRESET_HELP)],
    data: Annotated[
        list[str], Option(metavar="DIR_OR_SOURCE", help=f"A prepared folder, or any number of sources. {SOURCE_HELP}")
    ],
    out: Annotated[Path, Option(metavar="DIR", help="The run's folder.")],
    overrides: Overrides = None,
    init: Annotated[Path | None, Option(metavar="CHECKPOINT", help="Start from its shape and weights.")] = None,
    resume: Annotated[bool, Option("--resume", help="Continue the run in --out, if there is one.")] = False,
    tensorboard: Annotated[bool, Option("--tensorboard", help="Also log to tensorboard/ in the run's folder.")] = False,
    text_fields: TextFields = None,
    encoding: Encoding = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    as_json: AsJson = False,
) -> None:
    """Pretrain a model."""
    from contextlib import ExitStack

    from moelm.cli.monitor import follow
    from moelm.convert import open_checkpoint
    from moelm.train import open_run
    from moelm.train.folder import best_checkpoint

    with ExitStack() as stack:
        with progress_bar() as progress:
            run = open_run(
                preset, data, out, overrides or (), init=open_checkpoint(init) if init else None, resume=resume,
                text_fields=text_fields or (), encoding=encoding, device=device, dtype=dtype, progress=progress,
            )  # fmt: skip
            trainer = stack.enter_context(run)
        signal = follow(trainer, tensorboard)
    record, step = trainer.record, trainer.train_step
    if as_json:
        details = {"backend": step.backend.name, "compiled": step.compiled, "checkpoint": str(trainer.checkpoint)}
        print_json({"val_loss": None} | record | details)
    else:
        if "val_loss" in record:
            print_scores({key.removeprefix("val_"): value for key, value in record.items() if key.startswith("val_")})
        print(printable(f"Saved {trainer.checkpoint}"))
    if trainer.overfitted and (best := best_checkpoint(out)):
        loss = best.training["record"]["val_sample_loss"]
        say(
            f"this run has overfitted: after {trainer.passes:.1f} passes its held-out loss is "
            f"{record['val_sample_loss']:.4f}, and was {loss:.4f} at its best checkpoint, {best.folder}"
        )
    if signal:
        say(f"stopped at step {trainer.step:,}; `moelm train` with the same settings and --resume continues")
        raise Exit(128 + signal)
