"""Text generation."""

from moelm.generate.engine import Completion, generate
from moelm.generate.sampling import Sampling

__all__ = ["Completion", "Sampling", "generate"]
