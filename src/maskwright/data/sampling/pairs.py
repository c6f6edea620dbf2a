"""Builds rows of the form `[CLS] A [SEP] B [SEP]`, for next-sentence and sentence-order prediction."""

from typing import NamedTuple

import numpy as np

from maskwright.data.corpus.store import Partition
from maskwright.data.sampling.packing import IGNORE, Layout, Rows, anchors, blank, write
from maskwright.data.sampling.rng import uniform


class _Draws(NamedTuple):
    """One row's uniform random numbers, named for what they decide. Their order is a stored format."""

    short: float
    short_length: float
    split: float
    label: float
    other_document: float
    other_anchor: float
    trim_a: float
    trim_b: float


def sentence_pairs(part: Partition, numbers: np.ndarray, layout: Layout, *, swap: bool, short_rate: float) -> Rows:
    """Return rows of two runs of sentences, A and B, with their `pair_labels`.

    Label 0: B follows A. Label 1: the two are swapped if `swap`, and otherwise B is from another document.
    A document of one sentence gives a row without a label; giving it a foreign B would unbalance the labels.
    """
    rows = blank(len(numbers), layout)
    room = layout.length - 3
    all_draws = uniform(layout.seed, "pair", numbers[:, None], np.arange(len(_Draws._fields))).tolist()
    offsets, documents = anchors(part, numbers, layout)
    for row, (anchor, document) in enumerate(zip(offsets.tolist(), documents.tolist(), strict=True)):
        draws = _Draws(*all_draws[row])
        target_length = room
        if draws.short < short_rate:
            target_length = 2 + int(draws.short_length * (room - 1))
        edges = _sentence_edges(part, document, anchor, target_length, min_sentences=2)
        if len(edges) == 2:
            sentence = part.tokens[edges[0] : edges[1]]
            write(rows, row, 0, sentence[: layout.length - 2], layout)
            continue

        middle = edges[1 + int(draws.split * (len(edges) - 2))]
        a = part.tokens[edges[0] : middle]
        b = part.tokens[middle : edges[-1]]
        if not swap and part.num_documents == 1:
            label = IGNORE
        elif draws.label >= 0.5:
            label = 0
        elif swap:
            label = 1
            a, b = b, a
        else:
            label = 1
            wanted = max(1, min(len(b), target_length - len(a)))
            b = _from_other_document(part, document, wanted, draws)

        a, b = _truncate_pair(a, b, room, draws)
        end = write(rows, row, 0, np.concatenate([a, [layout.special["sep"]], b]), layout)
        rows["segments"][row, len(a) + 2 : end] = 1
        rows["pair_labels"][row] = label
    return rows


def _from_other_document(part: Partition, document: int, target_length: int, draws: _Draws) -> np.ndarray:
    """Return the tokens of a run of sentences from any document but this one."""
    other = (document + 1 + int(draws.other_document * (part.num_documents - 1))) % part.num_documents
    start, end = part.documents[other : other + 2].tolist()
    anchor = start + int(draws.other_anchor * (end - start))
    edges = _sentence_edges(part, other, anchor, target_length, min_sentences=1)
    return part.tokens[edges[0] : edges[-1]]


def _sentence_edges(part: Partition, document: int, anchor: int, target_length: int, min_sentences: int) -> list[int]:
    """Return the offsets that bound a run of whole sentences of about `target_length` tokens.

    The run starts with the anchor's sentence, or earlier if the document ends too soon.
    """
    document_start, document_end = part.documents[document : document + 2].tolist()
    start = max(document_start, min(anchor, document_end - target_length))
    # From here on, the numbers are indices into `part.sentences`.
    first, lowest, highest = (part.sentences.searchsorted([start, document_start, document_end], "right") - 1).tolist()
    long_enough = int(part.sentences.searchsorted(int(part.sentences[first]) + target_length))
    last = min(highest, max(first + min_sentences, long_enough))
    first = max(lowest, min(first, last - min_sentences))
    edges: list[int] = part.sentences[first : last + 1].tolist()
    return edges


def _truncate_pair(a: np.ndarray, b: np.ndarray, room: int, draws: _Draws) -> tuple[np.ndarray, np.ndarray]:
    """Cut A and B to `room` tokens in all. The longer is cut first, at its front and its back."""
    length_a = min(len(a), max(room - len(b), room // 2))
    length_b = min(len(b), room - length_a)
    start_a = int(draws.trim_a * (len(a) - length_a + 1))
    start_b = int(draws.trim_b * (len(b) - length_b + 1))
    return a[start_a : start_a + length_a], b[start_b : start_b + length_b]
