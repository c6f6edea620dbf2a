"""CoNLL-style files: a word and its tag on each line, and a blank line between sentences."""

import re
from dataclasses import dataclass
from pathlib import Path

from maskwright.data.readers.open import head_text, record_lines
from maskwright.errors import InputError


@dataclass(frozen=True)
class Tagged:
    words: list[str]
    tags: list[str]
    path: Path
    line: int


def _fields(line: str) -> list[str]:
    return re.split(r" *\t[ \t]*" if "\t" in line.strip() else " +", line.strip(" \t\n"))


def recognises(path: Path, encoding: str | None) -> bool:
    lines = [line for line in head_text(path, encoding, 20_000).strip().split("\n")[:-1] if not line.startswith("# ")]
    rows = [_fields(line) for line in lines if line.strip()]
    tags = sum(len(row) > 1 and bool(re.fullmatch(r"O|[BIESLU]-\S+", row[-1])) for row in rows)
    single_words = all(" " not in row[0] and 1 < len(row) == len(rows[0]) for row in rows) and len(rows) < 0.99 * len(
        lines
    )
    return bool(rows) and (tags > 0.9 * len(rows) or single_words or path.suffix.lower() in (".conll", ".iob", ".bio"))


def read(path: Path, encoding: str | None, labelled: bool) -> list[Tagged]:
    """The word is in the first column and the tag in the last."""
    sentences: list[Tagged] = []
    is_open = False
    for number, line in enumerate(record_lines(path, encoding), 1):
        if not line.strip() or line.startswith("-DOCSTART-"):
            is_open = False
        elif is_open or not re.match(r"# \S+ ?[=:] ", line):
            fields = _fields(line)
            if labelled and len(fields) < 2:
                message = f"{path}, line {number} has a word or a tag, but not both."
                raise InputError("bad-record", message, "Write the word, a tab and its tag.")
            if not is_open:
                sentences.append(Tagged([], [], path, number))
            is_open = True
            sentences[-1].words.append(fields[0])
            sentences[-1].tags.extend(fields[-1:] if labelled else [])
    return sentences
