"""Reads opinion words, from SentiWordNet's file or from a list."""

import re
from pathlib import Path

from maskwright.data.readers.open import record_lines
from maskwright.errors import InputError

# Part of speech, id, positive score, negative score, terms, and then a gloss.
_SENTIWORDNET = re.compile(r"[anvrs]\t\d+\t(\d*\.?\d+)\t(\d*\.?\d+)\t([^\t]+)")


def opinion_words(path: Path) -> set[str]:
    """Return, in lower case, SentiWordNet's terms that have a positive or negative score, or each line's first word."""
    words: set[str] = set()
    for line in map(str.strip, record_lines(path)):
        if entry := _SENTIWORDNET.match(line):
            positive, negative, terms = entry.groups()
            if float(positive) or float(negative):
                words |= {term.partition("#")[0].lower() for term in terms.split()}
        elif line and line[0] not in "#;":
            words.add(line.split()[0].lower())
    if not words:
        raise InputError("empty-input", f"The lexicon {path} has no opinion words.", "Write one word a line.")
    return words
