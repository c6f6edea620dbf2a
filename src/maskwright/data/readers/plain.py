"""Reads plain text, WikiExtractor's output, and pairs of aligned files."""

import html
import statistics
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path

from maskwright.data.readers import xlm
from maskwright.data.readers.input_file import InputFile
from maskwright.data.readers.open import encoding_of, holds_nul, open_text, record_lines, undecodable
from maskwright.data.readers.stream import END, MAX_LINE, Item, ReaderContext, cut, cut_point
from maskwright.errors import InputError

# One file among many is taken for a single document if it has fewer characters than this. A guess.
_SHORT_FILE = 32_000
LAYOUTS = {"blank-line": "documents end at blank lines", "line": "one document a line", "file": "one document a file"}


def read(file: InputFile, context: ReaderContext) -> Iterator[Item]:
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


def infer_layout(head: str, among_many: bool) -> str:
    """Return how a file separates its documents, as a key of `LAYOUTS`, judged from its start."""
    lines = [line.strip() for line in head.strip().split("\n")]
    if not all(lines):
        return "blank-line"
    if (among_many and len(head) < _SHORT_FILE) or is_wrapped(lines):
        return "file"
    return "line"


def read_wikiextractor(file: InputFile, context: ReaderContext) -> Iterator[Item]:
    """Yield each `<doc>` element as a document."""
    for line in record_lines(file.path, file.encoding):
        text = line.strip()
        if text == "</doc>" or (text.startswith(("<doc ", "<doc>")) and text.endswith(">")):
            yield END
        else:
            yield from cut(html.unescape(text), MAX_LINE)
    yield END


def read_aligned(path: Path, other: Path, context: ReaderContext) -> Iterator[Item]:
    """Yield each line and its translation as a document of two lines."""
    source = _AlignedFile(path, context.options.encoding)
    target = _AlignedFile(other, context.options.encoding)
    for source_text, target_text in zip_longest(source, target, fillvalue=""):
        if source_text and target_text:
            yield source_text
            yield target_text
            yield END
        elif source_text or target_text:
            context.skipped["a pair with an empty side"] += 1
    # Files that differ only by blank lines at the end are still aligned.
    if source.num_lines != target.num_lines and source.last_text_line != target.last_text_line:
        raise InputError(
            "misaligned",
            f"{path} has {source.num_lines} lines and {other} has {target.num_lines}, "
            "so they cannot be aligned line by line.",
            "Find the missing or extra lines; every line must have its translation at the same number.",
        )


class _AlignedFile:
    """Yields the stripped lines of one side of a parallel text, and counts them."""

    def __init__(self, path: Path, encoding: str | None) -> None:
        if path.suffix == ".pth":
            self._lines = xlm.sentences(path)
        else:
            self._lines = record_lines(path, encoding_of(path, encoding))
        self.num_lines = 0
        self.last_text_line = 0

    def __iter__(self) -> Iterator[str]:
        for line in self._lines:
            self.num_lines += 1
            text = line.strip()
            if text:
                self.last_text_line = self.num_lines
            yield text
