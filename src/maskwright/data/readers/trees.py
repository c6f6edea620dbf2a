"""Reads bracketed sentiment trees, one a line, such as `(3 (2 very) (3 good))`, and lists of opinion words."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from maskwright.data.readers.input_file import InputFile
from maskwright.data.readers.open import record_lines
from maskwright.errors import InputError

UNLABELLED = -1
MAX_CHARACTERS = 1_000_000
MAX_DEPTH = 1000
_ESCAPES = {"-LRB-": "(", "-RRB-": ")", "-LSB-": "[", "-RSB-": "]", "-LCB-": "{", "-RCB-": "}"}
# Only ASCII space separates: a word may hold a no-break space.
_TOKEN = re.compile(
    r"\([ \t]*+(?P<leaf_label>[^ \t()]++)[ \t]++(?P<word>[^()]++)\)"  # a whole leaf: (2 very)
    r"|\([ \t]*(?P<inner_label>[^ \t()]*)"  # the start of an inner node: (3
    r"|\)"  # the end of one
    r"|[^ \t]"  # anything else is an error
)
# Part of speech, id, positive score, negative score, terms, and then a gloss.
_SENTIWORDNET = re.compile(r"[anvrs]\t\d+\t(\d*\.?\d+)\t(\d*\.?\d+)\t([^\t]+)")


class Phrase(NamedTuple):
    """A span of words with its label. `parent` is an index into the tree's phrases."""

    start: int
    end: int
    label: int
    parent: int


@dataclass(frozen=True)
class Tree:
    """A sentence and its phrases: the inner nodes, in pre-order. The root comes first and has the parent -1."""

    words: list[str]
    phrases: list[Phrase]
    line: int | None = None


def read_trees(file: InputFile) -> Iterator[Tree]:
    for number, line in enumerate(record_lines(file.path, file.encoding), 1):
        if line.strip():
            yield replace(parse(line, f"{file.path}, line {number}"), line=number)


def parse(line: str, place: str) -> Tree:
    """Parse one tree; errors name `place`. A label that is not a number, such as a parser's NP, is `UNLABELLED`."""
    if len(line) > MAX_CHARACTERS:
        raise _too_large(place, f"is longer than {MAX_CHARACTERS:,} characters")
    words: list[str] = []
    phrases: list[Phrase] = []
    open_phrases: list[int] = []
    for match in _TOKEN.finditer(line.strip()):
        leaf_label, word, inner_label = match.groups()
        token = match[0]
        if phrases and not open_phrases:  # the root is already closed
            raise _unexpected(match, place)
        if inner_label is not None:
            if len(open_phrases) == MAX_DEPTH:
                raise _too_large(place, f"nests deeper than {MAX_DEPTH:,} levels")
            parent = open_phrases[-1] if open_phrases else -1
            open_phrases.append(len(phrases))
            # Its end is set when it closes.
            phrases.append(Phrase(len(words), len(words), _label(inner_label, place), parent))
        elif word:
            if not phrases:  # in a tree of one word, the leaf is the root
                phrases.append(Phrase(0, 1, _label(leaf_label, place), -1))
            word = word.rstrip(" \t")
            words.append(_ESCAPES.get(word, word).replace("\\/", "/").replace("\\*", "*"))
        elif token == ")" and open_phrases:
            index = open_phrases.pop()
            if phrases[index].start == len(words):
                raise _malformed(place, f"has a phrase without words at column {match.start() + 1}")
            phrases[index] = phrases[index]._replace(end=len(words))
        else:
            raise _unexpected(match, place)
    if open_phrases:
        raise _malformed(place, "has brackets that are never closed")
    return Tree(words, phrases)


def _too_large(place: str, problem: str) -> InputError:
    return InputError("record-too-large", f"{place}: the tree {problem}.", "Write one sentence's tree a line.")


def _unexpected(match: re.Match[str], place: str) -> InputError:
    return _malformed(place, f"has an unexpected {match[0][:20]!r} at column {match.start() + 1}")


def _label(text: str, place: str) -> int:
    if not re.fullmatch(r"[0-9]+", text):
        return UNLABELLED
    if text not in ("0", "1", "2", "3", "4"):
        raise _malformed(place, f"has the label {text[:20]}, outside 0 to 4")
    return int(text)


def _malformed(place: str, problem: str) -> InputError:
    return InputError("bad-record", f"{place} {problem}.", "Write one tree a line, like (3 (2 very) (3 good)).")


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
