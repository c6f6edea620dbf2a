"""Measures a corpus's lengths and duplicates, and how much of its text the tokenizer loses."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.runtime.context import RankContext

# These bound the audit's time and memory. All are guesses.
_SAMPLE_CHARACTERS = 300_000
_SAMPLE_LINES = 50_000
_TRACKED_LINES = 100_000
_TRACKED_REPEATS = 1000
# Assumed when the sample has no tokens. A guess.
_USUAL_CHARACTERS_PER_TOKEN = 5.0
_MARKUP = re.compile(r"<(?!unk>)[/!?]?[a-zA-Z-][^<>\n]{0,1000}>|&#?\w{2,8};")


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
