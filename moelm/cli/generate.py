import sys
from collections.abc import Iterator
from contextlib import suppress
from time import perf_counter
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from moelm.cli.colours import painted
from moelm.cli.options import (
    AsJson,
    CheckpointPath,
    Device,
    Disabled,
    Dtype,
    Encoding,
    Forced,
    Layer,
    experts,
    layer_of,
)
from moelm.cli.output import console, print_json, printable, say
from moelm.errors import MoelmError

if TYPE_CHECKING:
    from moelm.api import LanguageModel
    from moelm.generate import Completion, Sampling


def generate(
    checkpoint: CheckpointPath,
    prompts: Annotated[
        list[str] | None, Option("--prompt", metavar="TEXT", help="Text to continue; may be repeated.")
    ] = None,
    prompt_file: Annotated[
        str | None, Option(metavar="FILE", help="A prompt per line, or per record of a table or JSON file; - is stdin.")
    ] = None,
    interactive: Annotated[bool, Option("--interactive", help="Keep the model loaded, and ask for prompts.")] = False,
    max_tokens: Annotated[int, Option(metavar="N", help="The most new tokens per prompt.")] = 200,
    samples: Annotated[int, Option(metavar="N", help="Completions per prompt.")] = 1,
    temperature: Annotated[float, Option(metavar="T", help="0 always takes the likeliest token.")] = 0.8,
    top_k: Annotated[int | None, Option(metavar="K", help="Sample among the K likeliest tokens.")] = None,
    top_p: Annotated[float, Option(metavar="P", help="Sample among the likeliest tokens that add up to P.")] = 1.0,
    min_p: Annotated[
        float, Option(metavar="P", help="Leave out tokens less than P times as likely as the best.")
    ] = 0.0,
    repetition_penalty: Annotated[float, Option(metavar="X", help="Above 1, discourages tokens already seen.")] = 1.0,
    stop: Annotated[list[str] | None, Option(metavar="TEXT", help="End before this text; may be repeated.")] = None,
    seed: Annotated[int | None, Option(metavar="N", help="Makes the sampling repeatable.")] = None,
    show_experts: Annotated[bool, Option("--show-experts", help="Colour each token by its first expert.")] = False,
    layer: Layer = None,
    disable: Disabled = None,
    force: Forced = None,
    encoding: Encoding = None,
    device: Device = "auto",
    dtype: Dtype = "auto",
    as_json: AsJson = False,
) -> None:
    """Continue prompts, or write a new document."""
    prompts = prompts or []
    if prompt_file:
        from moelm.data.prompts import read_prompts

        prompts += read_prompts(prompt_file, encoding)
    from moelm.api import load
    from moelm.generate import Sampling

    sampling = Sampling(temperature, top_k, top_p, min_p, repetition_penalty, seed, stop or (), samples)
    lm = load(checkpoint, device, dtype).steered(experts(disable), experts(force))
    layer = layer_of(lm.settings.model.n_layers, layer)
    if show_experts and not as_json:
        say(f"each token's first expert in layer {layer}")
    options = max_tokens, sampling, layer if show_experts else None, as_json
    if prompts or not interactive:
        _complete(lm, prompts or [""], *options)
    for prompt in _asked() if interactive else ():
        try:
            _complete(lm, [prompt], *options)
        except (MoelmError, KeyboardInterrupt) as error:
            say(f"error: {error}" if isinstance(error, MoelmError) else "")


def _asked() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401  It gives `input` a history and line editing.
    say("Type a prompt, with \\n for a new line. Ctrl-C stops an answer, and Ctrl-D ends.")
    with suppress(EOFError, KeyboardInterrupt):
        while True:
            yield input("> " * sys.stdout.isatty()).replace("\\n", "\n")


def _complete(
    lm: "LanguageModel", prompts: list[str], max_tokens: int, sampling: "Sampling", layer: int | None, as_json: bool
) -> None:
    printer, start, first = _Printer(layer), perf_counter(), None
    for completions in lm.engine.generate(prompts, max_tokens, sampling):
        first = first or (perf_counter(), sum(len(completion.tokens) for completion in completions))
        if not as_json:
            printer.catch_up(completions)
    end, n_tokens = perf_counter(), sum(len(completion.tokens) for completion in completions)
    if any(completion.stop_reason == "context" for completion in completions):
        say(f"stopped at the end of the model's context, {lm.settings.context} tokens")
    if as_json:
        since, before = first if first and n_tokens > first[1] else (start, 0)  # The first step also reads the prompts.
        found = [_as_data(completion, layer is not None) for completion in completions]
        print_json({"completions": found, "tokens_per_second": (n_tokens - before) / (end - since)})


def _as_data(completion: "Completion", with_experts: bool) -> dict[str, Any]:
    keys = ["prompt", "text", "tokens", "logprobs", "stop_reason", *(["experts", "weights"] if with_experts else [])]
    return {key: getattr(completion, key) for key in keys}


class _Printer:
    """Streams the first unfinished completion. The others grow meanwhile, and follow it in order."""

    def __init__(self, layer: int | None) -> None:
        self._layer, self._console = layer, console()
        self._row, self._shown = 0, -1

    def catch_up(self, completions: list["Completion"]) -> None:
        while self._row < len(completions):
            completion = completions[self._row]
            if self._shown < 0:
                print("\n---\n" * (self._row > 0) + printable(completion.prompt), end="")
            new, self._shown = slice(max(0, self._shown), completion.settled), completion.settled
            if self._layer is None:
                print(printable("".join(completion.pieces[new])), end="", flush=True)
            else:
                firsts = (token[self._layer][0] for token in completion.experts[new])
                self._console.print(painted(completion.pieces[new], firsts), end="", soft_wrap=True)
            if completion.stop_reason is None:
                return
            print(flush=True)
            self._row, self._shown = self._row + 1, -1
