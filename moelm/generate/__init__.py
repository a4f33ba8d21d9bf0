"""Text generation."""

from moelm.generate.completion import Completion
from moelm.generate.engine import Engine
from moelm.generate.sampling import Sampling

__all__ = ["Completion", "Engine", "Sampling"]
