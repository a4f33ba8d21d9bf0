"""What only a process of its own can show."""

import json
import os
import signal
import socket
import subprocess
import sys
import time

import pytest

from moelm.checkpoint import Checkpoint
from tests.helpers import SMALL, train

MOELM = (sys.executable, "-m", "moelm")


def train_command(data, out, *words):
    return [
        *MOELM,
        "train",
        "nano",
        "--data",
        data.folder,
        "--out",
        out,
        "--device=cpu",
        "--dtype=fp32",
        *SMALL,
        *words,
    ]


def stored(run):
    return [(Checkpoint(run).folder / name).read_bytes() for name in ("model.safetensors", "optimizer.safetensors")]


def test_help_inspect_and_prepare_never_import_torch(corpus, tmp_path):
    for words in (["--help"], ["train", "--help"], ["inspect", "small"], ["prepare", corpus, "--out", tmp_path / "d"]):
        command = [sys.executable, "-X", "importtime", "-m", "moelm", *words]
        lines = subprocess.run(command, capture_output=True, text=True, check=True).stderr.splitlines()
        imported = {line.split("|")[-1].strip() for line in lines}
        assert "typer" in imported
        assert "torch" not in imported


def test_a_new_process_resumes_bit_for_bit_inside_the_second_pass(data, tmp_path):
    per_pass = data.n_tokens("train") // (8 * 32)
    words = (
        f"train.steps={2 * per_pass + 5}",
        "moe.noise=0.5",
        "moe.balance=bias",
        "train.micro_batch_size=2",
        "moe.capacity_factor=1.0",
    )
    assert train(data.folder, tmp_path / "whole", *words).record["dropped_share"] > 0
    assert train(data.folder, tmp_path / "halves", *words, stop_at=per_pass + 7).step == per_pass + 7
    subprocess.run(train_command(data, tmp_path / "halves", "--resume", *words[1:3], words[-1]), check=True)
    assert stored(tmp_path / "halves") == stored(tmp_path / "whole")


@pytest.mark.skipif(os.name != "posix", reason="sends a POSIX signal")
def test_sigterm_saves_and_then_exits(data, tmp_path):
    command = train_command(data, tmp_path, "train.minutes=5", "train.save_every=1000000")
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if line.startswith("step "))
        process.terminate()
        assert "--resume continues" in process.communicate(timeout=60)[1]
    assert process.returncode == 128 + signal.SIGTERM
    assert Checkpoint(tmp_path).training["record"]["step"] >= 1


def test_without_a_compiler_it_trains_and_says_so(data, tmp_path):
    environment = os.environ | {"CXX": str(tmp_path / "absent"), "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}
    command = train_command(data, tmp_path / "run", "train.steps=2", "train.compile=true", "--json")
    result = subprocess.run(command, capture_output=True, text=True, check=True, env=environment)
    assert json.loads(result.stdout)["step"] == 2
    assert "uncompiled" in result.stderr
    assert "C++ compiler" in result.stderr


def test_a_compiled_run_matches_a_plain_one_and_resumes_bit_for_bit(data, tmp_path):
    words = ("train.steps=8", "train.eval_every=3")
    whole = train(data.folder, tmp_path / "whole", *words, "train.compile=true")
    if not whole.train_step.compiled:
        pytest.skip(whole.train_step.compile_fault)
    plain = train(data.folder, tmp_path / "plain", *words)
    assert whole.record["val_loss"] == pytest.approx(plain.record["val_loss"], rel=1e-4)
    train(data.folder, tmp_path / "halves", *words, "train.compile=true", stop_at=4)
    subprocess.run(train_command(data, tmp_path / "halves", "--resume"), check=True)
    assert stored(tmp_path / "halves") == stored(tmp_path / "whole")


@pytest.mark.skipif(os.name != "posix", reason="sends POSIX signals and limits the size of files")
def test_a_killed_or_cramped_prepare_leaves_nothing_that_passes_for_whole(corpus, tmp_path):
    import resource

    def cramp():
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, 5000))

    out = tmp_path / "out"
    for stop, n_left in ((signal.SIGTERM, 0), (signal.SIGKILL, 1)):
        with subprocess.Popen([*MOELM, "prepare", "python", "--out", out]) as process:
            while not list(tmp_path.iterdir()):
                time.sleep(0.02)
            time.sleep(0.1)
            process.send_signal(stop)
        assert (out.exists(), len(list(tmp_path.iterdir()))) == (False, n_left)
    result = subprocess.run([*MOELM, "prepare", corpus, "--out", out], preexec_fn=cramp, capture_output=True, text=True)
    assert result.stderr == "error: [Errno 27] File too large\n"
    assert not list(tmp_path.iterdir())


def test_an_unreachable_hub_says_how_to_use_local_files(corpus, tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        hub = {"HF_ENDPOINT": f"http://127.0.0.1:{closed.getsockname()[1]}", "HF_HOME": str(tmp_path), "NO_PROXY": "*"}
        for words in (
            ["prepare", "tinystories", "--out=o"],
            ["prepare", corpus, "--out=o", "--tokenizer=a/b"],
            ["inspect", "a/b"],
        ):
            result = subprocess.run(
                [*MOELM, *words], env=os.environ | hub, cwd=tmp_path, capture_output=True, text=True
            )
            assert result.stderr.count("\n") == 1
            assert result.stderr.endswith("give their folder instead\n")
