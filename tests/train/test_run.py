import json
import math
import os
import random
import shutil
from itertools import count
from pathlib import Path

import pytest
import safetensors.torch

import moelm
from moelm import MoelmError
from moelm.checkpoint import Checkpoint, step_folders
from moelm.data.prepare import prepare
from moelm.data.sources import Reader
from moelm.train import open_run
from moelm.train.folder import best_checkpoint
from tests.helpers import SMALL, same_tensors, train, write_corpus


def log(folder):
    return [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]


def test_a_run_learns_and_logs(run, data):
    first, *_, last = log(run)
    assert first["loss"] == pytest.approx(math.log(320))
    assert (last["step"], last["tokens"]) == (120, 120 * 8 * 32)
    assert last["val_loss"] < 1.2
    assert last["val_loss"] == pytest.approx(moelm.load(run, "cpu").evaluate(data.folder)["loss"])
    assert set(last["val_domains"]) == {"tales", "sums"}
    assert [sum(load) for load in last["load"]] == pytest.approx([1, 1], abs=1e-4)
    assert {"tokens_per_second", "seconds_left", "dropped_share", "balance_loss", "z_loss"} < set(last)


@pytest.mark.parametrize(
    ("word", "dtype"),
    [
        ("train.optimizer=adamw", "bf16"),
        ("moe.n_experts=1", "fp32"),
        ("moe.top_k=1", "fp16"),
        ("model.tie_embeddings=true", "fp32"),
        ("moe.router=hash", "fp32"),
        ("moe.overflow=backup moe.d_shared=8 moe.activation=gelu model.qk_norm=true", "fp32"),
        ("moe.scoring=sigmoid moe.balance=bias moe.noise=0.5 model.qkv_bias=true", "fp32"),
    ],
)
def test_other_recipes_learn(data, tmp_path, word, dtype):
    assert train(data.folder, tmp_path, "train.steps=40", *word.split(), dtype=dtype).record["val_loss"] < 4


def test_logging_evaluating_saving_and_tracing_change_no_weight(data, tmp_path):
    plain = train(data.folder, tmp_path / "plain", "train.steps=8")
    busy = ["train.steps=8", "train.log_every=1", "train.eval_every=2", "train.save_every=1", *SMALL]
    with open_run("nano", [data.folder], tmp_path / "busy", busy, device="cpu", dtype="fp32") as trainer:
        for _ in trainer:
            lm = moelm.load(trainer.folder, "cpu")
            lm.trace(lm.generate("The", max_tokens=2))
    assert same_tensors(trainer.model.state_dict(), plain.model.state_dict())
    assert [folder.name for folder in step_folders(trainer.folder)] == ["step-000007", "step-000008"]


def test_minutes_end_a_run_and_drive_its_schedule(data, tmp_path, monkeypatch):
    ticks = count()
    monkeypatch.setattr("moelm.train.trainer.perf_counter", lambda: next(ticks))
    trainer = train(data.folder, tmp_path, "train.minutes=1")
    assert 60 <= trainer.seconds <= 63
    assert trainer.record["lr_factor"] < 0.1
    assert "val_loss" in trainer.record


def test_a_finished_run_is_refused_left_alone_or_extended(data, tmp_path):
    train(data.folder, tmp_path, "train.steps=3", resume=True)
    with pytest.raises(MoelmError, match="already holds a run; pass --resume"):
        train(data.folder, tmp_path, "train.steps=3")
    assert train(data.folder, tmp_path, resume=True).step == 3
    assert train(data.folder, tmp_path, "train.steps=5", resume=True).changes == ["train.steps was 3 and is now 5"]
    assert Checkpoint(tmp_path).folder.name == "step-000005"


def test_resuming_keeps_the_settings_that_are_not_given_again(data, tmp_path):
    words = ("train.save_every=1", "train.keep_checkpoints=none", "moe.capacity_factor=none", "train.optimizer=adamw")
    train(data.folder, tmp_path, "train.steps=3", *words)
    assert train(data.folder, tmp_path, "train.tokens=1024", resume=True).changes == [
        "train.steps was 3 and is now None",
        "train.tokens was None and is now 1024",
    ]
    assert len(step_folders(tmp_path)) == 4
    with pytest.raises(MoelmError, match="is a checkpoint"):
        train(data.folder, tmp_path / "step-000004", resume=True)


def test_resuming_as_another_run_is_refused(data, tmp_path):
    train(data.folder, tmp_path / "run", "train.steps=2")
    other = write_corpus(tmp_path / "other.jsonl", seed=1)
    same_tokenizer = prepare(Reader([other]), tmp_path / "same", tokenizer=data.tokenizer).folder
    own_tokenizer = prepare(Reader([other]), tmp_path / "own", 301).folder
    for source, words, cause in [
        (data.folder, ["moe.n_experts=6"], "moe.n_experts was 4 and is now 6"),
        (data.folder, ["train.batch_size=4"], "train.batch_size was 8"),
        (same_tokenizer, [], "other data"),
        (own_tokenizer, [], "another tokenizer"),
        (other, [], "prepared folder"),
    ]:
        with pytest.raises(MoelmError, match=cause):
            train(source, tmp_path / "run", *words, resume=True)
    with pytest.raises(MoelmError, match="another tokenizer"):
        train(own_tokenizer, tmp_path / "new", init=tmp_path / "run")


def test_init_takes_the_shape_weights_and_tokenizer_of_a_checkpoint(run, corpus, tmp_path):
    with open_run("nano", [corpus], tmp_path / "new", ["train.seq_len=32"], init=run, device="cpu") as trainer:
        assert same_tensors(trainer.model.state_dict(), moelm.load(run, "cpu").model.state_dict())
        assert trainer.step == 0
    with pytest.raises(MoelmError, match=r"model\.n_layers was 2 and is now 3"):
        train(corpus, tmp_path / "deeper", "model.n_layers=3", init=run)


def test_a_source_is_prepared_once_and_resumes(corpus, tmp_path):
    whole = train(corpus, tmp_path / "whole", "train.steps=6")
    train(corpus, tmp_path / "halves", "train.steps=6", stop_at=3)
    resumed = train(corpus, tmp_path / "halves", resume=True)
    assert same_tensors(resumed.model.state_dict(), whole.model.state_dict())


def test_a_folder_takes_one_run_at_a_time_and_keeps_other_people_s_files(data, tmp_path):
    with open_run("nano", [data.folder], tmp_path / "run", SMALL), pytest.raises(MoelmError, match="another process"):
        train(data.folder, tmp_path / "run", resume=True)
    (tmp_path / "log.jsonl").write_text("mine")
    with pytest.raises(MoelmError, match="would be overwritten"):
        train(data.folder, tmp_path)
    assert (tmp_path / "log.jsonl").read_text() == "mine"


def test_divergence_ends_the_run_and_spares_the_last_checkpoint(data, tmp_path):
    train(data.folder, tmp_path, "train.steps=4")
    with pytest.raises(MoelmError, match=r"diverged.*step-000004"):
        train(data.folder, tmp_path, "train.steps=99", "train.matrix_lr=1e30", "train.save_every=2", resume=True)
    assert math.isfinite(moelm.load(tmp_path, "cpu").evaluate(data.folder)["loss"])


def test_failing_at_each_write_or_rename_leaves_the_last_checkpoint(data, tmp_path, monkeypatch):
    """The folder is copied at the moment of failure, since a killed process cleans nothing up."""
    words = ("train.steps=4", "train.keep_checkpoints=1")
    expected = train(data.folder, tmp_path / "whole", *words).model.state_dict()
    train(data.folder, tmp_path / "start", *words, stop_at=2)
    writes = [
        (Path, "write_text"),
        (Path, "replace"),
        (Path, "rename"),
        (os, "fsync"),
        (safetensors.torch, "save_file"),
    ]
    for failing in count():
        folder, killed = shutil.copytree(tmp_path / "start", tmp_path / f"run{failing}"), tmp_path / f"killed{failing}"

        def sabotaged(write, calls=count(), failing=failing, folder=folder, killed=killed):  # noqa: B008
            def call(*args, **kwargs):
                if next(calls) == failing:
                    shutil.copytree(folder, killed)
                    raise OSError("No space left on device")
                return write(*args, **kwargs)

            return call

        with monkeypatch.context() as patch:
            for owner, name in writes:
                patch.setattr(owner, name, sabotaged(getattr(owner, name)))
            try:
                train(data.folder, folder, *words, resume=True)
                break
            except OSError:
                pass
        for survivor in (folder, killed):
            assert same_tensors(train(data.folder, survivor, *words, resume=True).model.state_dict(), expected)
            assert [record["step"] for record in log(survivor)] == [1, 2, 3, 4]
            assert not list(survivor.glob(".*.partial"))
    assert failing >= 10


def test_an_overfitted_run_keeps_its_best_its_newest_and_its_snapshots(tmp_path):
    pick = random.Random(0).choices
    (tmp_path / "noise.json").write_text(json.dumps(["".join(pick("abcdefgh ", k=60)) for _ in range(30)]))
    trainer = train(tmp_path / "noise.json", tmp_path / "run", "train.steps=100", "model.vocab_size=257")
    best, scored = best_checkpoint(trainer.folder), [record for record in log(trainer.folder) if "val_loss" in record]
    assert trainer.overfitted
    assert best.training["record"] == min(scored, key=lambda record: record["val_loss"])
    steps = [int(folder.name[5:]) for folder in step_folders(trainer.folder)]
    assert {10, 30, 100} <= set(steps)
    assert len(steps) <= 5
    assert len(list(trainer.folder.glob("*/optimizer.safetensors"))) == 2


def test_thinning_spares_a_checkpoint_that_holds_someone_s_file(data, tmp_path):
    train(data.folder, tmp_path, "train.steps=6", "train.save_every=1", stop_at=2)
    (tmp_path / "step-000001/notes.txt").write_text("mine")
    train(data.folder, tmp_path, "train.save_every=1", resume=True)
    assert [folder.name[-1] for folder in step_folders(tmp_path)] == ["1", "5", "6"]


def test_resuming_after_the_source_has_changed_is_refused(tmp_path):
    train(write_corpus(tmp_path / "a.jsonl"), tmp_path / "run", "train.steps=2")
    with pytest.raises(MoelmError, match="other data than"):
        train(write_corpus(tmp_path / "a.jsonl", seed=1), tmp_path / "run", "train.steps=4", resume=True)


@pytest.mark.gpu
def test_a_gpu_run_takes_the_kernels_and_a_graph_and_opens_on_a_cpu(data, tmp_path):
    options = {"device": "cuda", "dtype": "auto", "resume": True}
    train(data.folder, tmp_path, "train.steps=120", "train.eval_every=20", stop_at=50, **options)
    trainer = train(data.folder, tmp_path, **options)
    assert (trainer.train_step.backend.name, trainer.train_step.graphed) == ("triton", True)
    assert trainer.record["val_loss"] < 1.2
    for device in ("cpu", "cuda"):
        lm = moelm.load(tmp_path, device)
        assert lm.evaluate(data.folder)["loss"] == pytest.approx(trainer.record["val_loss"], rel=0.03)
        assert len(lm.generate("The cat", 8, temperature=0)) >= 8
