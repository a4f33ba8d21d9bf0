import os

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is first imported.
# The problems are tiny, and the tests run side by side.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)

from hypothesis import settings

from moelm.data.prepare import prepare
from moelm.data.sources import Reader
from tests.helpers import train, write_corpus

settings.register_profile("quick", max_examples=30, deadline=None, derandomize=True, database=None)
settings.load_profile("quick")


def pytest_collection_modifyitems(items):
    for item in items:
        if "gpu" in item.keywords and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU"))


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("corpus") / "corpus.jsonl")


@pytest.fixture(scope="session")
def data(corpus, tmp_path_factory):
    return prepare(Reader([corpus]), tmp_path_factory.mktemp("data") / "tokens", vocab_size=300)


@pytest.fixture(scope="session")
def run(data, tmp_path_factory):
    """The folder of a finished run whose model has learnt the corpus's grammar."""
    return train(data.folder, tmp_path_factory.mktemp("run") / "run", "train.steps=120", "model.max_seq_len=64").folder
