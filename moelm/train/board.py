"""The log's figures for TensorBoard."""

from collections.abc import Iterator
from typing import Any

from moelm.errors import MoelmError
from moelm.train.trainer import Trainer, Update


def logged(trainer: Trainer) -> Iterator[Update]:
    """The trainer's updates, written on the way to `tensorboard` in its folder."""
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise MoelmError("--tensorboard needs the tensorboard package: pip install tensorboard") from error
    return _updates(trainer, SummaryWriter(trainer.folder / "tensorboard", purge_step=trainer.step + 1))


def _updates(trainer: Trainer, writer: Any) -> Iterator[Update]:
    with writer:
        for update in trainer:
            if record := update.record:
                scalars = {name: value for name, value in record.items() if isinstance(value, float)}
                scalars |= {f"val_loss/{name}": each["loss"] for name, each in record.get("val_domains", {}).items()}
                scalars |= {f"imbalance/{layer}": max(load) * len(load) for layer, load in enumerate(record["load"])}
                for name, value in scalars.items():
                    writer.add_scalar(name, value, update.step)
            yield update
