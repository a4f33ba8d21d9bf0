from time import perf_counter
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from moelm.cli.colours import painted
from moelm.cli.options import AsJson, CheckpointPath, Device, Dtype
from moelm.cli.output import console, print_json, printable, say
from moelm.errors import MoelmError

if TYPE_CHECKING:
    from moelm.generate import Completion


def generate(
    checkpoint: CheckpointPath,
    prompts: Annotated[
        list[str] | None, Option("--prompt", metavar="TEXT", help="Text to continue; may be repeated.")
    ] = None,
    max_tokens: Annotated[int, Option(metavar="N", help="The most new tokens per prompt.")] = 200,
    temperature: Annotated[float, Option(metavar="T", help="0 always takes the likeliest token.")] = 0.8,
    top_k: Annotated[int | None, Option(metavar="K", help="Sample among the K likeliest tokens.")] = None,
    top_p: Annotated[float, Option(metavar="P", help="Sample among the likeliest tokens that add up to P.")] = 1.0,
    seed: Annotated[int | None, Option(metavar="N", help="Makes the sampling repeatable.")] = None,
    show_experts: Annotated[bool, Option("--show-experts", help="Colour each token by its first expert.")] = False,
    layer: Annotated[int | None, Option(metavar="N", help="The layer shown; by default the middle one.")] = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    as_json: AsJson = False,
) -> None:
    """Continue a prompt, or write a new document."""
    from moelm.api import load
    from moelm.generate import Sampling, generate

    sampling = Sampling(temperature, top_k, top_p, seed)
    lm = load(checkpoint, device, dtype)
    n_layers = lm.settings.model.n_layers
    layer = n_layers // 2 if layer is None else layer
    if not 0 <= layer < n_layers:
        raise MoelmError(f"there is no layer {layer}: the model has layers 0 to {n_layers - 1}")
    steps = generate(lm.model, lm.tokenizer, prompts or [""], max_tokens, sampling)
    printer = _Printer(layer if show_experts else None)
    if show_experts and not as_json:
        say(f"each token's first expert in layer {layer}")

    times, counts = [perf_counter()], [0]
    for completions in steps:
        times.append(perf_counter())
        counts.append(sum(len(completion.tokens) for completion in completions))
        if not as_json:
            printer.catch_up(completions)
    if any(completion.stop_reason == "context" for completion in completions):
        say(f"stopped at the end of the model's context, {lm.settings.context} tokens")
    if as_json:
        first = 1 if counts[-1] > counts[1] else 0  # The first step also reads the prompt.
        rate = (counts[-1] - counts[first]) / (times[-1] - times[first])
        print_json({"completions": [_as_data(c, show_experts) for c in completions], "tokens_per_second": rate})


def _as_data(completion: "Completion", with_experts: bool) -> dict[str, Any]:
    keys = ["text", "tokens", "stop_reason", *(["experts", "weights"] if with_experts else [])]
    return {key: getattr(completion, key) for key in keys}


class _Printer:
    """Streams the first unfinished completion. The others grow meanwhile, and follow it in order."""

    def __init__(self, layer: int | None) -> None:
        self._layer, self._console = layer, console()
        self._row, self._shown = 0, -1

    def catch_up(self, completions: list["Completion"]) -> None:
        for completion in completions[self._row :]:
            if self._shown < 0:
                print("\n---\n" * (self._row > 0) + printable(completion.prompt), end="")
                self._shown = 0
            # An empty piece is part of a character, and may yet be filled when the completion ends.
            end = len(completion.pieces)
            while completion.stop_reason is None and end > self._shown and not completion.pieces[end - 1]:
                end -= 1
            pieces, experts = completion.pieces[self._shown : end], completion.experts[self._shown : end]
            if self._layer is None:
                print(printable("".join(pieces)), end="", flush=True)
            else:
                self._console.print(
                    painted(pieces, (token[self._layer][0] for token in experts)), end="", soft_wrap=True
                )
            self._shown = end
            if completion.stop_reason is None:
                return
            print(flush=True)
            self._row, self._shown = self._row + 1, -1
