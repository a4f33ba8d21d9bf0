"""Data sets on the Hugging Face hub, streamed through `datasets`."""

import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from moelm.data.files import Row
from moelm.errors import MoelmError, first_line
from moelm.hub import ADVICE, network_fault


class Corpus(NamedTuple):
    address: str
    max_bytes: int | None = None
    """How much is read unless the user says otherwise."""


CORPORA = {
    "tinystories": Corpus("hf:roneneldan/TinyStories"),
    "wikitext": Corpus("hf:Salesforce/wikitext:wikitext-103-raw-v1"),
    "fineweb-edu": Corpus("hf:HuggingFaceFW/fineweb-edu:sample-10BT", 2_000_000_000),
}


def hub_rows(address: str) -> Iterator[Row]:
    """The training split of `hf:OWNER/NAME[:CONFIG]`."""
    name, _, config = address.removeprefix("hf:").partition(":")
    if not Path(name).exists() and (fault := network_fault()):  # `datasets` also takes a local folder by that name.
        raise MoelmError(f"cannot read {address} ({fault}); {ADVICE}")
    import datasets

    try:
        rows = datasets.load_dataset(name, config or None, split="train", streaming=True)
        for number, row in enumerate(_articles(rows) if name == "Salesforce/wikitext" else rows, 1):
            yield f"row {number}", row
    except Exception as error:  # The hub's client, the network and each file format raise their own kinds.
        reason = first_line(error.__cause__ or error)
        raise MoelmError(f"cannot read {address} ({reason}); {ADVICE}") from error


def _articles(rows: Iterable[dict[str, Any]]) -> Iterator[dict[str, str]]:
    """WikiText has a row per line. An article starts at ` = Title = ` between blank rows."""
    lines: list[str] = []
    for row in rows:
        if not row["text"] and len(lines) > 2 and not lines[-2] and re.fullmatch(r" = [^=].* = \n?", lines[-1]):
            yield {"text": "".join(lines[:-1])}
            lines = lines[-1:]
        lines.append(row["text"])
    yield {"text": "".join(lines)}
