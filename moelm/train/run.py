"""Starting or resuming a run: bringing its settings, data and weights together, or refusing to."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

import torch

from moelm.checkpoint import OPTIMIZER, Checkpoint, step_folders
from moelm.config import Settings, check_layout, override, stated_values
from moelm.data.prepare import prepare
from moelm.data.sources import Reader
from moelm.data.store import TokenData, holds_tokens
from moelm.errors import MoelmError
from moelm.hardware import DTYPE_NAMES, choose_dtype, keep_freed_memory, processor
from moelm.model import Transformer
from moelm.parallel import Spread, World, fill
from moelm.progress import Progress, quiet
from moelm.storage import discard
from moelm.train.folder import PREPARED, claim
from moelm.train.inherit import resumed_settings, starting_settings
from moelm.train.plan import last_step, micro_batch_size, padded_vocabulary, plan
from moelm.train.recipe import RATE_SETTINGS, Start, initial_weights, learning_rates
from moelm.train.step import TrainStep
from moelm.train.trainer import Trainer


@contextmanager
def open_run(
    preset: str,
    data: Sequence[str | Path],
    out: str | Path,
    overrides: Sequence[str] = (),
    *,
    init: str | Path | Checkpoint | None = None,
    resume: bool = False,
    text_fields: Sequence[str] = (),
    encoding: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    progress: Progress = quiet,
) -> Iterator[Trainer]:
    """The trainer of the run in `out`, which is locked meanwhile. The arguments are those of `moelm train`."""
    out, origin = Path(out), Checkpoint(init) if isinstance(init, str | Path) else init
    settings = starting_settings(preset, overrides, origin)

    with World.joined(device) as world, ExitStack() as stack:
        check_layout(settings, world.size)
        world.first(lambda: stack.enter_context(claim(out, resume)))
        last = Checkpoint(out) if step_folders(out) else None
        if last:
            settings = resumed_settings(last, settings, list(stated_values(preset, overrides)), world.size)
            if dtype == "auto" and last.training["hardware"] == processor(world.device):
                dtype = last.training["dtype"]
        precision, start = choose_dtype(dtype, world.device, training=True), last or origin
        if not settings.train.micro_batch_size:
            micro_batch_size(settings, world, precision)  # A model too large is refused before any text is read.

        if len(data) == 1 and holds_tokens(data[0]):
            tokens = TokenData(Path(data[0]))
        else:
            world.first(lambda: _prepare(Reader(data, text_fields, encoding), out, settings, start, progress))
            tokens = TokenData(out / PREPARED)
        if start:
            tokens.adopt_tokenizer(start.tokenizer(), start.folder)
        if last and last.training["data"] != tokens.fingerprint:
            raise MoelmError(f"cannot resume {out}: it was trained on other data; use --init for a new run from it")
        vocab_size = start.settings.model.vocab_size if start else padded_vocabulary(tokens.tokenizer.size)
        settings = override(settings, {"model.vocab_size": vocab_size})
        micro = settings.train.micro_batch_size or micro_batch_size(settings, world, precision)
        settings = plan(override(settings, {"train.micro_batch_size": micro}), tokens.n_tokens("train"), world.device)
        beginning: Start = "imported" if origin and origin.origin else "trained" if origin else "new"
        rates = learning_rates(settings, beginning, last_step(settings, tokens.n_tokens("train")))
        settings = override(settings, {f"train.{RATE_SETTINGS[kind]}": rate for kind, rate in rates.items()})
        yield Trainer(
            _train_step(settings, world, precision, start, last), tokens, out, last, start.origin if start else None
        )


def _train_step(
    settings: Settings, world: World, dtype: torch.dtype, start: Checkpoint | None, last: Checkpoint | None
) -> TrainStep:
    """Tensors come one at a time and each rank keeps its part, so none has to hold the whole model."""
    if world.device.type == "cpu":
        keep_freed_memory()
    spread = Spread(Transformer.empty(settings), world)
    weights = spread.model.state_dict()
    for name, values in start.weights() if start else initial_weights(settings, world.device):
        fill(weights[name], values)
    step = TrainStep(spread.model, dtype, spread)
    if last:
        for name, values in last.tensors(OPTIMIZER, step.optimizer.state):
            fill(step.optimizer.state[name], values)
        if last.training["dtype"] != DTYPE_NAMES[dtype]:
            step.optimizer.reset_loss_scale()
    return step


def _prepare(reader: Reader, out: Path, settings: Settings, start: Checkpoint | None, progress: Progress) -> None:
    """The sources as tokens inside the run folder. A resumed run keeps those that it began with."""
    folder = out / PREPARED
    if step_folders(out):
        if not holds_tokens(folder):
            raise MoelmError(f"cannot resume {out} from text: give --data the prepared folder that it was trained on")
        manifest = TokenData(folder).manifest
        if manifest["reading"] != reader.digest():
            began = ", ".join(manifest["sources"])
            raise MoelmError(
                f"cannot resume {out}: this is other data than {began} as it was read; --data {folder} has that"
            )
        return
    if holds_tokens(folder):
        discard(folder)
    prepare(
        reader, folder, None if start else settings.model.vocab_size, start.tokenizer() if start else None, progress
    )
