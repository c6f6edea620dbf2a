"""Targets for repeat detection: for each visible token, whether the same token stands elsewhere in its text."""

import numpy as np

from maskwright.data.sampling.packing import IGNORE, Rows
from maskwright.data.tokenizer.vocabulary import Vocabulary


def repeat_labels(rows: Rows, vocabulary: Vocabulary) -> np.ndarray:
    """Return 1 for a token that repeats within its document, 0 for one that does not, and `IGNORE` for special ones.

    In a pair of segments, only a repeat in the other segment counts. The rows are already masked, so the labels
    say nothing about the hidden tokens.
    """
    ids = rows["ids"]
    row_numbers = np.arange(len(ids))[:, None]
    documents = row_numbers * (rows["documents"].max() + 1) + rows["documents"]
    _, groups, counts = np.unique(documents * vocabulary.size + ids, return_inverse=True, return_counts=True)
    groups = groups.reshape(ids.shape)
    repeats = counts[groups] > 1
    is_pair = rows["segments"].any(1, keepdims=True)
    if is_pair.any():
        in_second_segment = np.bincount(groups.ravel(), rows["segments"].ravel())
        in_both = (in_second_segment > 0) & (in_second_segment < counts)
        repeats = np.where(is_pair, in_both[groups], repeats)
    return np.where(vocabulary.is_special[ids], IGNORE, repeats)
