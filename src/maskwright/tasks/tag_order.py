"""Which tag may follow which in the BIO and BIOES schemes, and a sentence's likeliest tags that keep to that.

A small encoder tags each word nearly on its own, so its best tags often break an entity into pieces of several types.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np

from maskwright.data.readers.tag_schemes import tag_parts

# Of the entities in a training file. The rest are taken for slips. A guess.
_LEAST_WELL_FORMED = 0.95


def is_kept(sentences: Sequence[Sequence[str]]) -> bool:
    """Say whether these tags keep to the order. IOB1 and IO do not: there an entity may begin with `I`."""
    labels = {tag for tags in sentences for tag in tags}
    marks_ends = _marks_ends(labels)
    entities = sum(tag_parts(tag)[0] == "B" for tags in sentences for tag in tags)
    slips = sum(not _may_follow(*pair, marks_ends) for tags in sentences for pair in pairwise(["O", *tags, "O"]))
    return "O" in labels and slips < (1 - _LEAST_WELL_FORMED) * entities


def transitions(labels: Sequence[str]) -> np.ndarray:
    """Return 0 where the column's label may follow the row's, and else -inf. The last stands for a sentence's edge."""
    marks_ends = _marks_ends(labels)
    tags = [*labels, "O"]
    return np.array([[0 if _may_follow(before, tag, marks_ends) else -np.inf for tag in tags] for before in tags])


def best_path(scores: np.ndarray, transitions: np.ndarray) -> np.ndarray:
    """Return each word's label on the allowed path with the highest sum of scores [words, labels], by Viterbi."""
    path: np.ndarray = scores.argmax(1)
    if not transitions[np.append(-1, path), np.append(path, -1)].any():
        return path
    totals = scores[0] + transitions[-1, :-1]
    best_before = []
    for word in scores[1:]:
        options = totals[:, None] + transitions[:-1, :-1]
        best_before.append(options.argmax(0))
        totals = options.max(0) + word
    path[-1] = (totals + transitions[:-1, -1]).argmax()
    for at in reversed(range(len(best_before))):
        path[at] = best_before[at][path[at + 1]]
    return path


def _may_follow(before: str, tag: str, marks_ends: bool) -> bool:
    (position_before, kind_before), (position, kind) = tag_parts(before), tag_parts(tag)
    is_open = position_before in "BI"
    return is_open and kind == kind_before if position in "IEL" else not (is_open and marks_ends)


def _marks_ends(labels: Iterable[str]) -> bool:
    return any(tag_parts(label)[0] in "EL" for label in labels)
