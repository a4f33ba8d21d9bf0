"""Which documents are held out. A document's text decides its side, so exact duplicates stay together."""

from collections import Counter
from collections.abc import Iterable, Mapping
from hashlib import blake2b
from heapq import heappop, heappush

from moelm.data.documents import Document

HELD_OUT_SHARE = 0.02
HELD_OUT_BYTES = 2_000_000


def lot(text: str) -> float:
    """A number in [0, 1) that depends only on the text."""
    return int.from_bytes(blake2b(text.encode(), digest_size=6).digest()) / 2**48


class Split:
    """Each domain gives its lowest lots, up to the same share of its bytes, so that the mix is that of the corpus.

    A domain with two different documents or more is found on both sides.
    """

    def __init__(self, documents: Iterable[Document], domain_bytes: Mapping[str, int]) -> None:
        share = min(HELD_OUT_SHARE, HELD_OUT_BYTES / sum(domain_bytes.values()))
        lowest: dict[str, list[tuple[float, int]]] = {domain: [] for domain in domain_bytes}
        highest, held_bytes = dict.fromkeys(domain_bytes, 0.0), Counter[str]()
        for text, domain in documents:
            drawn, n_bytes, heap = lot(text), len(text.encode()), lowest[domain]
            highest[domain] = max(highest[domain], drawn)
            heappush(heap, (-drawn, n_bytes))
            held_bytes[domain] += n_bytes
            while heap[1:2] and held_bytes[domain] - heap[0][1] >= share * domain_bytes[domain]:
                held_bytes[domain] -= heappop(heap)[1]
        for domain, heap in lowest.items():
            if heap[1:2] and held_bytes[domain] - heap[0][1] / 2 > share * domain_bytes[domain]:  # Nearer without it.
                heappop(heap)
        trained = set(highest.values())
        self._held = {-negated for heap in lowest.values() for negated, _ in heap} - trained
        if not self._held and len(trained) > 1:  # Every domain is a single document.
            self._held = {min(trained)}

    def holds_out(self, drawn: float) -> bool:
        return drawn in self._held
