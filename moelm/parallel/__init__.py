"""Training on several ranks, applied to a finished model from outside."""

from moelm.parallel.shards import fill, is_sharded, local, whole
from moelm.parallel.spread import Spread
from moelm.parallel.world import World

__all__ = ["Spread", "World", "fill", "is_sharded", "local", "whole"]
