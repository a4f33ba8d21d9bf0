"""The processes of one run. A process started without torchrun is a world of one, in which nothing is sent."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch import distributed as dist

from moelm.errors import MoelmError, first_line
from moelm.hardware import choose_device

Result = TypeVar("Result")


class World(NamedTuple):
    device: torch.device
    rank: int = 0
    size: int = 1
    hosts: Any = None
    """A group on the CPUs, whose ranks wait for as long as the first may take to prepare a corpus."""

    @classmethod
    @contextmanager
    def joined(cls, device: str) -> Iterator["World"]:
        if int(os.environ.get("WORLD_SIZE", 1)) == 1:
            yield cls(choose_device(device))
            return
        on_gpus = device.startswith("cuda") or (device == "auto" and torch.cuda.is_available())
        hardware = choose_device(f"cuda:{os.environ['LOCAL_RANK']}" if on_gpus else "cpu")
        if on_gpus:
            torch.cuda.set_device(hardware)
        dist.init_process_group("nccl" if on_gpus else "gloo")
        try:
            hosts = dist.new_group(backend="gloo", timeout=timedelta(days=2))
            yield cls(hardware, dist.get_rank(), dist.get_world_size(), hosts)
        except RuntimeError as error:
            if not isinstance(error, dist.DistError) and "gloo" not in str(error):
                raise
            raise MoelmError(f"another rank has stopped ({first_line(error)[-120:]}); --resume continues") from error
        dist.barrier(hosts)
        dist.destroy_process_group()
        time.sleep(0.2)  # gloo's threads free their last tensors late, and abort if Python has begun to exit by then.

    def sum(self, tensor: Tensor) -> Tensor:
        """The sum over the ranks, in place."""
        if self.size > 1:
            dist.all_reduce(tensor)
        return tensor

    def largest(self, *values: float) -> list[float]:
        """Each value's maximum over the ranks, so that all take the same decision. It waits for no GPU."""
        if self.size == 1:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, self.hosts)
        return tensor.tolist()

    def first(self, work: Callable[[], Result]) -> Result | None:
        """The first rank does the work and gets its result. The others wait, and fail if it does."""
        result, failure = None, None
        try:
            if self.rank == 0:
                result = work()
        except (MoelmError, OSError) as error:
            failure = error
        if self.largest(failure is not None)[0]:
            raise failure or MoelmError("the first rank has stopped with an error")
        return result
