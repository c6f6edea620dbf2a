"""Reads plain text as every reader of text yields it: stripped lines of bounded length, and END after each document."""

import re
import statistics
from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import cast

from maskwright.data.readers.input_file import InputFile
from maskwright.data.readers.open import holds_nul, open_text, record_lines, undecodable

Item = str | None
END = None
# In characters. It bounds the memory for a file without line breaks; the value is a guess.
MAX_LINE = 8192
_SENTENCE_END = re.compile(r".*(?:[.!?।؟]\s|[。！？])", re.DOTALL)


class Ids(str):
    """A line that is already tokenized: its ids, separated by spaces."""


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
    return (cast(Iterator[str], lines) for is_end, lines in groupby(items, lambda item: item is END) if not is_end)


def read(file: InputFile) -> Iterator[Item]:
    """Yield a text file's lines, and END wherever its layout ends a document."""
    layout = file.documents
    number = 1
    line_has_text = False
    # An over-long line is read in chunks; this is what was left of the last one after its cut.
    carried = ""
    try:
        with open_text(file.path, file.encoding) as stream:
            while chunk := stream.readline(MAX_LINE + 1 - len(carried)):
                if "\0" in chunk:
                    raise holds_nul(file.path, number)
                text = carried + chunk
                carried = ""
                ends_line = text[-1] == "\n"
                if len(text) > MAX_LINE and not ends_line:
                    end = cut_point(text, MAX_LINE)
                    carried = text[end:]
                    text = text[:end]
                text = text.lstrip("\ufeff").strip()
                if text:
                    line_has_text = True
                    yield text
                if ends_line:
                    if layout == "line" or (layout == "blank-line" and not line_has_text):
                        yield END
                    number += 1
                    line_has_text = False
    except UnicodeError as error:
        raise undecodable(file.path, number, error) from None
    yield from cut(carried, MAX_LINE)
    yield END


def numbered_lines(file: InputFile) -> Iterator[tuple[int, str]]:
    """Yield each line that is not blank, stripped, after its number from 1."""
    for number, line in enumerate(record_lines(file.path, file.encoding), 1):
        if text := line.strip():
            yield number, text


def is_wrapped(lines: Sequence[str]) -> bool:
    """Return whether lines break at a margin rather than at the ends of sentences. The thresholds are guesses."""
    full_lines = lines[:-1]
    if len(full_lines) < 2:
        return False
    lengths = [len(line) for line in full_lines]
    margin = max(lengths)
    if not 50 <= margin <= 132 or statistics.median(lengths) < 0.85 * margin:
        return False
    unfinished = sum(line[-1].isalnum() or line[-1] in ",-" for line in full_lines)
    return unfinished > len(full_lines) / 2 and any(". " in line or line.endswith(".") for line in lines)
