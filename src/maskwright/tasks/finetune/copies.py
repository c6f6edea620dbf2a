"""Finds texts that are copies of each other, exactly or nearly, by MinHash (Broder, 1997) of character 5-grams."""

import string
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import rensa

from maskwright.tasks.finetune.dataset import CHUNK_ITEMS

# Near copies have this share of their 5-grams in common, as two sentences of 15 words have that differ in one. With
# these bands, such a pair is compared with a chance of 99.8%.
_GRAM = 5
_LEAST_SIMILARITY = 0.8
_BANDS = 16
_ROWS = 5
# A text is compared with so many others of its band, which bounds the work where thousands follow one template.
_NEIGHBOURS = 2
_LONGEST_TEXT = 20_000
_NO_PUNCTUATION = str.maketrans(string.punctuation, " " * len(string.punctuation))


def normalised(text: str) -> str:
    return " ".join(text.casefold().split())


def near_copies(texts: Sequence[str], beat: Callable[[], None]) -> Iterator[tuple[int, int]]:
    """Yield pairs of indices of texts that are nearly the same. Case and punctuation do not count."""
    bands = np.empty((len(texts), _BANDS), np.uint32)
    for index, text in enumerate(texts):
        minhash = rensa.RMinHash(_BANDS * _ROWS, 0)
        minhash.update(_grams(text))
        bands[index] = np.array(minhash.digest(), np.uint32).reshape(_ROWS, _BANDS).sum(0, np.uint32)
        if index % CHUNK_ITEMS == 0:
            beat()
    candidates = np.zeros(0, np.int64)
    for band in bands.T:
        order = np.argsort(band, kind="stable")
        for gap in range(1, _NEIGHBOURS + 1):
            first, second = order[:-gap], order[gap:]
            candidates = np.union1d(candidates, (first * len(texts) + second)[band[first] == band[second]])
    for number, pair in enumerate(candidates.tolist()):
        one, other = divmod(pair, len(texts))
        ours, theirs = set(_grams(texts[one])), set(_grams(texts[other]))
        if len(ours & theirs) >= _LEAST_SIMILARITY * len(ours | theirs):
            yield one, other
        if number % CHUNK_ITEMS == 0:
            beat()


def _grams(text: str) -> list[str]:
    plain = normalised(text[:_LONGEST_TEXT].translate(_NO_PUNCTUATION)) or text[:_LONGEST_TEXT]
    return [plain[at : at + _GRAM] for at in range(max(1, len(plain) - _GRAM + 1))]
