"""The sparse mixture-of-experts layer. It needs only torch, and works in any model."""

from moelm.moe.layer import Experts, MoE
from moelm.moe.routing import Routing
from moelm.moe.steering import Steer

__all__ = ["Experts", "MoE", "Routing", "Steer"]
