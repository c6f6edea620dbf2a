"""Plain text, WikiExtractor's output, and pairs of aligned files."""

import html
import statistics
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from pathlib import Path

from maskwright.data.readers import xlm
from maskwright.data.readers.open import head_text, holds_nul, open_text, record_lines
from maskwright.data.readers.stream import END, MAX_LINE, Context, Item, cut, cut_point
from maskwright.errors import InputError

_SHORT_FILE = 32_000
_MARKUP = {".htm", ".html", ".rtf", ".xhtml", ".xml"}
_LAYOUTS = {"blank-line": "documents end at blank lines", "line": "one document a line", "file": "one document a file"}


def read(path: Path, context: Context) -> Iterator[Item]:
    layout: str = context.options.documents
    if layout == "auto":
        layout = _infer_layout(head_text(path, context.options.encoding), context.among_many)
        context.remarks[f"{_LAYOUTS[layout]} (--documents)"] += 1
    if _MARKUP.intersection(suffix.lower() for suffix in path.suffixes):
        context.remarks["markup is read as text, tags and all (convert it to text first to leave them out)"] += 1
    with open_text(path, context.options.encoding) as stream:
        number, carried, line_has_text = 1, "", False
        while chunk := stream.readline(MAX_LINE + 1 - len(carried)):
            if "\0" in chunk:
                raise holds_nul(path, number)
            text, carried = carried + chunk, ""
            ends_line = text[-1] == "\n"
            if len(text) > MAX_LINE and not ends_line:
                end = cut_point(text, MAX_LINE)
                text, carried = text[:end], text[end:]
            if text := text.lstrip("\ufeff").strip():
                line_has_text = True
                yield text
            if ends_line:
                if layout == "line" or (layout == "blank-line" and not line_has_text):
                    yield END
                number, line_has_text = number + 1, False
        yield from cut(carried, MAX_LINE)
    yield END


def is_wrapped(lines: Sequence[str]) -> bool:
    """Whether lines break at a margin rather than at the ends of sentences."""
    lengths = [len(line) for line in lines[:-1]]
    if len(lengths) < 2 or not 50 <= max(lengths) <= 132 or statistics.median(lengths) < 0.85 * max(lengths):
        return False
    unfinished = sum(line[-1].isalnum() or line[-1] in ",-" for line in lines[:-1])
    return unfinished > len(lengths) / 2 and any(". " in line or line.endswith(".") for line in lines)


def _infer_layout(head: str, among_many: bool) -> str:
    lines = [line.strip() for line in head.strip().split("\n")]
    if not all(lines):
        return "blank-line"
    return "file" if (among_many and len(head) < _SHORT_FILE) or is_wrapped(lines) else "line"


def read_wikiextractor(path: Path, context: Context) -> Iterator[Item]:
    for line in record_lines(path, context.options.encoding):
        text = line.strip()
        if text == "</doc>" or (text.startswith(("<doc ", "<doc>")) and text.endswith(">")):
            yield END
        else:
            yield from cut(html.unescape(text), MAX_LINE)
    yield END


def read_aligned(path: Path, other: Path, context: Context) -> Iterator[Item]:
    """Each pair of lines is a document of two lines."""
    encoding = context.options.encoding
    sides = [xlm.sentences(file) if file.suffix == ".pth" else record_lines(file, encoding) for file in (path, other)]
    counts, last_text = [0, 0], [0, 0]
    for pair in zip_longest(*sides):
        texts = [(line or "").strip() for line in pair]
        for side in (0, 1):
            counts[side] += pair[side] is not None
            last_text[side] = counts[side] if texts[side] else last_text[side]
        if all(texts):
            yield from (*texts, END)
        elif any(texts):
            context.skipped["a pair with an empty side"] += 1
    if counts[0] != counts[1] and last_text[0] != last_text[1]:
        raise InputError(
            "misaligned",
            f"{path} has {counts[0]} lines and {other} has {counts[1]}, so they cannot be aligned line by line.",
            "Find the missing or extra lines; every line must have its translation at the same number.",
        )
