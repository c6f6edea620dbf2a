"""Defines what readers yield: lines of bounded length, stripped and never empty, with END after each document."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import groupby
from typing import cast

from maskwright.config.schema import ReadingSettings

Item = str | None
END = None
# In characters. It bounds the memory for a file without line breaks; the value is a guess.
MAX_LINE = 8192
_SENTENCE_END = re.compile(r".*(?:[.!?।؟]\s|[。！？])", re.DOTALL)


class Ids(str):
    """A line that is already tokenized: its ids, separated by spaces."""


@dataclass(frozen=True)
class ReaderContext:
    """What a reader needs besides its file, and where it counts what the user should be told."""

    options: ReadingSettings
    # Token ids by role ("cls", "sep", ...), and "size", when the tokenizer was given rather than trained.
    vocabulary: dict[str, int] | None = None
    # What readers left out, such as "a pair with an empty side", and how many times.
    skipped: Counter[str] = field(default_factory=Counter)


def cut_point(text: str, limit: int, start: int = 0) -> int:
    """Return where to cut an over-long line: after a sentence if possible, else between words, else at the limit."""
    earliest = start + limit // 2
    latest = start + limit
    if sentence := _SENTENCE_END.match(text, earliest, latest):
        return sentence.end()
    space = text.rfind(" ", earliest, latest)
    return space + 1 if space >= 0 else latest


def cut(line: str, limit: int) -> Iterator[str]:
    """Yield a line in stripped, non-empty pieces of at most `limit` characters."""
    start = 0
    while len(line) - start > limit:
        end = cut_point(line, limit, start)
        if piece := line[start:end].strip():
            yield piece
        start = end
    if piece := line[start:].strip():
        yield piece


def by_document(items: Iterator[Item]) -> Iterator[Iterator[str]]:
    """Yield each document's lines, which must be used before the next document is asked for."""
    for is_end, lines in groupby(items, lambda item: item is END):
        if not is_end:
            yield cast(Iterator[str], lines)


def document(text: str) -> Iterator[Item]:
    """Yield a text's lines as one document."""
    for line in text.replace("\r", "\n").split("\n"):
        yield from cut(line.lstrip("\ufeff"), MAX_LINE)
    yield END
