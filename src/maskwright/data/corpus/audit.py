"""What the corpus is like, and what the tokenizer does to it."""

import unicodedata
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.telemetry.log import Log

_SAMPLE_CHARACTERS = 300_000
_TRACKED_LINES = 100_000


def tokenizer_audit(vocabulary: Vocabulary, sample: list[str]) -> dict[str, Any]:
    """Measured on a sample, before the long work starts."""
    lines = sample[: 1 + int(np.searchsorted(np.cumsum([len(line) for line in sample[:50_000]]), _SAMPLE_CHARACTERS))]
    tokenizer = vocabulary.for_text()
    encodings = tokenizer.encode_batch(lines, add_special_tokens=False)
    unknown = Counter(
        line[start:end].strip()[:30]
        for line, encoding in zip(lines, encodings, strict=True)
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True)
        if token == vocabulary.ids["unk"]
    )
    before = _characters(lines)
    lost = before - _characters(tokenizer.decode_batch([encoding.ids for encoding in encodings]))
    tokens = sum(len(encoding.ids) for encoding in encodings)
    return {
        "unknown_rate": unknown.total() / max(1, tokens),
        "unknown_examples": [text for text, _ in unknown.most_common(5)],
        "lost_rate": lost.total() / max(1, before.total()),
        "lost_examples": [f"U+{ord(c):04X} {unicodedata.name(c, 'unnamed')}" for c, _ in lost.most_common(3)],
        "characters_per_token": sum(map(len, lines)) / tokens if tokens else 5.0,
    }


def _characters(lines: Iterable[str]) -> Counter[str]:
    """Decomposed, so that a stripped accent counts; case and spacing do not."""
    return Counter("".join(unicodedata.normalize("NFKD", "".join(lines).casefold()).split()))


def shard_audit(paths: Iterable[Path], log: Log) -> dict[str, Any]:
    """Lengths, and the share of characters in lines that repeat an earlier line.

    That share is exact up to 100,000 distinct lines. Beyond, it is estimated from the lines with the lowest hashes.
    """
    hashes, lengths, cut_off = np.zeros(0, np.uint64), np.zeros(0), 1.0
    repeated: Counter[str] = Counter()
    histograms = {name: Counter[int]() for name in ("sentence", "document")}
    characters = 0
    for path in paths:
        with np.load(path) as shard:
            characters += int(shard["characters"])
            new = shard["line_hashes"]
            low = new / 2**64 <= cut_off
            hashes, first = np.unique(np.concatenate([hashes, new[low]]), return_index=True)
            lengths = np.concatenate([lengths, shard["line_lengths"][low]])[first]
            if len(hashes) > _TRACKED_LINES:
                hashes, lengths = hashes[:_TRACKED_LINES], lengths[:_TRACKED_LINES]
                cut_off = float(hashes[-1]) / 2**64
            repeated.update(dict(zip(shard["repeated_lines"].tolist(), shard["repeated_counts"].tolist(), strict=True)))
            repeated = Counter(dict(repeated.most_common(1000)))
            for name, histogram in histograms.items():
                histogram.update(shard[f"{name}_lengths"].tolist())
        log.beat()
    worst = max(repeated, key=lambda line: (repeated[line] - 1) * len(line), default="")
    return {
        "sentences": histograms["sentence"].total(),
        **{f"{name}_tokens": _quantiles(histogram) for name, histogram in histograms.items()},
        "duplicate_rate": max(0.0, 1 - float(lengths.sum()) / cut_off / max(1, characters)),
        "worst_duplicate": worst,
        "worst_duplicate_count": repeated[worst],
    }


def _quantiles(histogram: Counter[int]) -> dict[str, int]:
    values = sorted(histogram) or [0]
    cumulative = np.cumsum([histogram[value] for value in values])
    shares = {"median": 0.5, "p95": 0.95, "max": 1.0}
    return {name: values[int(np.searchsorted(cumulative, share * cumulative[-1]))] for name, share in shares.items()}


def log_frequencies(counts: np.ndarray) -> np.ndarray:
    """The guess that knows word frequencies and nothing else; one is added so that no token is impossible."""
    return np.asarray(np.log((counts + 1.0) / (counts + 1.0).sum()))
