"""Rows of aligned sentences, as many pairs to a row as fit."""

import math

import numpy as np

from maskwright.data.corpus.store import Partition
from maskwright.data.sampling.packing import Layout, Rows, blank, write
from maskwright.data.sampling.rng import shuffled


def pairs_rows_per_epoch(part: Partition, length: int) -> int:
    return min(part.num_documents, math.ceil(1.2 * (part.num_tokens + 4 * part.num_documents) / length))


def translations(part: Partition, numbers: np.ndarray, layout: Layout, *, joined: bool) -> Rows:
    """Positions restart and the language changes at the translation. If `joined`, the two sides see each other."""
    rows, count = blank(len(numbers), layout), pairs_rows_per_epoch(part, layout.length)
    # Adding the epoch moves each row's first pair, so that a pair that did not fit gets its turn.
    firsts = shuffled(numbers, count, layout.seed, "order") * part.num_documents // count + numbers // count
    half = (layout.length - 4) // 2
    for row, first in enumerate(firsts.tolist()):
        at = 0
        for turn in range(part.num_documents):
            offset = part.documents[(first + turn) % part.num_documents]
            sentence = int(part.sentences.searchsorted(offset))
            start, middle, end = part.sentences[sentence : sentence + 3].tolist()
            if at and at + end - start + 4 > layout.length:
                break
            source = part.tokens[start:middle][: max(half, layout.length - 4 - (end - middle))]
            target = part.tokens[middle:end][: layout.length - 4 - len(source)]
            at = write(rows, row, at, source, layout, 2 * turn + 1, part.group.language)
            at = write(rows, row, at, target, layout, 2 * turn + 2 - joined, part.group.aligned_language)
    return rows
