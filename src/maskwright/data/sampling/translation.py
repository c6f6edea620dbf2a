"""Builds rows of aligned sentences, with as many pairs to a row as fit."""

import math

import numpy as np

from maskwright.data.corpus.store import Partition
from maskwright.data.sampling.packing import Layout, Rows, blank, write
from maskwright.data.sampling.rng import shuffled

# Each side of a pair has its own [CLS] and [SEP].
_SPECIALS_PER_PAIR = 4
# Whole pairs do not fill a row, so an epoch needs more rows than its tokens alone would. A guess.
_PADDING_ALLOWANCE = 1.2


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
