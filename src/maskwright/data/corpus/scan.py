"""Makes the first pass over the text: finds every input error, measures the text and draws a sample."""

import hashlib
import sys
import zlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from maskwright.data.corpus.sharing import Inspected, Part
from maskwright.data.readers.plain import END, Ids
from maskwright.data.readers.sources import Group
from maskwright.data.readers.text import ReaderContext, read
from maskwright.runtime.context import RankContext
from maskwright.runtime.process_group import ProcessGroup

# The budget for the sample that the tokenizer is trained on, in the units of `_cost`. A guess.
SAMPLE_CHARACTERS = 16_000_000
# Chosen by guess, but now a stored format: where blocks end affects the digest.
_BLOCK_CHARACTERS = 1_000_000


@dataclass
class TextStats:
    """What the first pass found. `alphabet` may lack ASCII characters, which every trained tokenizer gets anyway."""

    characters: Counter[Group] = field(default_factory=Counter)
    documents: int = 0
    alphabet: set[str] = field(default_factory=set)
    # In random order, so that any first part of it is a sample too.
    sample: list[str] = field(default_factory=list)
    digest: str = ""
    # Each with its characters.
    parts: list[tuple[Part, int]] = field(default_factory=list)


class _Measures(NamedTuple):
    characters: int
    documents: int
    digest: str


class _LineSample:
    """Keeps the distinct lines with the lowest hashes, as many as a budget allows."""

    def __init__(self, budget: int) -> None:
        self.hashes: dict[str, int] = {}
        self._budget = budget
        # Lines whose hash is this or higher are known not to fit.
        self._threshold = 1 << 32
        self._cost_since_trim = 0

    def add(self, lines: list[str]) -> None:
        for line in filter(None, lines):
            line_hash = zlib.crc32(line.encode())
            if line_hash < self._threshold and not isinstance(line, Ids):
                self.hashes[line] = line_hash
                self._cost_since_trim += _cost(line)
        # Trimming sorts the whole sample, so it waits until there is enough to drop.
        if self._cost_since_trim > self._budget // 4:
            self.trim()

    def trim(self) -> None:
        """Drop the lines with the highest hashes until the rest fit the budget, but keep at least one."""
        self._lower_threshold((self.hashes[line], _cost(line)) for line in self.hashes)
        self._cost_since_trim = 0

    def join(self, world: ProcessGroup) -> None:
        """Become the sample of all ranks' lines. Their hashes go first, so that only the lines that fit are sent."""
        sizes = np.array([(self.hashes[line], _cost(line)) for line in self.hashes], np.uint32).reshape(-1, 2)
        everyone = world.all_gather_object((self._threshold, sizes))
        self._threshold = min(threshold for threshold, _ in everyone)
        self._lower_threshold(np.unique(np.concatenate([theirs for _, theirs in everyone]), axis=0).tolist())
        for theirs in world.all_gather_object(self.hashes):
            self.hashes |= theirs
        self.trim()

    def _lower_threshold(self, hashes_and_costs: Iterable[tuple[int, int]]) -> None:
        """Drop the lines from the hash that exceeds the budget on. Equal hashes go together, whatever their order."""
        ordered = sorted(hashes_and_costs)
        total = 0
        for line_hash, cost in ordered:
            total += cost
            if total > self._budget and line_hash > ordered[0][0]:
                self._threshold = min(self._threshold, line_hash)
                break
        self.hashes = {line: line_hash for line, line_hash in self.hashes.items() if line_hash < self._threshold}


def scan(parts: Sequence[Part], context: ReaderContext, rank: RankContext) -> TextStats:
    """Read all the text once, and return its size, alphabet, digest and a sample.

    The sample is the distinct lines with the lowest hashes, so files, formats and order do not affect it.
    If any group has several parts, the ranks share them out. Otherwise each reads all, and can check the others.
    """
    groups = list(dict.fromkeys(part.group for part in parts))
    is_divided = len(parts) > len(groups)
    world = rank.world if is_divided else ProcessGroup()
    # Each language gets the same budget, so that a small one still gets tokens of its own.
    samples = {group: _LineSample(SAMPLE_CHARACTERS // len(groups)) for group in groups}
    seen_code_points = np.zeros(sys.maxunicode + 1, bool)
    digest = hashlib.sha256()
    measured: dict[int, _Measures] = {}
    for number, part in list(enumerate(parts))[world.rank :: world.size]:
        if is_divided:
            digest = hashlib.sha256()
        digest.update(part.group.stored_key.encode())
        characters = 0
        documents = 0
        for block in _blocks(part.sources, context, rank):
            text = "\n".join(block)
            digest.update(text.encode())
            characters += sum(map(len, block))
            documents += block.count("")
            if not text.isascii():
                seen_code_points[np.frombuffer(text.encode("utf-32-le"), np.uint32)] = True
            samples[part.group].add(block)
        measured[number] = _Measures(characters, documents, digest.hexdigest())

    stats = TextStats()
    for theirs, alphabet in world.all_gather_object((measured, np.flatnonzero(seen_code_points))):
        measured |= theirs
        stats.alphabet.update(map(chr, alphabet.tolist()))
    for number, part in enumerate(parts):
        stats.parts.append((part, measured[number].characters))
        stats.characters[part.group] += measured[number].characters
        stats.documents += measured[number].documents
    if is_divided:
        digest = hashlib.sha256("".join(measured[number].digest for number in sorted(measured)).encode())
    stats.digest = digest.hexdigest()
    stats.sample = _joined_sample(samples.values(), world)
    return stats


def _joined_sample(samples: Iterable[_LineSample], world: ProcessGroup) -> list[str]:
    line_hashes: dict[str, int] = {}
    for sample in samples:
        sample.trim()
        if world.size > 1:
            sample.join(world)
        line_hashes |= sample.hashes
    return sorted(line_hashes, key=lambda line: (line_hashes[line], line))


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
