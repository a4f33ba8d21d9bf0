import json
import shutil
import tracemalloc
from collections import Counter

import numpy as np
import pytest
import tokenizers

from moelm import MoelmError
from moelm.data import documents
from moelm.data.prepare import prepare
from moelm.data.sources import Reader
from moelm.data.store import TokenData, write_tokens
from moelm.data.tokenizer import Tokenizer
from tests.helpers import write_corpus


def stored(data, split):
    return [(data.tokenizer.decode(ids.tolist()), domain) for ids, _, domain in data.documents(split)]


def prepared(folder, texts, **options):
    (folder / "in.json").write_text(json.dumps(texts))
    return prepare(Reader([folder / "in.json"]), folder / "out", **options)


def test_every_document_comes_back_with_its_domain_on_one_side(corpus, data):
    train, val = stored(data, "train"), stored(data, "val")
    assert sorted(train + val) == sorted(Reader([corpus]))
    assert {domain for _, domain in val} == {domain for _, domain in train} == {"tales", "sums"}
    assert data.manifest["splits"]["val"]["bytes"] == sum(len(text.encode()) for text, _ in val)
    assert (data.tokens("val") == data.tokenizer.end_of_text).sum() == len(val) + 1


def test_duplicates_stay_on_one_side_even_across_domains(corpus, tmp_path):
    data = prepare(Reader([corpus, f"again={corpus}"]), tmp_path / "out", 300)
    train, val = ({text for text, _ in stored(data, split)} for split in ("train", "val"))
    assert val
    assert not train & val


def test_each_domain_gives_the_same_share_of_its_bytes(tmp_path):
    sizes = {"short": (3000, 1), "long": (300, 30), "middling": (500, 4)}
    records = [
        {"text": f"{name} {n:04} " * size, "domain": name}
        for name, (count, size) in sizes.items()
        for n in range(count)
    ]
    held = Counter(domain for _, domain in stored(prepared(tmp_path, records, vocab_size=260), "val"))
    assert held == {"short": 60, "long": 6, "middling": 10}


def test_the_same_text_gives_the_same_tokens(corpus, data, tmp_path):
    assert prepare(Reader([corpus]), tmp_path / "out", 300).fingerprint == data.fingerprint


def test_one_long_text_gets_a_small_held_out_part(tmp_path):
    text = "".join(f"Paragraph number {number} is here.\n\n" for number in range(8000))
    data = prepared(tmp_path, [text], vocab_size=300)
    assert 0 < data.manifest["splits"]["val"]["bytes"] < 0.1 * len(text)
    assert sum(split["bytes"] for split in data.manifest["splits"].values()) == len(text)


def test_a_typed_end_of_text_marker_stays_text(tmp_path):
    data = prepared(tmp_path, ["before <|endoftext|> after"])
    assert stored(data, "train") == [("before <|endoftext|> after", "in")]
    assert (data.tokens("train") == data.tokenizer.end_of_text).sum() == 2
    assert data.tokenizer.end_of_text not in data.tokenizer.encode("<|endoftext|>")


@pytest.mark.parametrize("size", [65_535, 65_536, 65_537])
def test_the_top_id_survives(tmp_path, size):
    words = {"</s>": 0} | {f"w{number}": number for number in range(1, size)}
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(words, unk_token="w1"))
    backend.add_special_tokens(["</s>"])
    data = prepared(tmp_path, [f"w{size - 1}"], tokenizer=Tokenizer(backend))
    assert data.tokens("train").tolist() == [0, size - 1, 0]
    assert data.tokens("train").dtype == (np.uint16 if size <= 65_536 else np.uint32)


def test_memory_does_not_grow_with_the_corpus(data, tmp_path, monkeypatch):
    monkeypatch.setattr(documents, "ENCODE_BATCH", 2000)  # How many batches are in memory is up to the threads.
    peaks = []
    for n_documents in (2000, 10_000):
        reader = Reader([write_corpus(tmp_path / f"{n_documents}.jsonl", n_documents)], encoding="utf-8")
        tracemalloc.start()
        prepare(reader, tmp_path / str(n_documents), tokenizer=data.tokenizer)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.3 * peaks[0]


def test_a_folder_in_use_is_refused_and_a_failure_leaves_nothing(corpus, tmp_path):
    (tmp_path / "bad.jsonl").write_text('{"text": "fine"}\n{')
    with pytest.raises(MoelmError, match="not empty"):
        prepare(Reader([corpus]), tmp_path)
    with pytest.raises(MoelmError, match="line 2"):
        prepare(Reader([tmp_path / "bad.jsonl"]), tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["bad.jsonl"]


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [("train.bin", "xx", "train.bin is damaged"), ("tokens.json", '{"format_version": 99}', "upgrade moelm")],
)
def test_damaged_or_newer_data_is_refused(data, tmp_path, file, content, cause):
    folder = shutil.copytree(data.folder, tmp_path / "copy")
    (folder / file).write_text(content)
    with pytest.raises(MoelmError, match=cause):
        TokenData(folder)


def test_tokenizing_ahead_keeps_the_order_around_long_documents(data, monkeypatch):
    monkeypatch.setattr(documents, "ENCODE_BATCH", 500)
    texts = [f"{number} and " * (200 if number % 37 == 0 else 3) for number in range(100)]
    found = documents.tokenize_ahead((documents.Document(text, "any") for text in texts), data.tokenizer)
    assert [data.tokenizer.decode(each.ids.tolist()) for each in found] == texts


def test_a_sample_of_uneven_documents_is_not_far_too_small(tmp_path, data):
    lengths = [500 if number % 4 == 3 else 5 for number in range(40)]
    write_tokens(
        tmp_path, data.tokenizer, (("val", documents.Tokenized(np.ones(n), n, "a")) for n in lengths), domains=["a"]
    )
    for asked in (10, 300, 700, 1300, 2600, 5000):
        found = sum(len(ids) + 1 for ids, _, _ in TokenData(tmp_path).documents("val", asked))
        assert asked / 2 <= found <= max(2 * asked, 1100)
    assert not list(TokenData(tmp_path).documents("train", 10))
