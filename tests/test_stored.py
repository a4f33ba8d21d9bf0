"""What each format version stored still opens, whole. The folders in tests/stored are never written again."""

import json
import shutil
from pathlib import Path

import pytest

import moelm
from moelm import checkpoint
from moelm.data import store
from moelm.data.sources import Reader
from moelm.train import open_run
from tests.helpers import write_corpus

VERSIONS = range(1, max(checkpoint.FORMAT_VERSION, store.FORMAT_VERSION) + 1)


@pytest.mark.parametrize("version", VERSIONS)
def test_a_stored_run_gives_the_same_results_and_resumes(version, tmp_path):
    folder = shutil.copytree(Path(__file__).with_name("stored") / f"version-{version}", tmp_path / "copy")
    expected, data = json.loads((folder / "expected.json").read_text()), store.TokenData(folder / "tokens")
    texts = [
        (data.tokenizer.decode(ids.tolist()), domain)
        for split in store.SPLITS
        for ids, _, domain in data.documents(split)
    ]
    assert sorted(texts) == sorted(Reader([write_corpus(tmp_path / "corpus.jsonl", expected["documents"])]))

    lm = moelm.load(folder / "run", "cpu")
    assert lm.evaluate(data.folder)["loss"] == pytest.approx(expected["loss"], rel=1e-5)
    assert lm.trace("The cat").experts.tolist() == expected["experts"]

    words = [f"{key}={value}" for key, value in lm.settings.flat().items()] + ["train.steps=20"]
    with open_run("nano", [data.folder], folder / "run", words, resume=True, device="cpu") as trainer:
        assert next(iter(trainer)).step == 10
        *_, last = trainer
    assert last.record["val_loss"] < expected["loss"]
