import bz2
import csv
import gzip
import io
import json
import lzma
import os
import re

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from moelm import MoelmError
from moelm.data import files, hub, sources
from moelm.data.documents import cut
from moelm.data.sources import Reader

TEXTS = ['The café’s "menu", for once;\nis on two lines.', "NA", "007", "She said “très bien” and left the château."]
RECORDS = [{"id": number, "text": text} for number, text in enumerate(TEXTS)]
JSONL = "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS)


def table(delimiter=",", header=("id", "text")):
    stream = io.StringIO()
    csv.writer(stream, delimiter=delimiter, lineterminator="\n").writerows([header, *enumerate(TEXTS)])
    return stream.getvalue()


def parquet():
    stream = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(RECORDS), stream)
    return stream.getvalue()


def saved(folder, name, content):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def texts(*arguments, **options):
    return [document.text for document in Reader(arguments, **options)]


FILES = {
    "a.jsonl": JSONL,
    "x[1] é=2.JSONL": JSONL,
    "bom-crlf.jsonl": ("\ufeff" + JSONL.replace("\n", "\r\n\r\n")).encode(),
    "a.jsonl.gz": gzip.compress(JSONL.encode()),
    "a.jsonl.bz2": bz2.compress(JSONL.encode()),
    "a.jsonl.xz": lzma.compress(JSONL.encode()),
    "a.jsonl.zst": pa.compress(JSONL.encode(), "zstd", asbytes=True),
    "records.json": json.dumps(RECORDS, indent=2),
    "strings.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"version": 1, "tags": ["a"], "data": RECORDS}),
    "lines.json": JSONL,
    "utf-16.json": json.dumps(RECORDS, ensure_ascii=False).encode("utf-16"),
    "a.csv": table(),
    "spaced.csv": re.sub(r"(?m)^(id|\d),", r"\1, ", table()),
    "semicolons.csv": table(";", ("ID", " Text")),
    "title.csv": "Exported, with care\n\n" + table() + ",\n\n",
    "windows.csv": table().replace("\n", "\r\n").encode("cp1252"),
    "a.tsv": table("\t").encode("utf-16"),
    "a.csv.gz": gzip.compress(table().encode()),
    "a.parquet": parquet(),
    "a.parquet.gz": gzip.compress(parquet()),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_documents(tmp_path, name):
    assert texts(saved(tmp_path, name, FILES[name])) == TEXTS


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_text_file_is_one_document(tmp_path, encoding):
    text = "\n".join(TEXTS)
    assert texts(saved(tmp_path, "a.txt", text.replace("\n", "\r\n").encode(encoding))) == [text]


LONG = "A sentence that is long enough to be prose, and to be no heading at all"


@pytest.mark.parametrize(
    ("name", "content", "expected"),
    [
        ("a.csv", f'id,type,body\n1,post,"{LONG}"\n2,text,"{LONG}"\n3,post,"{LONG}"\n', [LONG] * 3),
        ("a.csv", f"My export\nid;body\n1;{LONG}\n2;{LONG}\n", [LONG] * 2),
        ("a.csv", f'My export,\n,body\n0,"{LONG}"\n', [LONG]),
        ("a.csv", f'"{LONG}"\n"{LONG}!"\n', [LONG, LONG + "!"]),
        ("a.tsv", 'id\ttext\n1\t"An open quote\n2\t"Hi" she said\n', ['"An open quote', '"Hi" she said']),
        ("a.json", json.dumps({"about": LONG * 2, "tags": ["x"], "data": [{"body": LONG}]}), [LONG]),
        ("a.txt", "foo ~{abcd~} bar", ["foo ~{abcd~} bar"]),
    ],
)
def test_files_whose_shape_could_mislead(tmp_path, name, content, expected):
    assert texts(saved(tmp_path, name, content)) == expected


def test_a_folder_s_configs_and_pictures_are_skipped_even_with_a_named_encoding(tmp_path):
    for name, content in {
        "a.py": "x = 1",
        "package.json": '{"name": "x"}',
        "p.png": b"\x89PNG\r\n\x1a\n\0\0\0\r",
    }.items():
        saved(tmp_path, name, content)
    reader = Reader([tmp_path], encoding="latin-1")
    assert [document.text for document in reader] == ["x = 1"]
    assert reader.skipped == {"binary": 1, "JSON without a text field": 1}


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs a named pipe")
def test_a_pipe_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(MoelmError, match="is a pipe"):
        texts(tmp_path / "pipe")


def test_a_named_encoding_is_obeyed(tmp_path):
    assert texts(saved(tmp_path, "a.txt", "да".encode("koi8-r")), encoding="koi8-r") == ["да"]


def test_an_accent_after_the_sample_and_a_file_longer_than_a_piece(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "SAMPLE", 100)
    monkeypatch.setattr(files, "TEXT_PIECE", 100)
    text = "A plain paragraph.\n\n" * 30 + "é"
    pieces = texts(saved(tmp_path, "a.txt", text))
    assert "".join(pieces) == text
    assert all(len(piece) <= 100 and piece.endswith(("\n\n", "é")) for piece in pieces)


@given(st.lists(st.text("ab \n", max_size=60)), st.integers(1, 25))
def test_cutting_loses_nothing(blocks, limit):
    pieces = list(cut(blocks, limit))
    assert "".join(pieces) == "".join(blocks)
    assert max(map(len, pieces)) <= limit


def test_domains_come_from_the_label_then_the_field_then_the_name(tmp_path):
    path = saved(tmp_path, "news.jsonl.gz", gzip.compress(b'{"text": "a", "domain": "sport"}\n{"text": "b"}'))
    assert [document.domain for document in Reader([path, f"mine={path}"])] == ["sport", "news", "mine", "mine"]


def test_a_folder_is_read_in_order_and_what_is_left_out_is_counted(tmp_path):
    contents = {"b.md": "two", "a/z.txt": "one", "empty.txt": "", ".git/x": "no", "p.png": b"\x89PNG\r\n\x1a\n\0\0\0\r"}
    for name, content in contents.items():
        saved(tmp_path / "notes", name, content)
    (tmp_path / "notes/a/loop").symlink_to(tmp_path / "notes")
    reader = Reader([tmp_path / "notes"])
    assert list(reader) == [("one", "notes"), ("two", "notes")]
    assert reader.skipped == {"empty": 1, "hidden": 1, "binary": 1, "not text": 1}


def test_text_fields_are_joined_or_found(tmp_path):
    long = "A sentence that is long enough to be prose."
    pairs = saved(tmp_path, "pairs.jsonl", json.dumps({"q": long, "a": long.upper()}))
    single = saved(tmp_path, "single.csv", f"year,name,texts\n1789,George W,{long}")
    assert texts(single) == [long]
    assert texts(tmp_path, text_fields=["q", "A"]) == [f"{long}\n\n{long.upper()}", long]
    for source, fields, missing in [(pairs, [], "text"), (pairs, ["q", "b"], "b"), (single, ["txts"], "txts")]:
        with pytest.raises(MoelmError, match=f"no field '{missing}'; choose with --text-field from: (q, a|year)"):
            texts(source, text_fields=fields)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.jsonl", '{"text": "a"}\n{"text": \n', "a.jsonl, line 2: not valid JSON"),
        ("a.jsonl", '{"text": ["a"]}', "line 1: expected text, found list"),
        ("a.jsonl", '{"text": null}\n{"text": " "}', "corpus is empty"),
        ("a.jsonl", "", "corpus is empty"),
        ("a.csv", "", "corpus is empty"),
        ("a.csv", 'id,text\n1,"open\n2,b\n', "a.csv, line 3"),
        ("a.csv", "id,text\n1,hello, world\n", "a.csv, line 2: 3 cells"),
        ("a.json", '[{"text": "a"}, {"te', "cannot read.*a.json"),
        ("a.json", '{"test": [{"text": "a"}], "train": [{"text": "b"}]}', r"several lists of records \(test, train\)"),
        ("a.txt.gz", gzip.compress(b"some text", mtime=0)[:-9], "cannot read.*a.txt.gz"),
        ("a.parquet", "not parquet", "cannot read.*a.parquet"),
        ("a.bin", bytes(range(32)) * 9, "not a text file"),
    ],
)
def test_a_bad_file_is_explained(tmp_path, name, content, cause):
    with pytest.raises(MoelmError, match=cause):
        texts(saved(tmp_path, name, content))


def test_limits(tmp_path, monkeypatch):
    path = saved(tmp_path, "a.jsonl", "".join(f'{{"text": "{n:05}", "domain": {n}}}\n' for n in range(1100)))
    assert texts(path, max_bytes=12) == ["00000", "00001", "00"]
    with pytest.raises(MoelmError, match="more than 1024 domains"):
        texts(path)
    monkeypatch.setattr(sources, "MAX_DOCUMENT", 4)
    with pytest.raises(MoelmError, match="5 characters; the limit is 4"):
        texts(path)


def test_the_python_corpus_keeps_code_and_prose_apart():
    corpus = {"code": "", "prose": ""}
    for text, domain in Reader(["python"], max_bytes=2_000_000):
        corpus[domain] += text
    docstring = "A decorator indicating abstract methods."
    assert "def abstractmethod(funcobj):" in corpus["code"]
    assert docstring in corpus["prose"]
    assert docstring not in corpus["code"]


def test_hub_data_sets_go_through_datasets(tmp_path, monkeypatch):
    """`datasets` takes OWNER/NAME for a local folder if there is one."""
    datasets = pytest.importorskip("datasets")
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)
    saved(tmp_path, "roneneldan/TinyStories/train.parquet", parquet())
    (tmp_path / "some/nothing").mkdir(parents=True)
    assert list(Reader(["tinystories"])) == [(text, "tinystories") for text in TEXTS]
    assert list(Reader(["hf:roneneldan/TinyStories:default"])) == [(text, "TinyStories") for text in TEXTS]
    with pytest.raises(MoelmError, match=r"cannot read hf:some/nothing.*download its files"):
        texts("hf:some/nothing")


def test_wikitext_s_lines_become_articles():
    first = ["", " = A = \n", "", " Body \n", "", " = = Part = = \n", "", " x \n", " = not a title = \n", " y \n", ""]
    second = [" = B = \n", "", " More \n"]
    articles = hub._articles({"text": line} for line in first + second)
    assert "|".join(article["text"] for article in articles).lstrip("|") == "".join([*first, "|", *second])
