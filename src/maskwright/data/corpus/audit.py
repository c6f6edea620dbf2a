"""Measures a corpus's lengths and duplicates, what its tokenizer loses, and what its two splits have in common."""

import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from maskwright.data.corpus.store import Corpus, Partition
from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.runtime.context import RankContext
from maskwright.telemetry.events import Finding

# These bound the audit's time and memory. All are guesses.
_SAMPLE_CHARACTERS = 300_000
_SAMPLE_LINES = 50_000
_TRACKED_LINES = 100_000
_TRACKED_REPEATS = 1000
# Assumed when the sample has no tokens. A guess.
_USUAL_CHARACTERS_PER_TOKEN = 5.0
_MARKUP = re.compile(r"<(?!unk>)[/!?]?[a-zA-Z-][^<>\n]{0,1000}>|&#?\w{2,8};")
# Guesses. A document is a copy if this share of its 12-grams of tokens occur in training, as they do while fewer than
# one token in 14 differs.
_GRAM = 12
_SHARED_GRAMS = 0.4
# Single characters say less, and 12 of them recur by chance: four bases make only 17M such n-grams.
_GRAM_OF_CHARACTERS = 40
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


def tokenizer_audit(vocabulary: Vocabulary, sample: list[str]) -> dict[str, Any]:
    """Return the tokenizer's rates of unknown tokens and lost characters, measured before the long work starts."""
    characters_so_far = np.cumsum([len(line) for line in sample[:_SAMPLE_LINES]])
    last_line = int(np.searchsorted(characters_so_far, _SAMPLE_CHARACTERS))
    lines = sample[: last_line + 1]
    tokenizer = vocabulary.for_text()
    encodings = tokenizer.encode_batch(lines, add_special_tokens=False)
    unknown = Counter(
        line[start:end].strip()[:30]
        for line, encoding in zip(lines, encodings, strict=True)
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True)
        if token == vocabulary.ids["unk"]
    )
    before = _characters(lines)
    after = _characters(tokenizer.decode_batch([encoding.ids for encoding in encodings]))
    lost = before - after
    tokens = sum(len(encoding.ids) for encoding in encodings)
    return {
        "unknown_rate": unknown.total() / max(1, tokens),
        "unknown_examples": [text for text, _ in unknown.most_common(5)],
        "lost_rate": lost.total() / max(1, before.total()),
        "lost_examples": [f"U+{ord(c):04X} {unicodedata.name(c, 'unnamed')}" for c, _ in lost.most_common(3)],
        "characters_per_token": sum(map(len, lines)) / tokens if tokens else _USUAL_CHARACTERS_PER_TOKEN,
    }


def markup_rate(sample: list[str]) -> float:
    """Return the share of the characters that are in HTML or XML tags, or are character references."""
    text = "\n".join(sample[:_SAMPLE_LINES])[:_SAMPLE_CHARACTERS]
    return sum(map(len, _MARKUP.findall(text))) / max(1, len(text))


def _characters(lines: Iterable[str]) -> Counter[str]:
    """Count characters, ignoring case and spaces. They are decomposed, so that a stripped accent counts as lost."""
    decomposed = unicodedata.normalize("NFKD", "".join(lines).casefold())
    return Counter("".join(decomposed.split()))


def shard_audit(paths: Iterable[Path], rank: RankContext) -> dict[str, Any]:
    """Return sentence and document lengths, and the share of characters in lines that repeat an earlier line."""
    # The distinct lines with the lowest hashes stand for all of them.
    hashes = np.zeros(0, np.uint64)
    lengths: np.ndarray = np.zeros(0)
    repeated: Counter[str] = Counter()
    sentence_lengths: Counter[int] = Counter()
    document_lengths: Counter[int] = Counter()
    characters = 0
    for path in paths:
        with np.load(path) as shard:
            characters += int(shard["characters"])
            hashes, first_seen = np.unique(np.concatenate([hashes, shard["line_hashes"]]), return_index=True)
            hashes = hashes[:_TRACKED_LINES]
            lengths = np.concatenate([lengths, shard["line_lengths"]])[first_seen[:_TRACKED_LINES]]
            repeats = zip(shard["repeated_lines"].tolist(), shard["repeated_counts"].tolist(), strict=True)
            repeated.update(dict(repeats))
            repeated = Counter(dict(repeated.most_common(_TRACKED_REPEATS)))
            sentence_lengths.update(shard["sentence_lengths"].tolist())
            document_lengths.update(shard["document_lengths"].tolist())
        rank.advance()
    tracked_share = float(hashes[-1]) / 2**64 if len(hashes) == _TRACKED_LINES else 1.0
    worst = max(repeated, key=lambda line: (repeated[line] - 1) * len(line), default="")
    return {
        "sentences": sentence_lengths.total(),
        "sentence_tokens": _quantiles(sentence_lengths),
        "document_tokens": _quantiles(document_lengths),
        "duplicate_rate": max(0.0, 1 - float(lengths.sum()) / tracked_share / max(1, characters)),
        "worst_duplicate": worst,
        "worst_duplicate_count": repeated[worst],
    }


def _quantiles(histogram: Counter[int]) -> dict[str, int]:
    values = sorted(histogram) or [0]
    cumulative = np.cumsum([histogram[value] for value in values])
    shares = {"median": 0.5, "p95": 0.95, "max": 1.0}
    return {name: values[int(np.searchsorted(cumulative, share * cumulative[-1]))] for name, share in shares.items()}


def log_frequencies(counts: np.ndarray) -> np.ndarray:
    """Return each token's unigram log-probability, with add-one smoothing so that no token is impossible."""
    smoothed = counts + 1.0
    return np.asarray(np.log(smoothed / smoothed.sum()))


def overlap_finding(corpus: Corpus, beat: Callable[[], None]) -> Finding | None:
    """Warn if the training text has much of the validation text too, exactly or nearly."""
    size = _GRAM_OF_CHARACTERS if corpus.vocabulary.is_alphabet else _GRAM
    documents = [_hashes(tokens, size) for part in corpus.valid for tokens in _sampled_documents(part, size)]
    documents = [grams for grams in documents if len(grams)]
    if not documents:
        return None
    wanted = np.unique(np.concatenate(documents))
    is_found = np.zeros(len(wanted), bool)
    # Most n-grams are ruled out by their first bits, which is far faster than a search.
    may_be_wanted = np.zeros(1 << _TABLE_BITS, bool)
    may_be_wanted[_first_bits(wanted)] = True
    for part in corpus.train:
        for tokens in _sampled_stretches(part, _TRAINING_TOKENS // len(corpus.train), size):
            grams = _hashes(tokens, size)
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


def _sampled_documents(part: Partition, least: int) -> Iterator[np.ndarray]:
    """Yield the first tokens of a few documents at each place. A short one runs on into the next."""
    numbers = np.unique(_first_documents(part)[:, None] + np.arange(_DOCUMENTS_PER_PLACE))
    for number in numbers[numbers < part.num_documents].tolist():
        start, end = int(part.documents[number]), int(part.documents[number + 1])
        yield part.tokens[start : start + min(max(end - start, least), _DOCUMENT_TOKENS)]


def _sampled_stretches(part: Partition, tokens: int, size: int) -> Iterator[np.ndarray]:
    """Yield the tokens from each place on: all of them, if there are few enough."""
    starts = [int(part.documents[number]) for number in _first_documents(part).tolist()]
    longest = tokens if part.num_tokens <= tokens else tokens // len(starts)
    for start, end in zip(starts, [*starts[1:], int(part.documents[-1])], strict=True):
        yield part.tokens[start : min(end, start + longest) + size - 1]


def _hashes(tokens: np.ndarray, size: int) -> np.ndarray:
    """Return a hash of each n-gram of this size."""
    values = np.asarray(tokens).astype(np.uint64) + np.uint64(1)
    hashes = np.zeros(max(0, len(values) - size + 1), np.uint64)
    for offset in range(size):
        hashes += values[offset : offset + len(hashes)]
        hashes *= np.uint64(_MULTIPLIER)
    return hashes


def _first_bits(hashes: np.ndarray) -> np.ndarray:
    return np.asarray(hashes >> np.uint64(64 - _TABLE_BITS)).view(np.int64)
