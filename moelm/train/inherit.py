"""The settings of a run that starts from a checkpoint or resumes: what carries over, and what cannot change."""

from collections.abc import Sequence

from moelm.checkpoint import Checkpoint
from moelm.config import Settings, differences, load_settings, override, stated_values
from moelm.config.settings import ARCHITECTURE
from moelm.errors import MoelmError
from moelm.train.plan import LENGTH

# A run's weights, its optimizer's state or its place in the data depend on these.
FIXED = (*ARCHITECTURE, "train.batch_size", "train.seq_len", "train.seed", "train.optimizer")
PER_LAUNCH = ("moe.backend", "parallel.experts", "parallel.shard")


def starting_settings(preset: str, overrides: Sequence[str], origin: Checkpoint | None) -> Settings:
    """A checkpoint's shape takes the place of the preset's."""
    if not origin:
        return load_settings(preset, overrides)
    inherited = {key: origin.settings.flat()[key] for key in (*ARCHITECTURE, "model.vocab_size")}
    # An outside model was made with AdamW and has never had an assignment dropped. Either change would hurt it.
    defaults = {"moe.capacity_factor": None, "train.optimizer": "adamw"} if origin.origin else {}
    settings = load_settings(preset, defaults=defaults, inherited=inherited | stated_values(preset, overrides))
    _refuse_changes(origin.settings, settings, ARCHITECTURE, f"cannot start from {origin.folder}")
    if settings.model.max_seq_len is None and origin.settings.context > settings.context:
        return override(settings, {"model.max_seq_len": origin.settings.context})
    return settings


def resumed_settings(last: Checkpoint, settings: Settings, stated: Sequence[str], n_ranks: int) -> Settings:
    """Whatever is not `stated` again stays as it was."""
    if not last.training:
        raise MoelmError(f"{last.folder} has no state to resume from; use --init for a new run from it")
    anew = {*stated, *PER_LAUNCH, *FIXED} - ({"train.optimizer"} - set(stated))
    if anew.intersection(LENGTH):
        anew.update(LENGTH)
    if last.training["ranks"] != n_ranks:
        anew.add("train.micro_batch_size")
    refusal = f"cannot resume {last.folder.parent}"
    _refuse_changes(last.settings, settings, [key for key in FIXED if key in anew], refusal)
    return override(settings, {key: value for key, value in last.settings.flat().items() if key not in anew})


def _refuse_changes(old: Settings, new: Settings, keys: Sequence[str], refusal: str) -> None:
    if changes := [phrase for key, phrase in differences(old, new).items() if key in keys]:
        raise MoelmError(f"{refusal}: {', '.join(changes)}")
