"""Rows of the form `[CLS] A [SEP] B [SEP]`, for next-sentence and sentence-order prediction."""

import numpy as np

from maskwright.data.corpus.store import Partition
from maskwright.data.sampling.packing import IGNORE, Layout, Rows, anchors, blank, write
from maskwright.data.sampling.rng import uniform

Span = tuple[int, int]


def sentence_pairs(part: Partition, numbers: np.ndarray, layout: Layout, *, swap: bool, short_rate: float) -> Rows:
    """Label 0: B follows A. Label 1: the two are swapped if `swap`, and otherwise B is from another document.

    A document of one sentence gives a row without a label; giving it a foreign B would unbalance the labels.
    """
    rows, room = blank(len(numbers), layout), layout.length - 3
    draws = uniform(layout.seed, "pair", numbers[:, None], np.arange(8)).tolist()
    tokens, documents = anchors(part, numbers, layout)
    for row, (anchor, document) in enumerate(zip(tokens.tolist(), documents.tolist(), strict=True)):
        is_short, length, divide, is_false, other, start, *trims = draws[row]
        target = 2 + int(length * (room - 1)) if is_short < short_rate else room
        edges = _sentences(part, document, anchor, target, least=2)
        if len(edges) == 2:
            write(rows, row, 0, part.tokens[edges[0] : min(edges[1], edges[0] + room + 1)], layout)
            continue
        middle = edges[1 + int(divide * (len(edges) - 2))]
        first, second = (edges[0], middle), (middle, edges[-1])
        label = int(is_false < 0.5)
        if label and swap:
            first, second = second, first
        elif label and part.num_documents > 1:
            foreign = (document + 1 + int(other * (part.num_documents - 1))) % part.num_documents
            low, high = part.documents[foreign : foreign + 2].tolist()
            wanted = max(1, min(edges[-1] - edges[0], target) - (middle - edges[0]))
            foreign_edges = _sentences(part, foreign, low + int(start * (high - low)), wanted, least=1)
            second = (foreign_edges[0], foreign_edges[-1])
        elif not swap and part.num_documents == 1:
            label = IGNORE
        a, b = (part.tokens[slice(*span)] for span in _fit(first, second, room, trims))
        end = write(rows, row, 0, np.concatenate([a, [layout.special["sep"]], b]), layout)
        rows["segments"][row, len(a) + 2 : end] = 1
        rows["pair_labels"][row] = label
    return rows


def _sentences(part: Partition, document: int, anchor: int, target: int, least: int) -> list[int]:
    """The edges of whole sentences from the anchor's on, or from earlier ones if the document ends too soon."""
    low, high = part.documents[document : document + 2].tolist()
    start = max(low, min(anchor, high - target))
    first, top, bottom = (part.sentences.searchsorted([start, high, low], "right") - 1).tolist()
    last = min(top, max(first + least, int(part.sentences.searchsorted(int(part.sentences[first]) + target))))
    edges: list[int] = part.sentences[max(bottom, min(first, last - least)) : last + 1].tolist()
    return edges


def _fit(first: Span, second: Span, room: int, trims: list[float]) -> list[Span]:
    """Shorten the longer half first, at its front and its back."""
    lengths = [first[1] - first[0], second[1] - second[0]]
    kept_first = min(lengths[0], max(room - lengths[1], room // 2))
    kept = [kept_first, min(lengths[1], room - kept_first)]
    starts = [
        span[0] + int(u * (n - k + 1)) for span, n, k, u in zip((first, second), lengths, kept, trims, strict=True)
    ]
    return [(start, start + length) for start, length in zip(starts, kept, strict=True)]
