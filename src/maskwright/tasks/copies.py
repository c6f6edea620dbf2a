"""Finds texts that are nearly copies of each other, or part of one another."""

import string
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import rensa

from maskwright.data.sampling.rng import hashed
from maskwright.tasks.dataset import CHUNK_ITEMS

# Near copies have about this share of their 5-grams in common, as two sentences of 15 words have that differ in one.
# The hashes estimate it to within 0.04. With these bands, such a pair is compared with a chance of 99.5%.
_GRAM = 5
_LEAST_SIMILARITY = 0.78
_HASHES = 128
_BANDS = 16
_ROWS = 5
_LONGEST_TEXT = 20_000
_NO_PUNCTUATION = str.maketrans(string.punctuation, " " * len(string.punctuation))


def normalised(text: str) -> str:
    return " ".join(text.casefold().split())


def near_copies(texts: Sequence[str], beat: Callable[[], None]) -> Iterator[tuple[int, int]]:
    """Yield pairs of indices of texts that are nearly the same, by MinHash (Broder, 1997) of character 5-grams."""
    count = len(texts)
    bands = np.empty((count, _BANDS), np.uint32)
    last_bytes = np.empty((count, _HASHES), np.uint8)
    for index, text in enumerate(texts):
        minhash = rensa.RMinHash(_HASHES, 0)
        minhash.update(_grams(text))
        signature = np.array(minhash.digest(), np.uint32)
        bands[index] = signature[: _ROWS * _BANDS].reshape(_ROWS, _BANDS).sum(0, np.uint32)
        last_bytes[index] = signature.astype(np.uint8)
        if index % CHUNK_ITEMS == 0:
            beat()
    for number, band in enumerate(bands.T):
        # A text meets only its neighbours in a random order, which bounds the work where thousands are alike.
        order = np.lexsort((hashed("copies", number, np.arange(count)), band))
        pairs = np.stack([order[:-1], order[1:]], 1)[band[order[:-1]] == band[order[1:]]]
        similarity = (last_bytes[pairs[:, 0]] == last_bytes[pairs[:, 1]]).mean(1)
        yield from pairs[similarity >= _LEAST_SIMILARITY].tolist()
        beat()


def excerpts(texts: Sequence[str], lengths: range, beat: Callable[[], None]) -> Iterator[tuple[int, int]]:
    """Yield pairs of indices: of a text of so many words, and of one that has it, as a sentence has its phrases."""
    by_hash: dict[int, int] = {}
    lengths_by_opening: dict[int, set[int]] = defaultdict(set)
    for index, text in enumerate(texts):
        words = tuple(_plain(text).split())
        if len(words) in lengths:
            by_hash[hash(words)] = index
            lengths_by_opening[hash(words[: lengths.start])].add(len(words))
    for index, text in enumerate(texts if by_hash else ()):
        words = tuple(_plain(text).split())
        for start in range(len(words) - lengths.start + 1):
            for length in lengths_by_opening.get(hash(words[start : start + lengths.start]), ()):
                if (part := by_hash.get(hash(words[start : start + length]), index)) != index:
                    yield part, index
        if index % CHUNK_ITEMS == 0:
            beat()


def _plain(text: str) -> str:
    """Return a text without case and punctuation, unless that is all it has."""
    return normalised(text[:_LONGEST_TEXT].translate(_NO_PUNCTUATION)) or text[:_LONGEST_TEXT]


def _grams(text: str) -> list[str]:
    plain = _plain(text)
    return [plain[at : at + _GRAM] for at in range(max(1, len(plain) - _GRAM + 1))]
