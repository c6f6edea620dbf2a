"""Reads CoNLL-style files: a word and its tag on each line, and a blank line between sentences."""

import re
from dataclasses import dataclass
from pathlib import Path

from maskwright.data.readers.open import head_text, record_lines
from maskwright.errors import InputError

# Such as "# sent_id = 1". It counts only before a sentence, since # can also be a word.
_COMMENT = re.compile(r"# \S+ ?[=:] ")


@dataclass(frozen=True)
class Tagged:
    """A sentence with a tag for each word, and the line on which it starts."""

    words: list[str]
    tags: list[str]
    path: Path
    line: int


def _fields(line: str) -> list[str]:
    """Split a line at tabs, or at spaces if it has none."""
    separator = r" *\t[ \t]*" if "\t" in line.strip() else " +"
    return re.split(separator, line.strip(" \t\n"))


def recognises(path: Path, encoding: str | None) -> bool:
    """Return whether the file looks like CoNLL, by its extension, tags or shape. The thresholds are guesses."""
    whole_lines = head_text(path, encoding, 20_000).strip().split("\n")[:-1]
    lines = [line for line in whole_lines if not line.startswith("# ")]
    rows = [_fields(line) for line in lines if line.strip()]
    if not rows:
        return False
    if path.suffix.lower() in (".conll", ".iob", ".bio"):
        return True
    bio_rows = [row for row in rows if len(row) > 1 and re.fullmatch(r"O|[BIESLU]-\S+", row[-1])]
    if len(bio_rows) > 0.9 * len(rows):
        return True
    width = len(rows[0])
    one_word_a_row = width > 1 and all(len(row) == width and " " not in row[0] for row in rows)
    has_sentence_breaks = len(rows) < 0.99 * len(lines)
    return one_word_a_row and has_sentence_breaks


def read(path: Path, encoding: str | None, labelled: bool) -> list[Tagged]:
    """Return the file's sentences. The word is in the first column and the tag in the last."""
    sentences: list[Tagged] = []
    is_open = False
    for number, line in enumerate(record_lines(path, encoding), 1):
        if not line.strip() or line.startswith("-DOCSTART-"):
            is_open = False
        elif is_open or not _COMMENT.match(line):
            fields = _fields(line)
            if labelled and len(fields) < 2:
                message = f"{path}, line {number} has a word or a tag, but not both."
                raise InputError("bad-record", message, "Write the word, a tab and its tag.")
            if not is_open:
                sentences.append(Tagged([], [], path, number))
            is_open = True
            sentences[-1].words.append(fields[0])
            if labelled:
                sentences[-1].tags.append(fields[-1])
    return sentences
