from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from moelm.cli.options import SOURCE_HELP, AsJson, Encoding, MaxBytes, TextFields
from moelm.cli.output import print_json, print_table, printable, progress_bar, say


def prepare(
    sources: Annotated[list[str], Argument(metavar="SOURCE...", help=SOURCE_HELP)],
    out: Annotated[Path, Option(metavar="DIR", help="A new folder for the tokens.")],
    vocab_size: Annotated[
        int | None, Option(metavar="N", help="Of the tokenizer to train. By default 4096 to 32768, to fit the corpus.")
    ] = None,
    tokenizer: Annotated[str | None, Option(metavar="PATH_OR_HUB_NAME", help="Use this tokenizer instead.")] = None,
    text_fields: TextFields = None,
    encoding: Encoding = None,
    max_bytes: MaxBytes = None,
    as_json: AsJson = False,
) -> None:
    """Turn text into tokens for training, with a held-out split."""
    from moelm.data.prepare import prepare
    from moelm.data.sources import Reader

    reader = Reader(sources, text_fields or (), encoding, max_bytes)
    existing = None
    if tokenizer:
        from moelm.convert import open_tokenizer  # Slow to import.

        existing = open_tokenizer(tokenizer)
    with progress_bar() as progress:
        data = prepare(reader, out, vocab_size, existing, progress)
    manifest, splits = data.manifest, data.manifest["splits"]
    if not splits["val"]["documents"]:
        say("warning: the corpus is too small to hold any of it out")
    if as_json:
        totals = {key: sum(split[key] for split in splits.values()) for key in ("bytes", "tokens")}
        details = {key: manifest[key] for key in ("splits", "domains", "skipped")}
        print_json({"documents": manifest["documents_read"], **totals, "vocab_size": data.tokenizer.size, **details})
        return
    print(printable(f"Read {manifest['documents_read']:,} documents in the domains {', '.join(manifest['domains'])}."))
    if manifest["skipped"]:
        print(f"Skipped: {', '.join(f'{number:,} {reason}' for reason, number in manifest['skipped'].items())}.")
    rows = [(name, *(f"{number:,}" for number in counts.values())) for name, counts in splits.items()]
    print_table(["split", *splits["train"]], rows)
    print(printable(f"Wrote {out}, with a vocabulary of {data.tokenizer.size:,}."))
