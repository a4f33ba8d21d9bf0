"""`load`, and the object that it returns."""

from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from copy import copy
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, Self, overload

import torch

from moelm.analysis import Analysis, Trace, trace
from moelm.checkpoint import Checkpoint
from moelm.convert import open_checkpoint
from moelm.data.documents import Document, Tokenized, tokenize
from moelm.data.store import TokenData, holds_tokens
from moelm.errors import MoelmError
from moelm.evaluate import Steering, evaluate, steering_for
from moelm.generate import Completion, Engine, Sampling
from moelm.hardware import choose_device, choose_dtype
from moelm.model.quantize import round_to_int8
from moelm.progress import Progress, quiet

MAX_TOKENS = 200


def load(
    checkpoint: str | Path, device: str | torch.device = "auto", dtype: str | torch.dtype = "auto"
) -> "LanguageModel":
    """Open a run's newest checkpoint, one step's folder, or a transformers model by folder or hub name."""
    return LanguageModel(open_checkpoint(checkpoint), device, dtype)


class LanguageModel:
    """A trained model with its tokenizer.

    `sampling` stands for the fields of `Sampling`, and `reading` for the arguments of `documents`.
    """

    def __init__(
        self, checkpoint: Checkpoint, device: str | torch.device = "auto", dtype: str | torch.dtype = "auto"
    ) -> None:
        self._int8 = dtype in ("int8", torch.int8)
        hardware = choose_device("cpu" if self._int8 and device == "auto" else device)
        if self._int8 and hardware.type != "cpu":
            raise MoelmError(f"int8 weights are for a CPU, and the device is {hardware}")
        self.checkpoint, self.folder, self.settings = checkpoint, checkpoint.folder, checkpoint.settings
        self.tokenizer = checkpoint.tokenizer()
        self.model = checkpoint.model(hardware, torch.float32 if self._int8 else choose_dtype(dtype, hardware))
        self._steering: Steering = None
        if self._int8:
            round_to_int8(self.model)

    @cached_property
    def engine(self) -> Engine:
        return Engine(self.model, self.tokenizer, self._steering, self._int8)

    def steered(self, disable: Iterable[tuple[int, int]] = (), force: Iterable[tuple[int, int]] = ()) -> Self:
        """The same weights, with some (layer, expert) pairs switched off or always chosen."""
        other = copy(self)
        other._steering = steering_for(self.model, disable, force)
        other.__dict__.pop("engine", None)
        return other

    @overload
    def generate(self, prompt: str = "", max_tokens: int = MAX_TOKENS, **sampling: Any) -> str: ...
    @overload
    def generate(self, prompt: list[str], max_tokens: int = MAX_TOKENS, **sampling: Any) -> list[str]: ...
    def generate(self, prompt: str | list[str] = "", max_tokens: int = MAX_TOKENS, **sampling: Any) -> str | list[str]:
        """The text that follows a prompt; or a list, for several prompts or `samples`."""
        texts = [completion.text for completion in self.complete(prompt, max_tokens, **sampling)]
        return texts[0] if isinstance(prompt, str) and len(texts) == 1 else texts

    def complete(self, prompts: Sequence[str], max_tokens: int = MAX_TOKENS, **sampling: Any) -> list[Completion]:
        """As `generate`, with each completion's tokens, their log-probabilities and routing, and why it stopped."""
        prompts = [prompts] if isinstance(prompts, str) else prompts
        last = deque(self.engine.generate(prompts, max_tokens, Sampling(**sampling)), maxlen=1)
        return last.pop() if last else []

    def stream(self, prompt: str = "", max_tokens: int = MAX_TOKENS, **sampling: Any) -> Iterator[str]:
        """The text of `generate`, in chunks as it is made."""
        if sampling.get("samples", 1) != 1:
            raise MoelmError("a stream has one sample; `complete` gives several")
        sent = 0
        for (completion,) in self.engine.generate([prompt], max_tokens, Sampling(**sampling)):
            chunk, sent = "".join(completion.pieces[sent : completion.settled]), completion.settled
            if chunk:
                yield chunk

    @overload
    def trace(self, text: str) -> Trace: ...
    @overload
    def trace(self, text: list[str]) -> list[Trace]: ...
    def trace(self, text: str | list[str]) -> Trace | list[Trace]:
        """The experts and weights of each token at each layer, for a text or for each of several."""
        if isinstance(text, str):
            return self.trace([text])[0]
        return list(trace(self.model, self.tokenizer, self._typed(text), self._steering))

    def traces(self, *sources: str | Path, **reading: Any) -> Iterator[Trace]:
        """A trace of each document in the sources, one at a time."""
        return trace(self.model, self.tokenizer, self.documents(sources, **reading), self._steering)

    def analyze(
        self,
        *sources: str | Path,
        text: str | None = None,
        table: str | Path | None = None,
        capacity_factor: float | None = None,
        **reading: Any,
    ) -> Analysis:
        """The routing figures of a text and of sources. `table` is a Parquet file to write on the way."""
        if self._steering:
            raise MoelmError(
                "an analysis steers the model itself, so it takes the model as loaded; `trace` takes either"
            )
        documents = chain(self._typed([text] if text else []), self.documents(sources, **reading) if sources else [])
        traces = trace(self.model, self.tokenizer, documents)
        if table:
            from moelm.analysis.table import tabulated

            traces = tabulated(traces, Path(table))
        return Analysis(self.checkpoint, self.model, self.tokenizer, traces, capacity_factor, typed=bool(text))

    def evaluate(self, *sources: str | Path, **reading: Any) -> dict[str, Any]:
        """`loss`, `bits_per_byte` and `tokens`, overall and for each of the `domains`."""
        return evaluate(self.model, self.documents(sources, **reading), self.tokenizer, self._steering)

    def documents(
        self,
        sources: Sequence[str | Path],
        text_fields: Sequence[str] = (),
        encoding: str | None = None,
        max_bytes: int | None = None,
        progress: Progress = quiet,
    ) -> Iterator[Tokenized]:
        """All the text of the sources in this model's tokens, or the held-out part of a prepared folder."""
        if len(sources) == 1 and holds_tokens(sources[0]):
            data = TokenData(Path(sources[0]))
            data.adopt_tokenizer(self.tokenizer, self.folder)
            if not (total := data.n_tokens("val")):
                raise MoelmError(f"{data.folder} has no held-out documents")
            max_tokens = max_bytes and max(1, total * max_bytes // data.manifest["splits"]["val"]["bytes"])
            return _reported(data.documents("val", max_tokens), progress, min(total, max_tokens or total))
        from moelm.data.sources import Reader  # The readers' libraries are slow to import, and generation needs none.

        return _reported(tokenize(Reader(sources, text_fields, encoding, max_bytes), self.tokenizer), progress, None)

    def _typed(self, texts: Sequence[str]) -> Iterator[Tokenized]:
        return tokenize([Document(text, "text") for text in texts], self.tokenizer)


def _reported(documents: Iterable[Tokenized], progress: Progress, total: int | None) -> Iterator[Tokenized]:
    done = 0
    for document in documents:
        progress("tokens", done, total)
        yield document
        done += len(document.ids) + 1
