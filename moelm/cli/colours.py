"""Experts as colours in a terminal."""

import colorsys
from collections.abc import Iterable, Sequence

from rich.text import Text

from moelm.cli.output import console, printable

# Okabe and Ito's palette, which colour-blind readers can tell apart, with grey for its black.
PALETTE = ("#e69f00", "#56b4e9", "#009e73", "#f0e442", "#0072b2", "#d55e00", "#cc79a7", "#bbbbbb")
BARS = " ▁▂▃▄▅▆▇█"


def colour(expert: int) -> str:
    if expert < len(PALETTE):
        return PALETTE[expert]
    channels = colorsys.hls_to_rgb(expert * 0.618 % 1, 0.6 + expert % 3 * 0.1, 0.7)
    return "#" + "".join(f"{round(255 * channel):02x}" for channel in channels)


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
