"""Converts between a tag for each word and entities: BIO, IOB1, IO, BIOES, BILOU and BMES."""

import re
from collections.abc import Container, Sequence
from functools import lru_cache

OUTSIDE = "O"
# The positions, best first, that can mark an entity's only word, its first, one in its middle and its last.
_SINGLE, _FIRST, _MIDDLE, _LAST = "SUBI", "BI", "IMB", "ELIB"


@lru_cache(4096)
def tag_parts(tag: str) -> tuple[str, str]:
    """Return a tag's position in its entity, and the entity's kind. A bare tag, such as NOUN, spans one word."""
    if tag.startswith("M-"):
        return "I", tag[2:]
    return (tag[0], tag[2:]) if re.match("[BIESLU](-|$)", tag) else ("S", tag)


def has_kind(tag: str) -> bool:
    """Say whether a tag is a position and a kind, as B-PER is."""
    return tag_parts(tag)[1] not in ("", tag)


def kind_of(tag: str) -> str:
    """Return the kind that a tag names, or else the tag."""
    return tag_parts(tag)[1] or tag


def entities(tags: Sequence[str]) -> list[tuple[int, int, str]]:
    """Return each entity's first word, its end and its kind, as CoNLL's scorer does."""
    found: list[tuple[int, int, str]] = []
    is_open = False
    for index, tag in enumerate(tags):
        position, kind = tag_parts(tag)
        if is_open and position in "IEL" and found[-1][2] == kind:
            found[-1] = (found[-1][0], index + 1, kind)
        elif tag != OUTSIDE:
            found.append((index, index + 1, kind))
        is_open = position in "BI"
    return found


def tags_of(kind: str, words: int, known: Container[str]) -> list[str]:
    """Return the tags of an entity of so many words, in the scheme of the known tags. Without any, they are bare."""

    def best(positions: str) -> str:
        tags = (f"{position}-{kind}" if kind else position for position in positions)
        return next((tag for tag in tags if tag in known), kind)

    return [best(_SINGLE)] if words == 1 else [best(_FIRST), *[best(_MIDDLE)] * (words - 2), best(_LAST)]
