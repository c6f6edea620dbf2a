"""Bracketed sentiment trees, one a line, such as `(3 (2 very) (3 good))`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from maskwright.data.readers.open import record_lines
from maskwright.data.readers.stream import Context, Item, document
from maskwright.errors import InputError

UNLABELLED = -1
_ESCAPES = {"-LRB-": "(", "-RRB-": ")", "-LSB-": "[", "-RSB-": "]", "-LCB-": "{", "-RCB-": "}"}


class Phrase(NamedTuple):
    start: int
    end: int
    label: int
    parent: int


@dataclass(frozen=True)
class Tree:
    """Phrases are the inner nodes as spans of words, in pre-order; the root comes first and has the parent -1."""

    words: list[str]
    phrases: list[Phrase]
    place: str


def recognises(head: str) -> bool:
    first = head.lstrip().partition("\n")[0]
    return bool(re.fullmatch(r"\([\w-]* ?\(.*\)\s*\)\s*", first))


def read(path: Path, context: Context) -> Iterator[Item]:
    for tree in read_trees(path, context.options.encoding):
        yield from document(" ".join(tree.words))


def read_trees(path: Path, encoding: str | None) -> Iterator[Tree]:
    for number, line in enumerate(record_lines(path, encoding), 1):
        if line.strip():
            yield parse(line, f"{path}, line {number}")


def parse(line: str, place: str) -> Tree:
    """A label that is not a number, such as a parser's NP, leaves its phrase unlabelled."""
    words: list[str] = []
    nodes: list[Phrase] = []
    open_nodes: list[int] = []
    # Only ASCII space separates: a word may hold a no-break space.
    for match in re.finditer(
        r"\([ \t]*([^ \t()]+)[ \t]+([^()]*[^ \t()])[ \t]*\)|\([ \t]*([^ \t()]*)|\)|[^ \t]", line.strip()
    ):
        leaf_label, word, inner_label = match.groups()
        starts_second_tree = nodes and not open_nodes
        if starts_second_tree or match[0][0] not in "()" or (match[0] == ")" and not open_nodes):
            raise _malformed(place, f"has an unexpected {match[0][:20]!r} at column {match.start() + 1}")
        if inner_label is not None or not nodes:
            label = _label(inner_label or leaf_label or "", place)
            nodes.append(Phrase(len(words), len(words) + 1, label, open_nodes[-1] if open_nodes else -1))
            open_nodes += [len(nodes) - 1] if inner_label is not None else []
        if word:
            words.append(_ESCAPES.get(word, word).replace("\\/", "/").replace("\\*", "*"))
        elif match[0] == ")":
            index = open_nodes.pop()
            if nodes[index].start == len(words):
                raise _malformed(place, f"has a phrase without words at column {match.start() + 1}")
            nodes[index] = nodes[index]._replace(end=len(words))
    if open_nodes:
        raise _malformed(place, "has brackets that are never closed")
    return Tree(words, nodes, place)


def _label(text: str, place: str) -> int:
    if not re.fullmatch(r"[0-9]+", text):
        return UNLABELLED
    if text not in ("0", "1", "2", "3", "4"):
        raise _malformed(place, f"has the label {text[:20]}, outside 0 to 4")
    return int(text)


def _malformed(place: str, problem: str) -> InputError:
    return InputError("bad-record", f"{place} {problem}.", "Write one tree a line, like (3 (2 very) (3 good)).")
