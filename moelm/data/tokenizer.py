"""Text to token ids and back, on the `tokenizers` library."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import tokenizers
from tokenizers import decoders, models, pre_tokenizers, trainers

from moelm.errors import MoelmError, first_line
from moelm.hub import download
from moelm.storage import read_manifest, write_manifest

FILE, MARKS = "tokenizer.json", "document_marks.json"
END_OF_TEXT = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")
SMALLEST_VOCABULARY = 257  # Every byte, and the end of text.


class Marks(NamedTuple):
    """How a model expects a document to begin and end."""

    opening: list[int]
    ends: list[int]
    """Generation stops at any of them. The first stands between documents in training."""
    spelt: bool = False
    """Whether a prompt can spell special tokens, as chat formats need. A corpus never can."""


class Tokenizer:
    """A vocabulary with an end-of-text token. Unless `marks` say otherwise, that token also opens each document."""

    def __init__(self, backend: tokenizers.Tokenizer, marks: Marks | None = None) -> None:
        self._foreign = marks is not None
        if marks is None:
            special = {token.content for token in backend.get_added_tokens_decoder().values() if token.special}
            name = next((name for name in END_OF_TEXT if name in special), END_OF_TEXT[0])
            if name not in special:
                backend.add_special_tokens([name])
            end = [backend.get_vocab()[name]]
            marks = Marks(end, end)
        backend.no_truncation()
        backend.no_padding()
        backend.encode_special_tokens = True
        self.backend, self.marks = backend, marks
        self.opening, self.ends, self.end_of_text = marks.opening, marks.ends, marks.ends[0]
        self.size: int = max(backend.get_vocab().values()) + 1

    @classmethod
    def train(cls, texts: Iterable[str], vocab_size: int) -> "Tokenizer":
        """A byte-level BPE that splits text as GPT-2's does. A small corpus may not fill the vocabulary."""
        backend = tokenizers.Tokenizer(models.BPE())
        backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = decoders.ByteLevel()
        trainer = trainers.BpeTrainer(
            vocab_size=vocab_size,
            special_tokens=[END_OF_TEXT[0]],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        backend.train_from_iterator(texts, trainer)
        return cls(backend)

    @classmethod
    def load(cls, source: str | Path) -> "Tokenizer":
        """From a tokenizer.json, a folder that holds one, or the name of a model on the Hugging Face hub."""
        path = Path(source)
        if not (isinstance(source, Path) or path.exists() or path.suffix == ".json"):
            path = download(str(source), [FILE])
        marks = read_manifest(path / MARKS, 1) if (path / MARKS).is_file() else None
        return cls(read_backend(path), Marks(*(marks[key] for key in Marks._fields)) if marks else None)

    def save(self, folder: Path) -> None:
        (folder / FILE).write_text(self.backend.to_str(), encoding="utf-8")
        if self._foreign:
            write_manifest(folder / MARKS, 1, self.marks._asdict())

    def same_as(self, other: "Tokenizer") -> bool:
        """Whether both turn a corpus into the same ids. How they open a text does not come into that."""
        ours, theirs = (json.loads(each.backend.to_str()) | {"post_processor": None} for each in (self, other))
        return bool(ours == theirs) and self.end_of_text == other.end_of_text

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str]) -> list[list[int]]:
        try:
            return [encoding.ids for encoding in self.backend.encode_batch_fast(texts, add_special_tokens=False)]
        except TypeError as error:
            raise MoelmError("the text is not a string of valid Unicode") from error

    def encode_prompts(self, texts: Sequence[str]) -> list[list[int]]:
        """With the opening. An empty prompt starts a new document."""
        self.backend.encode_special_tokens = not self.marks.spelt
        try:
            return [[*self.opening, *ids] or [self.end_of_text] for ids in self.encode_batch(texts)]
        finally:
            self.backend.encode_special_tokens = True

    def decode(self, ids: Sequence[int]) -> str:
        return self.backend.decode(ids, skip_special_tokens=False)

    def pieces(self, ids: Sequence[int]) -> list[str]:
        """A label for each token; joined, they are the text. A character split over tokens goes to its last."""
        stream = TextStream(self)
        pieces = [stream.push(token) for token in ids]
        if pieces:
            pieces[-1] += stream.flush()
        return pieces


def read_backend(path: Path) -> tokenizers.Tokenizer:
    """From a tokenizer.json, or a folder that holds one."""
    file = path / FILE if path.is_dir() else path
    try:
        return tokenizers.Tokenizer.from_file(str(file))
    except Exception as error:  # The library raises nothing narrower.
        raise MoelmError(f"cannot load the tokenizer {file}: {first_line(error)}") from error


class TextStream:
    """Decodes one token at a time, holding back the bytes of an unfinished character."""

    def __init__(self, tokenizer: Tokenizer, after: Sequence[int] = ()) -> None:
        """`after` is the whole text so far: some decoders drop the space before a text's first word."""
        self._tokenizer = tokenizer
        self._stream = decoders.DecodeStream(list(after), skip_special_tokens=False)
        self._held: list[int] = []

    def push(self, token: int) -> str:
        chunk = self._stream.step(self._tokenizer.backend, token)
        self._held = [] if chunk else [*self._held, token]
        return chunk or ""

    def flush(self) -> str:
        """Whatever is still held back, when no more tokens will come."""
        held, self._held = self._held, []
        return self._tokenizer.decode(held)
