"""Arguments and options that several commands take."""

import re
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from moelm.errors import MoelmError

SOURCE_HELP = (
    "A file, a folder, a named corpus (python, tinystories, wikitext, fineweb-edu) or hf:OWNER/NAME[:CONFIG]. "
    "LABEL=SOURCE names its domain."
)
PRESET_HELP = "nano, tiny, small, fine, mixtral-8x7b, or a TOML file."

CheckpointPath = Annotated[
    Path,
    Argument(
        metavar="CHECKPOINT", help="A run folder, one step's folder, or a transformers model's folder or hub name."
    ),
]
Overrides = Annotated[list[str] | None, Argument(metavar="[section.key=value]...", help="Settings to change.")]
TextFields = Annotated[
    list[str] | None, Option("--text-field", metavar="NAME", help="The field that holds the text. Several are joined.")
]
Encoding = Annotated[str | None, Option(metavar="NAME", help="The files' encoding, if it is detected wrongly.")]
Device = Annotated[str, Option(metavar="NAME", help="auto, cpu, cuda, cuda:1, mps, ...")]
Dtype = Annotated[
    str, Option(metavar="NAME", help="auto, fp32, bf16 or fp16; or int8 weights, for inference on a CPU.")
]
AsJson = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
MaxBytes = Annotated[int | None, Option(metavar="N", min=1, help="End each source after this much text.")]
Layer = Annotated[int | None, Option(metavar="N", help="The layer to show, counted from 0.")]
Disabled = Annotated[list[str] | None, Option("--disable-expert", metavar="LAYER:EXPERT", help="Never choose it.")]
Forced = Annotated[list[str] | None, Option("--force-expert", metavar="LAYER:EXPERT", help="Always choose it.")]


def experts(words: list[str] | None) -> list[tuple[int, int]]:
    for word in words or []:
        if not re.fullmatch(r"\d+:\d+", word):
            raise MoelmError(f"an expert is written LAYER:EXPERT, such as 2:5, not {word!r}")
    return [(int(word.split(":")[0]), int(word.split(":")[1])) for word in words or []]


def layer_of(n_layers: int, layer: int | None) -> int:
    """The layer asked for, or the middle one."""
    if layer is not None and not 0 <= layer < n_layers:
        raise MoelmError(f"there is no layer {layer}: the model has layers 0 to {n_layers - 1}")
    return n_layers // 2 if layer is None else layer
