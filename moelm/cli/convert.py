from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from moelm.cli.options import AsJson, CheckpointPath
from moelm.cli.output import print_json, printable
from moelm.errors import MoelmError


def export(
    checkpoint: CheckpointPath,
    out: Annotated[Path, Argument(metavar="OUT", help="A new folder for hf, or a new file for gguf.")],
    to: Annotated[Literal["hf", "gguf"], Option("--format", help="For transformers, or for llama.cpp.")] = "hf",
    dtype: Annotated[
        str, Option(metavar="NAME", help="For gguf: f32, f16, bf16 or q8_0. By default as stored.")
    ] = "auto",
    as_json: AsJson = False,
) -> None:
    """Write a checkpoint for transformers or llama.cpp."""
    from moelm.convert import open_checkpoint
    from moelm.convert.to_gguf import export_gguf
    from moelm.convert.to_hf import export_hf

    if to == "hf" and dtype != "auto":
        raise MoelmError("--format hf keeps the stored dtype; transformers can load it in any other")
    source = open_checkpoint(checkpoint)
    kind = export_hf(source, out) if to == "hf" else export_gguf(source, out, dtype)
    _report(out, kind, as_json)


def import_model(
    source: Annotated[str, Argument(metavar="HF_FOLDER_OR_HUB_NAME", help="A transformers model in safetensors.")],
    out: Annotated[Path, Argument(metavar="OUT", help="A new folder for the checkpoint.")],
    as_json: AsJson = False,
) -> None:
    """Make a checkpoint of a Mixtral, Qwen-MoE, OLMoE or dense Llama-type model."""
    from moelm.checkpoint import save_checkpoint
    from moelm.convert import open_checkpoint
    from moelm.storage import require_free

    require_free(out)
    found = open_checkpoint(source)
    save_checkpoint(out, found.settings, found.weights(), found.tokenizer(), found.origin)
    _report(out, "moelm", as_json)


def _report(out: Path, kind: str, as_json: bool) -> None:
    if as_json:
        print_json({"path": str(out), "type": kind})
    else:
        print(printable(f"Wrote {out} ({kind})"))
