"""Arguments and options that several commands take."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

SOURCE_HELP = (
    "A file, a folder, a named corpus (python, tinystories, wikitext, fineweb-edu) or hf:OWNER/NAME[:CONFIG]. "
    "LABEL=SOURCE names its domain."
)
PRESET_HELP = "nano, tiny, small, fine, mixtral-8x7b, or a TOML file."

CheckpointPath = Annotated[Path, Argument(metavar="CHECKPOINT", help="A run folder, or one step's folder in it.")]
Overrides = Annotated[list[str] | None, Argument(metavar="[section.key=value]...", help="Settings to change.")]
TextFields = Annotated[
    list[str] | None, Option("--text-field", metavar="NAME", help="The field that holds the text. Several are joined.")
]
Encoding = Annotated[str | None, Option(metavar="NAME", help="The files' encoding, if it is detected wrongly.")]
Device = Annotated[str, Option(metavar="NAME", help="auto, cpu, cuda, cuda:1, mps, ...")]
Dtype = Annotated[str, Option(metavar="NAME", help="auto, fp32, bf16 or fp16.")]
AsJson = Annotated[bool, Option("--json", help="Print the result as one JSON object.")]
