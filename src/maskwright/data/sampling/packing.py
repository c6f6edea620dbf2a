"""Builds rows (training sequences) of tokens from a corpus.

Each row is a pure function of the corpus, the seed, the sequence length and the row's own number.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from maskwright.data.sampling.rng import hashed, shuffled, uniform

if TYPE_CHECKING:  # serving imports this module, without the libraries that a corpus needs
    from maskwright.data.corpus.store import Partition

# The label that takes no loss: the default `ignore_index` of torch's cross-entropy.
IGNORE = -100
# The encoder's inputs, as arrays [rows, length], and perhaps `pair_labels` [rows].
Rows = dict[str, np.ndarray]


@dataclass(frozen=True)
class Layout:
    """What all rows have in common: sequence length, special token ids by role, seed and the model's languages."""

    length: int
    special: dict[str, int]
    seed: int
    languages: Sequence[str] = ()

    def language_id(self, language: str | None) -> int:
        """Return the index of the language's embedding, or 0 if the model has none for it."""
        return self.languages.index(language) if language in self.languages else 0


def blank(count: int, layout: Layout) -> Rows:
    """Return `count` rows of padding."""
    shape = (count, layout.length)
    return {
        "documents": np.zeros(shape, np.int64),
        "positions": np.zeros(shape, np.int64),
        "segments": np.zeros(shape, np.int64),
        "languages": np.zeros(shape, np.int64),
        "ids": np.full(shape, layout.special["pad"]),
        "pair_labels": np.full(count, IGNORE),
    }


def windows_per_epoch(part: Partition, length: int) -> int:
    """Return how many packed rows it takes to show every token once."""
    return math.ceil(_tape_length(part) / (length - 2))


def windows(part: Partition, numbers: np.ndarray, layout: Layout) -> Rows:
    """Return packed rows, without padding: windows on the documents laid end to end.

    Picture an endless tape that repeats all documents, each followed by `[SEP] [CLS]`. A row is `length - 2` places
    of it, between a `[CLS]` and a `[SEP]` of its own. With the documents `a b c` and `d e`, a length of 7 and a window
    that starts at place 1:

        place       0      1  2  3      4      5  6      7      8      9
        tape        a      b  c  [SEP]  [CLS]  d  e      [SEP]  [CLS]  a ...
        ids         [CLS]  b  c  [SEP]  [CLS]  d  [SEP]
        documents   1      1  1  1      2      2  2
        positions   0      1  2  3      0      1  2

    The tape is never built: its places are computed from the documents' offsets.
    """
    width = layout.length - 2
    starts = _window_starts(part, numbers, layout)
    documents, edges = _find_documents(part, starts, width)
    tokens, to_next_document = _gather_tokens(part, documents, edges, width)
    rows = _add_boundaries(tokens, to_next_document, layout)
    rows["languages"][:] = layout.language_id(part.group.language)
    return rows


def _tape_length(part: Partition) -> int:
    """Return the number of places after which the tape repeats."""
    return part.num_tokens + 2 * part.num_documents


def _tape_place(part: Partition, documents: np.ndarray) -> np.ndarray:
    """Return the place of each document's first token, in the tape's first lap."""
    return np.asarray(part.documents[documents] - part.documents[0] + 2 * documents)


def _window_starts(part: Partition, numbers: np.ndarray, layout: Layout) -> np.ndarray:
    """Return the place at which each row's window starts. Each epoch shuffles the windows and shifts the cuts."""
    width = layout.length - 2
    per_epoch = windows_per_epoch(part, layout.length)
    epochs = numbers // per_epoch
    shifts = (hashed(layout.seed, "shift", epochs) % np.uint64(width)).astype(np.int64)
    indices = shuffled(numbers, per_epoch, layout.seed, "order")
    return np.asarray((indices * width + shifts) % _tape_length(part))


def _find_documents(part: Partition, starts: np.ndarray, width: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the documents that each window may touch, and their edges: where they begin, from the window's start.

    Both are [rows, candidates]. In the example, the documents are 0, 1, 0, ... and the edges -1, 4, 8, ...
    """
    # Bisect for the document in which each window starts. `searchsorted` would need every document's place in memory.
    low = np.zeros_like(starts)
    high = np.full_like(starts, part.num_documents)
    for _ in range(part.num_documents.bit_length()):
        middle = (low + high) // 2
        has_begun = _tape_place(part, middle) <= starts
        low = np.where(has_begun, middle, low)
        high = np.where(has_begun, high, middle)
    # A document takes at least three places, which bounds how many can begin inside a window.
    candidates = low[:, None] + np.arange(width // 3 + 3)
    laps, documents = np.divmod(candidates, part.num_documents)
    edges = _tape_place(part, documents) + laps * _tape_length(part) - starts[:, None]
    return documents, edges


def _gather_tokens(
    part: Partition, documents: np.ndarray, edges: np.ndarray, width: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the token at each place of the windows, and the distance from there to the next document.

    Both are [rows, width]. In the example, the distances are 4, 3, 2, 1, 4. The tokens at distances 2 and 1 mean
    nothing: those are the places of `[SEP]` and `[CLS]`.
    """
    # The extra column takes the documents that begin past the window.
    begins = np.zeros((len(edges), width + 1), np.int64)
    np.put_along_axis(begins, edges[:, 1:].clip(max=width), 1, axis=1)
    candidate_at = begins[:, :width].cumsum(axis=1)

    places = np.arange(width)
    to_next_document = np.take_along_axis(edges, candidate_at + 1, axis=1) - places
    place_to_offset = part.documents[documents] - edges
    offsets = np.take_along_axis(place_to_offset, candidate_at, axis=1) + places
    tokens = part.tokens[offsets.clip(max=len(part.tokens) - 1)].astype(np.int64)
    return tokens, to_next_document


def _add_boundaries(tokens: np.ndarray, to_next_document: np.ndarray, layout: Layout) -> Rows:
    """Return rows with `[CLS]` and `[SEP]` in place, in which each `[CLS]` starts a document at position 0."""
    is_sep = to_next_document == 2
    is_cls = to_next_document == 1
    rows = blank(len(tokens), layout)
    ids = rows["ids"]
    ids[:, 0] = layout.special["cls"]
    ids[:, -1] = layout.special["sep"]
    window = ids[:, 1:-1]
    window[:] = tokens
    window[is_sep] = layout.special["sep"]
    window[is_cls] = layout.special["cls"]

    opens_document = np.pad(is_cls, ((0, 0), (1, 1)))
    columns = np.arange(layout.length)
    document_starts = np.maximum.accumulate(np.where(opens_document, columns, 0), axis=1)
    rows["documents"] = 1 + opens_document.cumsum(axis=1)
    rows["positions"] = columns - document_starts
    return rows


def anchors_per_epoch(part: Partition, length: int) -> int:
    """Return how many unpacked rows make an epoch: enough to hold every token, and at least one a document."""
    return max(math.ceil(part.num_tokens / (length - 3)), part.num_documents)


def anchors(part: Partition, numbers: np.ndarray, layout: Layout) -> tuple[np.ndarray, np.ndarray]:
    """Return the offset of the token that each row is built around, and the document that holds it.

    An epoch divides the tokens into equal stretches, and draws one anchor from each.
    """
    per_epoch = anchors_per_epoch(part, layout.length)
    stretches = shuffled(numbers, per_epoch, layout.seed, "order")
    fractions = (stretches + uniform(layout.seed, "anchor", numbers)) / per_epoch
    offsets = part.documents[0] + (fractions * part.num_tokens).astype(np.int64).clip(max=part.num_tokens - 1)
    documents = np.searchsorted(part.documents, offsets, "right") - 1
    return offsets, documents


def padded(part: Partition, numbers: np.ndarray, layout: Layout) -> Rows:
    """Return padded rows, each of one document or a piece of one. This is the plain alternative to `windows`."""
    rows = blank(len(numbers), layout)
    width = layout.length - 2
    offsets, documents = anchors(part, numbers, layout)
    for row, (anchor, document) in enumerate(zip(offsets, documents, strict=True)):
        document_start, document_end = part.documents[document : document + 2]
        start = max(document_start, min(anchor, document_end - width))
        end = min(document_end, start + width)
        write(rows, row, 0, part.tokens[start:end], layout, language=part.group.language)
    return rows


def with_ends(rows: Rows, layout: Layout, *, opened: bool, closed: bool) -> Rows:
    """Return the rows with `[CLS]` before each text only if `opened`, and `[SEP]` after it only if `closed`."""
    if opened and closed:
        return rows
    positions = rows["positions"]
    is_kept = rows["documents"] > 0
    is_kept &= opened | (positions > 0)
    is_kept &= closed | (np.roll(positions, -1, 1) > positions)
    places = np.arange(layout.length) < is_kept.sum(1, keepdims=True)
    moved = blank(len(positions), layout) | {"pair_labels": rows["pair_labels"]}
    for name in moved.keys() - {"pair_labels"}:
        moved[name][places] = rows[name][is_kept]
    moved["positions"][places] -= not opened
    return moved


def write(
    rows: Rows, row: int, at: int, text: np.ndarray, layout: Layout, document: int = 1, language: str | None = None
) -> int:
    """Write `[CLS] text [SEP]` into a row from column `at`, with positions from zero. Return the column after it."""
    end = at + len(text) + 2
    ids = rows["ids"][row]
    ids[at] = layout.special["cls"]
    ids[at + 1 : end - 1] = text
    ids[end - 1] = layout.special["sep"]
    rows["documents"][row, at:end] = document
    rows["positions"][row, at:end] = np.arange(end - at)
    rows["languages"][row, at:end] = layout.language_id(language)
    return end
