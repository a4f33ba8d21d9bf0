"""Pretraining. `open_run` gives a `Trainer`, and iterating over that trains."""

from moelm.train.run import open_run
from moelm.train.trainer import Trainer, Update

__all__ = ["Trainer", "Update", "open_run"]
