"""Turns a tagger's texts into rows, with each word's tag at its first token.

A row has `ids` and `labels`, and for the words that it answers for their `firsts` among its tokens and their `offsets`.
"""

from collections.abc import Iterator
from itertools import chain

import numpy as np

from maskwright.data.sampling.packing import IGNORE
from maskwright.tasks.dataset import Example
from maskwright.tasks.windows import windows
from maskwright.tasks.words import Words

# The special tokens before and after a text.
Frame = tuple[list[int], list[int]]


def in_windows(words: Words, labels: np.ndarray, frame: Frame, seq_len: int) -> Iterator[Example]:
    """Every window trains on all of its words, but answers only for those that it sees with most context."""
    before, after = (np.array(side, int) for side in frame)
    targets = np.full(len(words.ids), IGNORE)
    targets[words.firsts] = labels
    for read, own in windows(len(words.ids), seq_len - len(before) - len(after)):
        mine = slice(*words.firsts.searchsorted([own.start, own.stop]))
        if mine.start < mine.stop:
            yield {
                "ids": np.concatenate([before, words.ids[read], after]),
                "labels": np.concatenate([np.full_like(before, IGNORE), targets[read], np.full_like(after, IGNORE)]),
                "firsts": words.firsts[mine] - read.start + len(before),
                "offsets": words.offsets[mine],
            }


def end_to_end(
    words: list[list[int]], offsets: np.ndarray, labels: np.ndarray, frame: Frame, seq_len: int
) -> Iterator[Example]:
    """Fill each row with whole words, given as their ids, and go on in the next. This is `tagging: 1`."""
    before, after = frame
    room = seq_len - len(before) - len(after)
    start = 0
    while start < len(words):
        word_ends = np.cumsum([len(word) for word in words[start : start + room]])
        end = start + max(1, int(np.searchsorted(word_ends, room, "right")))
        row_words = [word[:room] for word in words[start:end]]
        ids = np.array([*before, *chain(*row_words), *after])
        first_tokens = np.cumsum([len(before), *map(len, row_words[:-1])])
        targets = np.full(len(ids), IGNORE)
        targets[first_tokens] = labels[start:end]
        yield {"ids": ids, "labels": targets, "firsts": first_tokens, "offsets": offsets[start:end]}
        start = end
