"""Each expert's colour, the same in a terminal, a notebook and a page. All of them take black text."""

import colorsys

# Okabe and Ito's palette, which colour-blind readers can tell apart, lightened, and with grey for its black.
PALETTE = ("#e69f00", "#9ad4f5", "#2bb58f", "#f0e442", "#4a90d9", "#e8733a", "#dd9cc0", "#d4d4d4")


def colour(expert: int) -> str:
    if expert < len(PALETTE):
        return PALETTE[expert]
    channels = colorsys.hls_to_rgb(expert * 0.618 % 1, 0.66 + expert % 3 * 0.08, 0.65)
    return "#" + "".join(f"{round(255 * channel):02x}" for channel in channels)
