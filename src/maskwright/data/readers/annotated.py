"""A text with its entities, which is what a tagger reads from any kind of file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from maskwright.data import characters
from maskwright.data.readers import tag_schemes


class Span(NamedTuple):
    """In characters, with an exclusive end."""

    start: int
    end: int
    label: str


@dataclass(frozen=True, slots=True)
class Annotated:
    text: str
    # None if it has no labels, as a text to predict for.
    spans: Sequence[Span] | None = None
    place: str = ""
    line: int | None = None
    # If it came as split words: those, each of which then gets one tag; and any tags as they were written.
    words: Sequence[str] = ()
    tags: Sequence[str] = ()

    @property
    def all_labels(self) -> list[str]:
        if self.tags:
            return [tag_schemes.kind_of(tag) for tag in self.tags if tag != tag_schemes.OUTSIDE]
        return [span.label for span in self.spans or ()]

    def renamed(self, names: Mapping[str, str]) -> "Annotated":
        """Rename kinds of entity. A bare tag, such as a number, may also become a whole tag."""
        if not self.tags:
            spans = [span._replace(label=names.get(span.label, span.label)) for span in self.spans or ()]
            return replace(self, spans=spans)
        tags = [
            tag[:2] + names.get(tag[2:], tag[2:]) if tag_schemes.has_kind(tag) else names.get(tag, tag)
            for tag in self.tags
        ]
        return from_words(self.words, tags, self.place, self.line)


def from_words(words: Sequence[str], tags: Sequence[str] = (), place: str = "", line: int | None = None) -> Annotated:
    text, places = characters.joined(words)
    spans = [
        Span(int(places[first, 0]), int(places[end - 1, 1]), kind) for first, end, kind in tag_schemes.entities(tags)
    ]
    return Annotated(text, spans if tags else None, place, line, words, tags)
