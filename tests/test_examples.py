"""Each example at a small size."""

import re
import runpy
import sys
from pathlib import Path

import pytest


@pytest.fixture
def example(capsys, monkeypatch):
    def run(name, *words):
        monkeypatch.setattr(sys, "argv", [name, *map(str, words)])
        runpy.run_path(str(Path(__file__).parents[1] / "examples" / name), run_name="__main__")
        return capsys.readouterr().out

    return run


def numbers(pattern, text):
    return [float(found) for found in re.findall(pattern, text)]


def test_clusters_collapse_and_are_cured(example):
    dense, collapsed, cured = (
        numbers(r"([\d.]+)%", line) for line in example("clusters.py", "--steps=300").splitlines()
    )
    assert min(dense[0], collapsed[0], cured[0]) > 35
    assert min(collapsed[1:]) == 0
    assert min(cured[1:]) >= 5


def test_domains(example, corpus, tmp_path):
    out = example("domains.py", corpus, "--steps=12", "--html", tmp_path / "r.html")
    assert [bits < 3 for bits in numbers(r"per byte ([\d.]+)", out)] == [True, True]
    assert sum(numbers(r"(\d+)%", out.splitlines()[-1])) == pytest.approx(200, abs=4)
    assert (tmp_path / "r.html").exists()


def test_recommender(example):
    out = example("recommender.py", "--steps=150")
    assert [loss < 0.6 for loss in numbers(r"log loss ([\d.]+)", out)] == [True, True]
    assert out.count("segment 3") == 2


def test_vision(example):
    assert [score > 35 for score in numbers(r"accuracy ([\d.]+)%", example("vision.py", "--steps=80"))] == [True] * 4
