"""Which documents are held out. A document's text alone decides, so exact duplicates stay on one side."""

from collections.abc import Iterable
from hashlib import blake2b

from moelm.data.documents import Document

HELD_OUT_SHARE = 0.02
HELD_OUT_BYTES = 2_000_000


def lot(text: str) -> float:
    """A number in [0, 1) that depends only on the text."""
    return int.from_bytes(blake2b(text.encode(), digest_size=6).digest()) / 2**48


class Split:
    """Holds out the lowest lots. A domain with two different documents or more is found on both sides."""

    def __init__(self, documents: Iterable[Document], n_bytes: int) -> None:
        self._threshold = min(HELD_OUT_SHARE, HELD_OUT_BYTES / n_bytes)
        spans: dict[str, tuple[float, float]] = {}
        for text, domain in documents:
            drawn = lot(text)
            low, high = spans.get(domain, (drawn, drawn))
            spans[domain] = min(low, drawn), max(high, drawn)
        self._trained = {high for _, high in spans.values()}
        self._held = {low for low, _ in spans.values()} - self._trained
        if not self._held and len(self._trained) > 1:  # Every domain is a single document.
            self._held = {min(self._trained)}

    def holds_out(self, drawn: float) -> bool:
        return drawn in self._held or (drawn < self._threshold and drawn not in self._trained)
