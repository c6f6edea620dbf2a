"""What readers yield: lines of bounded length, stripped and never empty, with END after each document."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

from maskwright.config.schema import ReadingSettings

Item = str | None
END = None
MAX_LINE = 8192
_SENTENCE_END = re.compile(r".*(?:[.!?।؟]\s|[。！？])", re.DOTALL)


class Ids(str):
    """A line that is already tokenized: its ids, separated by spaces."""


@dataclass(frozen=True)
class Context:
    options: ReadingSettings
    among_many: bool = False
    # Token ids by role ("cls", "sep", ...), and "size", when the tokenizer was given rather than trained.
    vocabulary: dict[str, int] | None = None
    # What readers inferred, for the user to see: each phrase with the number of files it applied to.
    remarks: Counter[str] = field(default_factory=Counter)
    # What readers left out, such as "a pair with an empty side", and how many times.
    skipped: Counter[str] = field(default_factory=Counter)


def cut_point(text: str, limit: int, start: int = 0) -> int:
    """Where to cut an over-long line: after a sentence if possible, else between words."""
    low, high = start + limit // 2, start + limit
    if sentence := _SENTENCE_END.match(text, low, high):
        return sentence.end()
    return text.rfind(" ", low, high) + 1 or high


def cut(line: str, limit: int) -> Iterator[str]:
    start = 0
    while len(line) - start > limit:
        end = cut_point(line, limit, start)
        if piece := line[start:end].strip():
            yield piece
        start = end
    if piece := line[start:].strip():
        yield piece


def document(text: str) -> Iterator[Item]:
    for line in text.replace("\r", "\n").split("\n"):
        yield from cut(line.lstrip("\ufeff"), MAX_LINE)
    yield END
