"""Measures how much of a corpus's validation text its training text has too, exactly or nearly."""

from collections.abc import Callable, Iterator

import numpy as np

from maskwright.data.corpus.store import Corpus, Partition
from maskwright.telemetry.events import Finding

# Guesses. A document is a copy if this share of its 12-grams of tokens occur in training, as they do while fewer than
# one token in 14 differs.
_GRAM = 12
_SHARED_GRAMS = 0.4
# The shares of copies that get a warning, and that leave the validation loss without meaning.
_NOTABLE_SHARE = 0.1
_LEAKED_SHARE = 0.5
# These bound the time to about a second. Both splits are sampled at the same shares of their length, so that a large
# corpus is still found to be its own validation text.
_PLACES = 64
_DOCUMENTS_PER_PLACE = 8
_DOCUMENT_TOKENS = 256
_TRAINING_TOKENS = 20_000_000
_TABLE_BITS = 22
_MULTIPLIER = 0x9E3779B97F4A7C15


def finding(corpus: Corpus, beat: Callable[[], None]) -> Finding | None:
    documents = [_hashes(tokens) for part in corpus.valid for tokens in _sampled_documents(part)]
    documents = [grams for grams in documents if len(grams)]
    if not documents:
        return None
    wanted = np.unique(np.concatenate(documents))
    is_found = np.zeros(len(wanted), bool)
    # Most n-grams are ruled out by their first bits, which is far faster than a search.
    may_be_wanted = np.zeros(1 << _TABLE_BITS, bool)
    may_be_wanted[_first_bits(wanted)] = True
    for part in corpus.train:
        for tokens in _sampled_stretches(part, _TRAINING_TOKENS // len(corpus.train)):
            grams = _hashes(tokens)
            grams = grams[may_be_wanted[_first_bits(grams)]]
            places = np.minimum(wanted.searchsorted(grams), len(wanted) - 1)
            is_found[places[wanted[places] == grams]] = True
            beat()
    copies = sum(is_found[wanted.searchsorted(grams)].mean() >= _SHARED_GRAMS for grams in documents)
    if copies < _NOTABLE_SHARE * len(documents):
        return None
    message = (
        f"{copies:,} of {len(documents):,} validation documents that were checked are in the training text too, "
        "exactly or nearly. They flatter the validation loss."
    )
    fix = "Prepare the text with --dedup, or give other text as --valid."
    if copies >= _LEAKED_SHARE * len(documents):
        return Finding("leaked-validation", "warning", message, fix)
    return Finding("duplicates", "warning", message, fix, subject="validation")


def _first_documents(part: Partition) -> np.ndarray:
    return np.unique(np.arange(_PLACES) * part.num_documents // _PLACES)


def _sampled_documents(part: Partition) -> Iterator[np.ndarray]:
    """Yield the first tokens of a few documents at each place. A short one runs on into the next."""
    numbers = np.unique(_first_documents(part)[:, None] + np.arange(_DOCUMENTS_PER_PLACE))
    for number in numbers[numbers < part.num_documents].tolist():
        start, end = int(part.documents[number]), int(part.documents[number + 1])
        yield part.tokens[start : start + min(max(end - start, _GRAM), _DOCUMENT_TOKENS)]


def _sampled_stretches(part: Partition, tokens: int) -> Iterator[np.ndarray]:
    """Yield the tokens from each place on: all of them, if there are few enough."""
    starts = [int(part.documents[number]) for number in _first_documents(part).tolist()]
    longest = tokens if part.num_tokens <= tokens else tokens // len(starts)
    for start, end in zip(starts, [*starts[1:], int(part.documents[-1])], strict=True):
        yield part.tokens[start : min(end, start + longest) + _GRAM - 1]


def _hashes(tokens: np.ndarray) -> np.ndarray:
    """Return a hash of each n-gram."""
    values = np.asarray(tokens).astype(np.uint64) + np.uint64(1)
    hashes = np.zeros(max(0, len(values) - _GRAM + 1), np.uint64)
    for offset in range(_GRAM):
        hashes += values[offset : offset + len(hashes)]
        hashes *= np.uint64(_MULTIPLIER)
    return hashes


def _first_bits(hashes: np.ndarray) -> np.ndarray:
    return np.asarray(hashes >> np.uint64(64 - _TABLE_BITS)).view(np.int64)
