"""Rows of tokens from the corpus. Each is a pure function of the corpus, the seed, the length and its own number."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from maskwright.data.corpus.store import Partition
from maskwright.data.sampling.rng import hashed, shuffled, uniform

IGNORE = -100
# The encoder's inputs, as arrays [rows, length], and perhaps `pair_labels` [rows].
Rows = dict[str, np.ndarray]


@dataclass(frozen=True)
class Layout:
    length: int
    special: dict[str, int]
    seed: int
    languages: Sequence[str] = ()

    def language_id(self, language: str | None) -> int:
        return self.languages.index(language) if language in self.languages else 0


def blank(count: int, layout: Layout) -> Rows:
    rows = {
        name: np.zeros((count, layout.length), np.int64) for name in ("documents", "positions", "segments", "languages")
    }
    return rows | {"ids": np.full((count, layout.length), layout.special["pad"]), "pair_labels": np.full(count, IGNORE)}


def windows_per_epoch(part: Partition, length: int) -> int:
    return math.ceil((part.num_tokens + 2 * part.num_documents) / (length - 2))


def windows(part: Partition, numbers: np.ndarray, layout: Layout) -> Rows:
    """Full rows, cut from the endless text `document [SEP] [CLS] document ...` at places that shift every epoch."""
    width, count = layout.length - 2, windows_per_epoch(part, layout.length)
    period = part.num_tokens + 2 * part.num_documents
    shift = (hashed(layout.seed, "shift", numbers // count) % np.uint64(width)).astype(np.int64)
    starts = (shuffled(numbers, count, layout.seed, "order") * width + shift) % period

    def place_of(documents: np.ndarray) -> np.ndarray:
        turns, index = np.divmod(documents, part.num_documents)
        return np.asarray(part.documents[index] - part.documents[0] + 2 * index + turns * period)

    low, high = np.zeros_like(starts), np.full_like(starts, part.num_documents)
    for _ in range(part.num_documents.bit_length()):
        middle = (low + high) // 2
        before = part.documents[middle] - part.documents[0] + 2 * middle <= starts
        low, high = np.where(before, middle, low), np.where(before, high, middle)
    # A document takes at least three places, which bounds how many can begin inside a row.
    nearby = low[:, None] + np.arange(width // 3 + 3)
    edges = place_of(nearby) - starts[:, None]
    begins = np.zeros((len(starts), width + 1), np.int64)
    np.put_along_axis(begins, edges[:, 1:].clip(max=width), 1, axis=1)
    which = begins[:, :width].cumsum(1)
    places = np.arange(width)
    to_next = np.take_along_axis(edges, which + 1, 1) - places
    first_tokens = part.documents[nearby % part.num_documents]
    source = np.take_along_axis(first_tokens - edges, which, 1) + places
    tokens = part.tokens[source.clip(max=len(part.tokens) - 1)].astype(np.int64)

    cls, sep = layout.special["cls"], layout.special["sep"]
    rows = blank(len(numbers), layout)
    rows["ids"][:, 0], rows["ids"][:, -1] = cls, sep
    rows["ids"][:, 1:-1] = np.where(to_next == 1, cls, np.where(to_next == 2, sep, tokens))
    opens = np.pad(to_next == 1, ((0, 0), (1, 1)))
    index = np.arange(layout.length)
    rows["documents"] = 1 + opens.cumsum(1)
    rows["positions"] = index - np.maximum.accumulate(np.where(opens, index, 0), axis=1)
    rows["languages"][:] = layout.language_id(part.group.language)
    return rows


def anchors_per_epoch(part: Partition, length: int) -> int:
    return max(math.ceil(part.num_tokens / (length - 3)), part.num_documents)


def anchors(part: Partition, numbers: np.ndarray, layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    """A token for each row to be built around, evenly spread over an epoch, and its document."""
    count = anchors_per_epoch(part, layout.length)
    spread = (shuffled(numbers, count, layout.seed, "order") + uniform(layout.seed, "anchor", numbers)) / count
    tokens = part.documents[0] + (spread * part.num_tokens).astype(np.int64).clip(max=part.num_tokens - 1)
    return tokens, np.searchsorted(part.documents, tokens, "right") - 1


def padded(part: Partition, numbers: np.ndarray, layout: Layout) -> Rows:
    """One document, or one piece of it, to a row: the plain path that `windows` is faster than."""
    rows = blank(len(numbers), layout)
    for row, (anchor, document) in enumerate(zip(*anchors(part, numbers, layout), strict=True)):
        low, high = part.documents[document : document + 2]
        start = max(low, min(anchor, high - (layout.length - 2)))
        text = part.tokens[start : min(high, start + layout.length - 2)]
        write(rows, row, 0, text, layout, language=part.group.language)
    return rows


def write(
    rows: Rows, row: int, at: int, text: np.ndarray, layout: Layout, document: int = 1, language: str | None = None
) -> int:
    """Put `[CLS] text [SEP]` at a place in a row, with positions from zero. Returns the place after it."""
    end = at + len(text) + 2
    ids = rows["ids"][row]
    ids[at], ids[at + 1 : end - 1], ids[end - 1] = layout.special["cls"], text, layout.special["sep"]
    rows["documents"][row, at:end] = document
    rows["positions"][row, at:end] = np.arange(end - at)
    rows["languages"][row, at:end] = layout.language_id(language)
    return end
