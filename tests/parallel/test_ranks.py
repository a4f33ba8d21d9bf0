"""Real ranks on loopback, against one process."""

import json
import os
import socket
import subprocess
import sys
from itertools import takewhile
from pathlib import Path
from statistics import mean

import psutil
import pytest
import torch

import moelm
from moelm.checkpoint import Checkpoint, save_checkpoint
from moelm.config import lay_out
from tests.helpers import SMALL, random_model, relative_error, train

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")
COMMON = ("train.steps=4", "train.log_every=1", "moe.capacity_factor=none", "train.grad_clip=0.1")
ENVIRONMENT = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "GLOO_SOCKET_IFNAME": "lo"}
# Each case's own settings, and its layout on 2 and on 4 ranks.
CASES = {
    "data": ("moe.aux_loss_weight=1", "", ""),
    "sharded": ("moe.n_experts=3 moe.d_shared=6 moe.balance=bias", "parallel.shard=true", "parallel.shard=true"),
    "experts": ("moe.aux_loss_weight=1", "parallel.experts=2", "parallel.experts=2"),
    "idle": ("moe.n_experts=8 moe.balance=bias train.recompute=true", "parallel.experts=2", "parallel.experts=4"),
    "adamw": ("train.optimizer=adamw model.tie_embeddings=true", "parallel.shard=true", "parallel.experts=4"),
}


def torchrun(n_ranks, *words):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    where = ("--master-addr=127.0.0.1", f"--master-port={port}", f"--nproc-per-node={n_ranks}")
    return [sys.executable, "-m", "torch.distributed.run", *where, *map(str, words)]


def log(folder):
    return [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]


def test_2_and_4_ranks_train_as_one_process_does_and_resume_each_other(data, tmp_path):
    """Each case runs on one process; and for two steps on 2 ranks, followed by two on 4."""
    for name, (words, *_) in CASES.items():
        model = random_model(*words.split())
        for layer in model.moe_layers if name == "idle" else ():
            layer.selection_bias[3:] = -9  # Five experts, and with them whole ranks, get no token.
        save_checkpoint(tmp_path / f"{name}-start", model.settings, model.state_dict().items(), data.tokenizer)
        train(data.folder, tmp_path / f"{name}-alone", *COMMON, *words.split(), init=tmp_path / f"{name}-start")

    for n_ranks, stop_at in ((2, 2), (4, None)):
        runs = [
            {
                "data": str(data.folder),
                "out": str(tmp_path / name),
                "words": [*COMMON, *case[0].split(), *case[n_ranks // 2].split()],
                "options": {"init": str(tmp_path / f"{name}-start"), "resume": True, "stop_at": stop_at},
            }
            for name, case in CASES.items()
        ]
        command = torchrun(n_ranks, Path(__file__).with_name("ranks.py"), json.dumps(runs))
        subprocess.run(command, env=ENVIRONMENT, check=True, timeout=300)
        for name in ("data", "sharded", "experts"):
            found = [json.loads((tmp_path / name / f"rank-{rank}.json").read_text()) for rank in range(n_ranks)]
            for key, planned in lay_out(Checkpoint(tmp_path / name).settings, n_ranks, itemsize=4)._asdict().items():
                if key != "all_to_all_bytes" or stop_at:  # The second pair of steps ends with an evaluation.
                    assert mean(each[key] for each in found) == pytest.approx(planned, rel=0.05), (name, key)

    for name in CASES:
        for ours, alone in zip(log(tmp_path / name), log(tmp_path / f"{name}-alone"), strict=True):
            for key in alone.keys() & {"loss", "balance_loss", "z_loss", "grad_norm", "val_loss"}:
                assert ours[key] == pytest.approx(alone[key], rel=1e-4), (name, key)
            assert (ours["load"], ours["grad_norm"] > 0.1) == (alone["load"], True)
        start, alone, spread = (
            moelm.load(tmp_path / (name + end), "cpu").model.state_dict() for end in ("-start", "-alone", "")
        )
        for key, before in start.items():
            assert relative_error(spread[key] - before, alone[key] - before) < 5e-3, (name, key)
    assert not torch.tensor(log(tmp_path / "idle")[-1]["load"])[:, 3:].any()


def test_a_killed_rank_ends_the_job_and_the_run_resumes(corpus, tmp_path):
    words = ["train", "nano", "--data", corpus, "--out", tmp_path, "--device=cpu", *SMALL, "parallel.experts=2"]
    command = torchrun(2, "-m", "moelm", *words, "train.minutes=5", "train.save_every=1")
    with subprocess.Popen(command, env=ENVIRONMENT, stderr=subprocess.PIPE, text=True) as job:
        lines = list(takewhile(lambda line: not line.startswith("step "), job.stderr))
        psutil.Process(job.pid).children()[-1].kill()
        job.communicate(timeout=60)
    assert job.returncode
    assert sum(line.startswith("ranks    2") for line in lines) == 1
    step = Checkpoint(tmp_path).training["record"]["step"]
    assert train(corpus, tmp_path, f"train.steps={step + 2}", resume=True).step == step + 2
