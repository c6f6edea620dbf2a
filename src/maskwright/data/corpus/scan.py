"""Makes the first pass over the text: finds every input error, measures the text and draws a sample."""

import hashlib
import sys
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

import numpy as np

from maskwright.data.readers.input_file import InputFile
from maskwright.data.readers.sources import Group, Source
from maskwright.data.readers.stream import END, Ids, ReaderContext
from maskwright.data.readers.text import read
from maskwright.runtime.context import RankContext

# The budget for the sample that the tokenizer is trained on, in the units of `_cost`. A guess.
SAMPLE_CHARACTERS = 16_000_000
# Chosen by guess, but now a stored format: where blocks end affects the digest.
_BLOCK_CHARACTERS = 1_000_000
Inspected = Mapping[Source, InputFile]


@dataclass
class TextStats:
    """What the first pass found. `alphabet` may lack ASCII characters, which every trained tokenizer gets anyway."""

    characters: Counter[Group] = field(default_factory=Counter)
    documents: int = 0
    alphabet: set[str] = field(default_factory=set)
    # In random order, so that any first part of it is a sample too.
    sample: list[str] = field(default_factory=list)
    digest: str = ""


def of_group(sources: Inspected, group: Group) -> Inspected:
    return {source: file for source, file in sources.items() if source.group == group}


class _LineSample:
    """Keeps the distinct lines with the lowest hashes, as many as a budget allows."""

    def __init__(self, budget: int) -> None:
        self.hashes: dict[str, int] = {}
        self._budget = budget
        # Lines whose hash is this or higher are known not to fit.
        self._threshold = 1 << 32
        self._cost_since_trim = 0

    def add(self, lines: list[str]) -> None:
        for line in lines:
            if not line:
                continue
            line_hash = zlib.crc32(line.encode())
            if line_hash < self._threshold and not isinstance(line, Ids):
                self.hashes[line] = line_hash
                self._cost_since_trim += _cost(line)
        # Trimming sorts the whole sample, so it waits until there is enough to drop.
        if self._cost_since_trim > self._budget // 4:
            self.trim()

    def trim(self) -> None:
        """Drop the lines with the highest hashes until the rest fit the budget, but keep at least one."""
        kept: dict[str, int] = {}
        cost = 0
        for line in sorted(self.hashes, key=self.hashes.__getitem__):
            cost += _cost(line)
            if cost > self._budget and kept:
                self._threshold = self.hashes[line]
                break
            kept[line] = self.hashes[line]
        self.hashes = kept
        self._cost_since_trim = 0


def scan(sources: Inspected, context: ReaderContext, rank: RankContext) -> TextStats:
    """Read all the text once, and return its size, alphabet, digest and a sample.

    The sample is the distinct lines with the lowest hashes, so files, formats and order do not affect it.
    """
    stats = TextStats()
    digest = hashlib.sha256()
    seen_code_points = np.zeros(sys.maxunicode + 1, bool)
    groups = list(dict.fromkeys(source.group for source in sources))
    line_hashes: dict[str, int] = {}
    for group in groups:
        digest.update(group.stored_key.encode())
        members = of_group(sources, group)
        # Each language gets the same budget, so that a small one still gets tokens of its own.
        sample = _LineSample(SAMPLE_CHARACTERS // len(groups))
        for block in _blocks(members, context, rank):
            text = "\n".join(block)
            digest.update(text.encode())
            stats.characters[group] += sum(map(len, block))
            stats.documents += block.count("")
            if not text.isascii():
                code_points = np.frombuffer(text.encode("utf-32-le"), np.uint32)
                seen_code_points[code_points] = True
            sample.add(block)
        sample.trim()
        line_hashes |= sample.hashes
    stats.alphabet = set(map(chr, np.flatnonzero(seen_code_points).tolist()))
    stats.sample = sorted(line_hashes, key=lambda line: (line_hashes[line], line))
    stats.digest = digest.hexdigest()
    return stats


def _blocks(sources: Inspected, context: ReaderContext, rank: RankContext) -> Iterator[list[str]]:
    """Yield the lines in blocks, with one empty string after each document."""
    block: list[str] = []
    characters = 0
    in_document = False
    for source, file in sources.items():
        rank.log.beat(source.path.name)
        rank.check_stop()
        for item in read(source, file, context):
            if item is not END:
                block.append(item)
                characters += len(item)
                in_document = True
            elif in_document:
                block.append("")
                in_document = False
            if characters >= _BLOCK_CHARACTERS:
                yield block
                rank.advance(characters)
                block = []
                characters = 0
    yield block


def _cost(line: str) -> int:
    """Estimate the memory that a tokenizer's trainer needs for a line, in characters of ordinary text.

    Text without spaces needs several times as much, since few of its "words" repeat. The numbers are guesses.
    """
    has_short_words = line.count(" ") * 16 > len(line) or len(line) < 16
    cost_per_character = 1 if has_short_words else 12
    return 20 + cost_per_character * len(line)
