"""Under torchrun: trains the runs that a JSON list describes, and writes what each rank held and sent."""

import json
import os
import sys
from contextlib import contextmanager
from pathlib import Path

import torch
from torch import distributed as dist

from moelm.parallel import World, local
from tests.helpers import train

sent, all_to_all = [], dist.all_to_all_single


def counting(arrived, rows, from_each=None, to_each=None, group=None):
    if to_each:
        sent.append((sum(to_each) - to_each[group.rank()]) * rows.shape[1] * rows.itemsize)
    all_to_all(arrived, rows, from_each, to_each, group)


dist.all_to_all_single = counting
torch.set_num_threads(1)
with World.joined("cpu") as world:
    World.joined = contextmanager(lambda device: (yield world))  # One meeting serves all the runs.
    for run in json.loads(sys.argv[1]):
        sent.clear()
        trainer = train(run["data"], run["out"], *run["words"], **run["options"])
        figures = {
            "weight_bytes": sum(local(each).nbytes for each in trainer.model.parameters()),
            "optimizer_bytes": sum(local(each).nbytes for each in trainer.train_step.optimizer.state.values()),
            "all_to_all_bytes": sum(sent) / trainer.step,
        }
        Path(run["out"], f"rank-{os.environ['RANK']}.json").write_text(json.dumps(figures))
