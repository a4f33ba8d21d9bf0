"""The sparse mixture-of-experts layer. It needs only torch, and works in any model."""

from moelm.moe.layer import MoE
from moelm.moe.routing import Routing

__all__ = ["MoE", "Routing"]
