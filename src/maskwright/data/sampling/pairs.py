"""Builds rows of two texts: runs of sentences, for next-sentence and sentence-order prediction, and translations."""

import math
from typing import NamedTuple

import numpy as np

from maskwright.data.corpus.store import Partition
from maskwright.data.sampling.packing import IGNORE, Layout, Rows, anchors, blank, write
from maskwright.data.sampling.rng import shuffled, uniform

# Each side of a pair has its own [CLS] and [SEP].
_SPECIALS_PER_PAIR = 4
# Whole pairs do not fill a row, so an epoch needs more rows than its tokens alone would. A guess.
_PADDING_ALLOWANCE = 1.2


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


def pairs_rows_per_epoch(part: Partition, length: int) -> int:
    """Return how many rows it takes to show each aligned pair about once."""
    tokens = part.num_tokens + _SPECIALS_PER_PAIR * part.num_documents
    return min(part.num_documents, math.ceil(_PADDING_ALLOWANCE * tokens / length))


def translations(part: Partition, numbers: np.ndarray, layout: Layout, *, joined: bool) -> Rows:
    """Return rows of `[CLS] source [SEP] [CLS] target [SEP]`, repeated while pairs fit.

    Positions restart and the language changes at the target. If `joined`, the two sides attend to each other.
    """
    rows = blank(len(numbers), layout)
    per_epoch = pairs_rows_per_epoch(part, layout.length)
    epochs = numbers // per_epoch
    # Adding the epoch moves each row's first pair, so that a pair that did not fit gets its turn.
    first_pairs = shuffled(numbers, per_epoch, layout.seed, "order") * part.num_documents // per_epoch + epochs
    room = layout.length - _SPECIALS_PER_PAIR
    for row, first_pair in enumerate(first_pairs.tolist()):
        at = 0
        for turn in range(part.num_documents):
            source, target = _sides(part, (first_pair + turn) % part.num_documents)
            if turn > 0 and at + len(source) + len(target) > room:
                break
            # Only a row's first pair can be too long. Each side may then keep at least half of the room.
            source = source[: max(room // 2, room - len(target))]
            target = target[: room - len(source)]
            source_document = 2 * turn + 1
            target_document = source_document if joined else source_document + 1
            at = write(rows, row, at, source, layout, source_document, part.group.language)
            at = write(rows, row, at, target, layout, target_document, part.group.aligned_language)
    return rows


def _sides(part: Partition, pair: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the source and target tokens of a pair, which is stored as a document of two sentences."""
    sentence = int(part.sentences.searchsorted(part.documents[pair]))
    start, middle, end = part.sentences[sentence : sentence + 3].tolist()
    return part.tokens[start:middle], part.tokens[middle:end]
