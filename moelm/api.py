"""`load`, and the object that it returns."""

from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, overload

import torch

from moelm.analysis import Trace, trace
from moelm.checkpoint import Checkpoint
from moelm.data.documents import Document, Tokenized, tokenize
from moelm.data.store import TokenData, holds_tokens
from moelm.errors import MoelmError
from moelm.evaluate import evaluate
from moelm.generate import Completion, Sampling, generate
from moelm.hardware import choose_device, choose_dtype

MAX_TOKENS = 200


def load(
    checkpoint: str | Path, device: str | torch.device = "auto", dtype: str | torch.dtype = "auto"
) -> "LanguageModel":
    """Open a run folder's newest checkpoint, or one step's folder."""
    hardware = choose_device(device)
    return LanguageModel(Checkpoint(checkpoint), hardware, choose_dtype(dtype, hardware))


class LanguageModel:
    """A trained model with its tokenizer. `sampling` stands for temperature, top_k, top_p and seed."""

    def __init__(self, checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype) -> None:
        self.folder, self.settings = checkpoint.folder, checkpoint.settings
        self.tokenizer, self.model = checkpoint.tokenizer(), checkpoint.model(device, dtype)

    @overload
    def generate(self, prompt: str = "", max_tokens: int = MAX_TOKENS, **sampling: Any) -> str: ...
    @overload
    def generate(self, prompt: list[str], max_tokens: int = MAX_TOKENS, **sampling: Any) -> list[str]: ...
    def generate(self, prompt: str | list[str] = "", max_tokens: int = MAX_TOKENS, **sampling: Any) -> str | list[str]:
        """The text that follows a prompt, or each of several."""
        if isinstance(prompt, str):
            return self.generate([prompt], max_tokens, **sampling)[0]
        return [completion.text for completion in self.complete(prompt, max_tokens, **sampling)]

    def complete(self, prompts: Sequence[str], max_tokens: int = MAX_TOKENS, **sampling: Any) -> list[Completion]:
        """As `generate`, with each completion's tokens, their routing, and why it stopped."""
        prompts = [prompts] if isinstance(prompts, str) else prompts
        last = deque(generate(self.model, self.tokenizer, prompts, max_tokens, Sampling(**sampling)), maxlen=1)
        return last.pop() if last else []

    def stream(self, prompt: str = "", max_tokens: int = MAX_TOKENS, **sampling: Any) -> Iterator[str]:
        """The text of `generate`, in chunks as it is made."""
        sent = 0
        for (completion,) in generate(self.model, self.tokenizer, [prompt], max_tokens, Sampling(**sampling)):
            if chunk := completion.text[sent:]:
                sent += len(chunk)
                yield chunk

    def trace(self, text: str) -> Trace:
        """The experts and weights of each of a text's tokens, at each layer."""
        return next(trace(self.model, self.tokenizer, tokenize([Document(text, "text")], self.tokenizer)))

    def evaluate(
        self, *sources: str | Path, text_fields: Sequence[str] = (), encoding: str | None = None
    ) -> dict[str, Any]:
        """`loss`, `bits_per_byte` and `tokens`, overall and for each of the `domains`."""
        return evaluate(self.model, self.documents(sources, text_fields, encoding), self.tokenizer.end_of_text)

    def documents(
        self, sources: Sequence[str | Path], text_fields: Sequence[str] = (), encoding: str | None = None
    ) -> Iterator[Tokenized]:
        """All the text of the sources in this model's tokens, or the held-out part of a prepared folder."""
        if len(sources) == 1 and holds_tokens(sources[0]):
            data = TokenData(Path(sources[0]))
            data.require_tokenizer(self.tokenizer, self.folder)
            if not data.n_tokens("val"):
                raise MoelmError(f"{data.folder} has no held-out documents")
            return data.documents("val")
        from moelm.data.sources import Reader  # The readers' libraries are slow to import, and generation needs none.

        return tokenize(Reader(sources, text_fields, encoding), self.tokenizer)
