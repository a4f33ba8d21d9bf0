"""The error for anything that the user can put right."""

from collections.abc import Iterable
from difflib import get_close_matches


class MoelmError(ValueError):
    """Bad input or an impossible request. The message is one line that names the cause."""


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote in ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__


def suggest(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the closest known one, or all of them."""
    names = list(known)
    close = get_close_matches(name, names, n=1, cutoff=0.75)
    return f"did you mean {close[0]}?" if close else f"choose from {', '.join(names)}"
