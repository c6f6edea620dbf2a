"""Reads brat's standoff files: beside each NAME.txt, a NAME.ann with the spans that are marked in it."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from maskwright.data.readers.input_file import InputFile, Record
from maskwright.data.readers.open import encoding_of, record_lines, whole_text
from maskwright.data.readers.tables import Tally
from maskwright.errors import InputError

# Annotations, and the settings of a collection.
SUFFIXES = (".ann", ".conf")
_SPAN = re.compile(r"T\S*\s+(?P<label>\S+)\s+(?P<offsets>\d+ +\d+(; ?\d+ +\d+)*)(\s(?P<quote>.*))?")
# Relations, events, attributes, normalisations, notes and equivalences.
_OTHER = re.compile(r"([REAMN]\d\S*|#\S*|\*)\s")


class _Span(NamedTuple):
    label: str
    pieces: list[tuple[int, int]]
    quote: str
    place: str

    def stands_in(self, text: str) -> bool:
        found = "".join(text[start:end] for start, end in self.pieces)
        return not self.quote.strip() or "".join(found.split()) == "".join(self.quote.split())


def beside(path: Path, suffix: str) -> Path | None:
    """Return the file with the same name and this extension, in either case."""
    return next(filter(Path.is_file, map(path.with_suffix, (suffix, suffix.upper()))), None)


def is_among(files: list[Path]) -> bool:
    return any(file.suffix.lower() == ".ann" for file in files)


def texts_among(files: list[Path]) -> list[Path]:
    """Return the documents' texts. Each annotation file must have one."""
    texts = {file.with_suffix(""): file for file in files if file.suffix.lower() == ".txt"}
    for file in files:
        if file.suffix.lower() == ".ann":
            if not (text := beside(file, ".txt")):
                message = f"{file} annotates {file.stem}.txt, which is missing."
                raise InputError("missing-input", message, "Put it beside that file.")
            texts.setdefault(file.with_suffix(""), text)
    return sorted(texts.values())


def records(file: InputFile, encoding: str | None, is_labelled: bool) -> Iterator[Record]:
    """Yield each document, with None for the entities of one that has no annotation file."""
    folder = file.path if file.path.is_dir() else file.path.parent
    empty = Tally()
    broken = Tally()
    for path in file.parts:
        text = whole_text(path, encoding)
        entities = None
        if annotations := beside(path, ".ann"):
            spans = list(_spans(annotations, encoding))
            text = _as_annotated(text, spans, path) if is_labelled else text
            entities = [entity for span in spans for entity in _entities(span, text)]
            empty.add(not spans, str(annotations))
            broken.add(len(entities) > len(spans), str(annotations))
        name = path.relative_to(folder).as_posix()
        yield Record(str(path), None, {"text": text, "entities": entities, "file": name})
    if is_labelled:
        fix = "If nobody has looked at them, remove their empty .ann files."
        empty.report(file, "have no entity marked, and are read as texts without any", fix, "documents")
        fix = "Mark each entity as one stretch of text."
        broken.report(file, "have a span in several pieces, of which each becomes an entity", fix, "documents")


def _spans(path: Path, encoding: str | None) -> Iterator[_Span]:
    for number, line in enumerate(record_lines(path, encoding_of(path, encoding)), 1):
        place = f"{path}, line {number}"
        if span := _SPAN.fullmatch(line.strip()):
            pieces = [(int(start), int(end)) for start, end in map(str.split, span["offsets"].split(";"))]
            yield _Span(span["label"], pieces, span["quote"] or "", place)
        elif line.strip() and not _OTHER.match(line.lstrip()):
            fix = "Write an id, a tab, the label and two offsets, a tab and the text."
            raise InputError("bad-record", f"{place} is not one of brat's annotations.", fix)


def _as_annotated(text: str, spans: list[_Span], path: Path) -> str:
    """Return the text with the line ends that the offsets count, since Git and editors change them."""
    with_lf = text.replace("\r\n", "\n")
    # brat counts a byte-order mark, which here a space stands for.
    for form in (text, with_lf, with_lf.replace("\n", "\r\n"), f" {text}"):
        if all(span.stands_in(form) for span in spans):
            return form
    span = next(span for span in spans if not span.stands_in(text))
    found = " ".join(text[start:end] for start, end in span.pieces)
    message = f"{span.place} quotes {span.quote[:80]!r}, but at those offsets {path.name} has {found[:80]!r}."
    raise InputError("bad-record", message, "Restore the text as it was annotated, or mend the offsets.")


def _entities(span: _Span, text: str) -> list[dict[str, Any]]:
    """brat divides a span at each line's end, so pieces with only space between them are one."""
    entities: list[dict[str, Any]] = []
    for start, end in sorted(span.pieces):
        if entities and not text[entities[-1]["end"] : start].strip():
            entities[-1]["end"] = end
        else:
            entities.append({"start": start, "end": end, "label": span.label})
    return entities
