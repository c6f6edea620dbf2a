"""The first pass over the text: it finds every input error, measures the text and draws a sample."""

import hashlib
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from maskwright.data.readers import READERS, format_of, plain
from maskwright.data.readers.sources import Group, Source
from maskwright.data.readers.stream import END, Context, Ids, Item
from maskwright.telemetry.log import Log

SAMPLE_CHARACTERS = 16_000_000
_BLOCK = 1_000_000


@dataclass
class TextStats:
    characters: Counter[Group] = field(default_factory=Counter)
    documents: int = 0
    alphabet: set[str] = field(default_factory=set)
    # In random order, so that any first part of it is a sample too.
    sample: list[str] = field(default_factory=list)
    digest: str = ""


def read(source: Source, context: Context) -> Iterator[Item]:
    options = context.options
    if source.aligned:
        return plain.read_aligned(source.path, source.aligned, context)
    if source.text_column:
        context = replace(context, options=options.model_copy(update={"text_column": source.text_column}))
    return READERS[format_of(source.path, options.file_format, options.encoding)](source.path, context)


def survey(sources: Sequence[Source], context: Context, log: Log) -> TextStats:
    """The sample is the distinct lines with the lowest hashes, so files, formats and order do not affect it."""
    result, digest = TextStats(), hashlib.sha256()
    seen = np.zeros(0x110000, bool)
    groups = list(dict.fromkeys(source.group for source in sources))
    sample: dict[str, int] = {}
    for group in groups:
        digest.update(group.stored_key.encode())
        kept: dict[str, int] = {}
        # Each language gets the same room, so that a small one still gets pieces of its own.
        room, threshold, added = SAMPLE_CHARACTERS // len(groups), 1 << 32, 0
        for block in _blocks([source for source in sources if source.group == group], context, log):
            text = "\n".join(block)
            digest.update(text.encode())
            result.characters[group] += sum(map(len, block))
            result.documents += block.count("")
            if not text.isascii():
                seen[np.frombuffer(text.encode("utf-32-le"), np.uint32)] = True
            for line in block:
                if line and (key := zlib.crc32(line.encode())) < threshold and not isinstance(line, Ids):
                    kept[line] = key
                    added += _cost(line)
            if added > room // 4:
                kept, threshold = _lowest(kept, room, threshold)
                added = 0
        sample |= _lowest(kept, room, threshold)[0]
    result.alphabet = set(map(chr, np.flatnonzero(seen).tolist()))
    result.sample = sorted(sample, key=lambda line: (sample[line], line))
    result.digest = digest.hexdigest()
    return result


def _blocks(sources: Sequence[Source], context: Context, log: Log) -> Iterator[list[str]]:
    """Lines, with one empty string after each document."""
    block: list[str] = []
    characters, in_document = 0, False
    for source in sources:
        log.beat(source.path.name)
        for item in read(source, context):
            if item is not END or in_document:
                block.append(item or "")
                characters += len(block[-1])
            in_document = item is not END
            if characters >= _BLOCK:
                yield block
                log.advance(characters)
                block, characters = [], 0
    yield block


def _cost(line: str) -> int:
    """The trainers need several times the memory for text in which few "words" repeat."""
    return 20 + len(line) * (1 if line.count(" ") * 16 > len(line) or len(line) < 16 else 12)


def _lowest(kept: dict[str, int], room: int, threshold: int) -> tuple[dict[str, int], int]:
    chosen: dict[str, int] = {}
    for line in sorted(kept, key=kept.__getitem__):
        room -= _cost(line)
        if room < 0 and chosen:
            return chosen, kept[line]
        chosen[line] = kept[line]
    return chosen, threshold
