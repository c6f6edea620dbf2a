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
    """Each row's uniform random numbers, named for what they decide. Their order is a stored format."""

    short: np.ndarray
    short_length: np.ndarray
    split: np.ndarray
    label: np.ndarray
    other_document: np.ndarray
    other_anchor: np.ndarray
    trim_a: np.ndarray
    trim_b: np.ndarray


def sentence_pairs(part: Partition, numbers: np.ndarray, layout: Layout, *, swap: bool, short_rate: float) -> Rows:
    """Return rows of two runs of sentences, A and B, with their `pair_labels`.

    Label 0: B follows A. Label 1: the two are swapped if `swap`, and otherwise B is from another document.
    A document of one sentence gives a row without a label; giving it a foreign B would unbalance the labels.
    Here a text is its start and end among the tokens, so that those of all rows are one array [2, rows].
    """
    room = layout.length - 3
    draws = _Draws(*uniform(layout.seed, "pair", numbers[:, None], np.arange(len(_Draws._fields))).T)
    offsets, documents = anchors(part, numbers, layout)
    target_lengths = np.where(draws.short < short_rate, 2 + _below(room - 1, draws.short_length), room)
    first, last = _sentence_runs(part, documents, offsets, target_lengths, min_sentences=2)
    is_pair = last - first > 1
    middle = first + 1 + _below(last - first - 1, draws.split)
    a = part.sentences[np.stack([first, middle])]
    b = part.sentences[np.stack([middle, last])]

    has_label = is_pair & (swap or part.num_documents > 1)
    is_changed = has_label & (draws.label < 0.5)
    if swap:
        a, b = np.where(is_changed, [b, a], [a, b])
    else:
        wanted = np.minimum(b[1] - b[0], target_lengths - (a[1] - a[0])).clip(min=1)
        b = np.where(is_changed, _from_other_documents(part, documents, wanted, draws), b)

    # A lone sentence keeps its beginning, and has the place of the middle `[SEP]` too.
    draws = draws._replace(trim_a=draws.trim_a * is_pair)
    rows = _pair_rows(part, *_truncate_pairs(a, b, room + ~is_pair, draws), is_pair, layout)
    rows["pair_labels"] = np.where(has_label, is_changed, IGNORE)
    return rows


def _below(limits: np.ndarray | int, draws: np.ndarray) -> np.ndarray:
    """Turn uniform draws into whole numbers below the limits."""
    return np.asarray(draws * limits).astype(np.int64)


def _from_other_documents(part: Partition, documents: np.ndarray, lengths: np.ndarray, draws: _Draws) -> np.ndarray:
    """Return for each row a run of sentences from any document but its own."""
    others = (documents + 1 + _below(part.num_documents - 1, draws.other_document)) % part.num_documents
    starts = part.documents[others]
    offsets = starts + _below(part.documents[others + 1] - starts, draws.other_anchor)
    return np.asarray(part.sentences[np.stack(_sentence_runs(part, others, offsets, lengths, min_sentences=1))])


def _sentence_runs(
    part: Partition, documents: np.ndarray, offsets: np.ndarray, lengths: np.ndarray, min_sentences: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices in `part.sentences` that bound runs of whole sentences of about these lengths.

    A run starts with the sentence at its offset, or earlier if the document ends too soon.
    """
    document_starts, document_ends = part.documents[np.stack([documents, documents + 1])]
    starts = np.maximum(document_starts, np.minimum(offsets, document_ends - lengths))
    first, lowest, highest = part.sentences.searchsorted([starts, document_starts, document_ends], "right") - 1
    long_enough = part.sentences.searchsorted(part.sentences[first] + lengths)
    last = np.minimum(highest, np.maximum(first + min_sentences, long_enough))
    return np.maximum(lowest, np.minimum(first, last - min_sentences)), last


def _truncate_pairs(a: np.ndarray, b: np.ndarray, room: np.ndarray, draws: _Draws) -> tuple[np.ndarray, np.ndarray]:
    """Cut A and B to `room` tokens in all. The longer is cut first, at its front and its back."""
    whole_a, whole_b = a[1] - a[0], b[1] - b[0]
    length_a = np.minimum(whole_a, np.maximum(room - whole_b, room // 2))
    length_b = np.minimum(whole_b, room - length_a)
    start_a = a[0] + _below(whole_a - length_a + 1, draws.trim_a)
    start_b = b[0] + _below(whole_b - length_b + 1, draws.trim_b)
    return np.stack([start_a, start_a + length_a]), np.stack([start_b, start_b + length_b])


def _pair_rows(part: Partition, a: np.ndarray, b: np.ndarray, is_pair: np.ndarray, layout: Layout) -> Rows:
    """Return rows of `[CLS] A [SEP] B [SEP]`, which end after A's `[SEP]` where there is no pair."""
    (start_a, end_a), (start_b, end_b) = a[..., None], b[..., None]
    first_sep = 1 + end_a - start_a
    last_sep = first_sep + is_pair[:, None] * (1 + end_b - start_b)
    columns = np.arange(layout.length)
    in_b, is_used = columns > first_sep, columns <= last_sep
    offsets = np.where(in_b, start_b - first_sep, start_a) + columns - 1

    rows = blank(len(is_pair), layout)
    np.copyto(rows["ids"], part.tokens.take(offsets, mode="clip"), where=is_used)
    rows["ids"][:, 0] = layout.special["cls"]
    np.put_along_axis(rows["ids"], np.hstack([first_sep, last_sep]), layout.special["sep"], 1)
    rows["documents"][is_used] = 1
    rows["segments"][is_used & in_b] = 1
    rows["positions"] = columns * is_used
    return rows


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
