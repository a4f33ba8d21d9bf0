"""Experts as colours in a terminal."""

from collections.abc import Iterable, Sequence

from rich.text import Text

from moelm.cli.output import console, printable
from moelm.palette import colour

BARS = " ▁▂▃▄▅▆▇█"


def painted(pieces: Iterable[str], experts: Iterable[int]) -> Text:
    """Each piece on its expert's colour. Where there is no colour, as in a file, the expert's number follows it."""
    screen, text = console(), Text()
    for piece, expert in zip(pieces, experts, strict=True):
        if screen.color_system is None or screen.no_color:
            text.append(f"{printable(piece)}[{expert}]")
        else:
            text.append(printable(piece.replace("\n", "↵\n")), f"black on {colour(expert)}")
    return text


def load_shares(load: Sequence[float]) -> Text:
    """`expert:share` for each expert, on its colour: the key to a painted text."""
    return Text(" ").join(
        Text(f"{expert}:{share:.0%}", f"black on {colour(expert)}") for expert, share in enumerate(load)
    )


def load_bars(load: Sequence[float]) -> Text:
    """A bar per expert, half full at an even share and blank only for an unused one."""
    heights = (min(8, max(share > 0, round(4 * share * len(load)))) for share in load)
    return Text.assemble(*((BARS[height], colour(expert)) for expert, height in enumerate(heights)))
