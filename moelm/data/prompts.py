"""Prompts from a file or from stdin."""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from moelm.data.files import RECORD_FORMATS, name_and_format
from moelm.data.sources import Reader
from moelm.errors import MoelmError


def read_prompts(source: str, encoding: str | None = None) -> list[str]:
    """A prompt per line that is not blank; or per record, from its `prompt` or `text`, in a table or JSON file."""
    with TemporaryDirectory() as scratch:
        path = Path(scratch, "stdin") if source == "-" else Path(source).absolute()
        if source == "-":
            path.write_bytes(sys.stdin.buffer.read())
        texts = [
            document.text
            for document in Reader([path], encoding=encoding, usual_fields=("prompt", "text"), keep_empty=True)
        ]
    if name_and_format(path)[1] not in RECORD_FORMATS:
        texts = [line for line in "".join(texts).split("\n") if line.strip()]
    if not texts:
        raise MoelmError(f"there is no prompt in {'stdin' if source == '-' else source}")
    return texts
