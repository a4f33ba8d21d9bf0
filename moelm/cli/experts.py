from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

from typer import Argument, Option

from moelm.cli.options import SOURCE_HELP, AsJson, CheckpointPath, Device, Encoding, TextFields
from moelm.cli.output import print_json, printable, progress_bar
from moelm.errors import MoelmError
from moelm.storage import require_free

if TYPE_CHECKING:
    from moelm.api import LanguageModel
    from moelm.data.documents import Tokenized


def experts(
    operation: Annotated[
        Literal["upcycle", "grow", "prune"],
        Argument(help="Turn a dense model into an MoE, copy each expert, or remove those that matter least."),
    ],
    checkpoint: CheckpointPath,
    out: Annotated[Path, Argument(metavar="OUT", help="A new folder for the checkpoint.")],
    n_experts: Annotated[int, Option("--experts", metavar="N", help="Experts per layer afterwards.")],
    top_k: Annotated[int | None, Option(metavar="K", help="By default as it was, or 2 for upcycle.")] = None,
    data: Annotated[
        list[str] | None, Option(metavar="SOURCE", help=f"Text to measure on; prune needs it. {SOURCE_HELP}")
    ] = None,
    tokens: Annotated[int, Option(metavar="N", min=256, help="The size of the sample taken from it.")] = 8192,
    text_fields: TextFields = None,
    encoding: Encoding = None,
    device: Device = "auto",
    as_json: AsJson = False,
) -> None:
    """Change a model's number of experts, and report the loss before and after."""
    if operation == "prune" and not data:
        raise MoelmError("prune needs --data: which experts matter depends on the text")
    require_free(out)
    from moelm import surgery
    from moelm.api import load
    from moelm.checkpoint import save_checkpoint
    from moelm.evaluate import evaluate

    lm = load(checkpoint, device, "fp32")
    with progress_bar() as progress:
        reading = {"text_fields": text_fields or (), "encoding": encoding, "progress": progress}
        sample = _sample(lm, data, tokens, reading)
        if operation == "upcycle":
            settings, weights = surgery.upcycle(lm.model, n_experts, top_k, sample, lm.tokenizer)
        elif operation == "grow":
            settings, weights = surgery.grow(lm.model, n_experts, top_k, sample, lm.tokenizer)
        else:
            settings, weights = surgery.prune(lm.model, n_experts, top_k, sample, lm.tokenizer, progress)
    save_checkpoint(out, settings, weights.items(), lm.tokenizer, lm.checkpoint.origin)
    del weights
    before, after = (evaluate(each.model, sample, lm.tokenizer) for each in (lm, load(out, device, "fp32")))
    if as_json:
        losses = {"loss_before": before["loss"], "loss_after": after["loss"], "tokens": before["tokens"]}
        print_json({"path": str(out), "n_experts": n_experts, "top_k": settings.moe.top_k} | losses)
        return
    text = "the data" if data else "the model's own text"
    print(printable(f"Wrote {out}: {n_experts} experts, top-{settings.moe.top_k}."))
    print(f"Loss on {before['tokens']:,} tokens of {text}: {before['loss']:.4f} before, {after['loss']:.4f} after.")


def _sample(lm: "LanguageModel", data: list[str] | None, n_tokens: int, reading: dict[str, Any]) -> list["Tokenized"]:
    """Passages from all over the data, or with no data, a quarter as much of the model's own text."""
    from moelm.data.documents import Document, passages, tokenize

    if data:
        return passages(lm.documents(data, **reading), n_tokens, lm.settings.train.seq_len)
    texts = lm.generate([""] * max(8, n_tokens // 256), 64, temperature=1, seed=0)
    return list(tokenize([Document(text or " ", "text") for text in texts], lm.tokenizer))
