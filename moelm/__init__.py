"""Pretrain a small Mixtral-style language model, generate from it, and see its routing.

Shapes throughout: B batch, S sequence, T tokens, D width, F expert width, E experts, K choices, L layers.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from moelm.errors import MoelmError

if TYPE_CHECKING:
    from moelm.api import LanguageModel, load
    from moelm.moe import MoE, Routing

__all__ = ["LanguageModel", "MoE", "MoelmError", "Routing", "load"]

# Imported on first use, so that `moelm --help` does not wait for torch.
_HOMES = {"LanguageModel": "moelm.api", "load": "moelm.api", "MoE": "moelm.moe", "Routing": "moelm.moe"}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'moelm' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
