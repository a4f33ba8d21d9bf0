"""Starting or resuming a run: bringing its settings, data and weights together, or refusing to."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from moelm.checkpoint import OPTIMIZER, WEIGHTS, Checkpoint, step_folders
from moelm.config import Settings, differences, load_settings, override
from moelm.config.settings import ARCHITECTURE
from moelm.data.prepare import Progress, prepare, quiet
from moelm.data.sources import Reader
from moelm.data.store import TokenData, holds_tokens
from moelm.errors import MoelmError
from moelm.hardware import DTYPE_NAMES, choose_device, choose_dtype, processor
from moelm.storage import discard
from moelm.train.folder import PREPARED, claim
from moelm.train.plan import LENGTH, micro_batch_size, padded_vocabulary, plan
from moelm.train.recipe import new_model
from moelm.train.step import TrainStep
from moelm.train.trainer import Trainer

# What a resumed run cannot change: its weights, its optimizer's state or its place in the data depend on these.
FIXED = (*ARCHITECTURE, "train.batch_size", "train.seq_len", "train.seed", "train.optimizer")


@contextmanager
def open_run(
    preset: str,
    data: Sequence[str | Path],
    out: str | Path,
    overrides: Iterable[str] = (),
    *,
    init: str | Path | None = None,
    resume: bool = False,
    text_fields: Sequence[str] = (),
    encoding: str | None = None,
    device: str = "auto",
    dtype: str = "auto",
    progress: Progress = quiet,
) -> Iterator[Trainer]:
    """The trainer of the run in `out`, which is locked meanwhile. The arguments are those of `moelm train`."""
    out, origin = Path(out), Checkpoint(init) if init else None
    inherited = {key: origin.settings.flat()[key] for key in ARCHITECTURE} if origin else {}
    settings = load_settings(preset, overrides, inherited=inherited)
    if origin:
        _refuse_changes(origin.settings, settings, ARCHITECTURE, f"cannot start from {origin.folder}")
    hardware = choose_device(device)

    with claim(out, resume):
        last = Checkpoint(out) if step_folders(out) else None
        if last:
            settings = _resumed_settings(last, settings)
            if dtype == "auto" and last.training["hardware"] == processor(hardware):
                dtype = last.training["dtype"]
        precision = choose_dtype(dtype, hardware, training=True)
        if not settings.train.micro_batch_size:
            micro_batch_size(settings, hardware, precision)  # A model too large is refused before any text is read.

        start = last or origin
        if len(data) == 1 and holds_tokens(data[0]):
            tokens = TokenData(Path(data[0]))
        else:
            tokens = _prepared(Reader(data, text_fields, encoding), out, settings, start, progress)
        if start:
            tokens.require_tokenizer(start.tokenizer(), start.folder)
        if last and last.training["data"] != tokens.fingerprint:
            raise MoelmError(f"cannot resume {out}: it was trained on other data; use --init for a new run from it")
        vocab_size = start.settings.model.vocab_size if start else padded_vocabulary(tokens.tokenizer.size)
        settings = override(settings, {"model.vocab_size": vocab_size})
        settings = plan(settings, tokens.n_tokens("train"), hardware, precision)

        step = TrainStep(new_model(settings, hardware), precision)
        if start:
            start.restore(WEIGHTS, step.model.state_dict())
        if last:
            last.restore(OPTIMIZER, step.optimizer.state)
            if last.training["dtype"] != DTYPE_NAMES[precision]:
                step.optimizer.reset_loss_scale()
        yield Trainer(step, tokens, out, last)


def _prepared(reader: Reader, out: Path, settings: Settings, start: Checkpoint | None, progress: Progress) -> TokenData:
    """The sources as tokens inside the run folder. A resumed run keeps those that it began with."""
    folder = out / PREPARED
    if holds_tokens(folder):
        earlier = TokenData(folder)
        if not step_folders(out):
            discard(folder)
        elif earlier.manifest["sources"] == reader.sources:
            return earlier
        else:
            raise MoelmError(f"cannot resume {out}: its data was {', '.join(earlier.manifest['sources'])}")
    elif step_folders(out):
        raise MoelmError(f"cannot resume {out} from text: give --data the prepared folder that it was trained on")
    if start:
        return prepare(reader, folder, tokenizer=start.tokenizer(), progress=progress)
    return prepare(reader, folder, settings.model.vocab_size, progress=progress)


def _resumed_settings(last: Checkpoint, settings: Settings) -> Settings:
    """The new settings, with what they leave open decided as it was before."""
    if not last.training:
        raise MoelmError(f"{last.folder} has no state to resume from; use --init for a new run from it")
    _refuse_changes(last.settings, settings, FIXED, f"cannot resume {last.folder.parent}")
    old, new = last.settings.flat(), settings.flat()
    kept = [key for key in ("train.micro_batch_size", "train.compile") if new[key] is None]
    if all(new[key] is None for key in LENGTH):
        kept += LENGTH
    return override(settings, {key: old[key] for key in kept})


def _refuse_changes(old: Settings, new: Settings, keys: Sequence[str], refusal: str) -> None:
    if changes := [phrase for key, phrase in differences(old, new).items() if key in keys]:
        raise MoelmError(f"{refusal}: {', '.join(changes)}")
