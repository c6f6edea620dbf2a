"""Reads texts whose entities are given as places in them, from any table, and mends or names the faulty ones."""

import ast
import json
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from maskwright.data.characters import is_inside_word
from maskwright.data.readers import columns, records, tables
from maskwright.data.readers.annotated import Annotated, Span
from maskwright.data.readers.input_file import InputFile
from maskwright.data.readers.tag_schemes import OUTSIDE
from maskwright.errors import InputError

_USUAL_NAMES = ("entities", "spans", "ents", "label", "labels", "annotations")
_KEYS = (
    ("start", "start_offset", "start_char", "begin"),
    ("end", "end_offset", "end_char"),
    ("label", "labels", "type", "entity_group", "entity", "tag"),
)
_EXAMPLE = '{"text": "Hi Ann", "entities": [{"start": 3, "end": 6, "label": "PER"}]}'
# What other programs count twice: JavaScript an emoji, and Windows a line break.
_COUNTED_TWICE = (re.compile("[\U00010000-\U0010ffff]"), re.compile("(?<!\r)\n"))
# A span's quoted text is looked for within so many characters of its place. A guess.
_FARTHEST_MOVE = 100
# Ends are taken for inclusive if this share of the spans, and so many, stop one character short of a word's end.
_INCLUSIVE_SHARE = 0.9
_LEAST_SPANS = 10
_EXAMPLES_SHOWN = 3
_MISCOUNTED = "count an emoji or a line break as two characters, or skip the text's first spaces"
_RULES = {
    "overlap a longer span": "Only the longest is trained on, since a word gets one tag; all are scored.",
    "run past the end of their text": "They are cut there.",
    "are empty or outside their text": "They are left out.",
    _MISCOUNTED: "They are counted again.",
    "are not where their quoted text is": "They are moved there.",
    "differ from their quoted text": "Their offsets are followed.",
    "begin or end inside a token": "They are trained on as whole tokens, and scored as they are written.",
}


class _Written(NamedTuple):
    span: Span
    quoted: str | None


class Faults:
    """Counts the spans that have each fault of `_RULES`, and keeps a few to name."""

    def __init__(self) -> None:
        self.total = 0
        self._counts: dict[str, int] = defaultdict(int)
        self._examples: dict[str, list[str]] = defaultdict(list)

    def add(self, fault: str, span: Span, text: str, place: str) -> None:
        self._counts[fault] += 1
        if self._counts[fault] <= _EXAMPLES_SHOWN:
            covered = text[max(0, span.start) : max(0, span.end)][:40]
            self._examples[fault].append(f"{covered!r} ({span.label[:40]}, {span.start} to {span.end}) in {place}")

    def described(self) -> Iterator[tuple[str, str, bool]]:
        """Yield each fault with a message, and whether it is common enough for a warning."""
        for fault, count in self._counts.items():
            message = f"{count:,} of {self.total:,} spans {fault}: {'; '.join(self._examples[fault])}. {_RULES[fault]}"
            yield fault, message, count > self.total / 100


def span_columns(file: InputFile) -> list[str]:
    """Return the columns that hold lists of spans."""
    sample = records.first_records(file)
    # The first texts may have no entities.
    unknown = [name for name in file.columns if name.casefold() in _USUAL_NAMES and not _filled(sample, name)]
    sample = tables.spread_sample(file) if unknown else sample
    return [
        name
        for name in columns.columns_of(sample)
        if (cells := _filled(sample, name)[:20]) and sum(map(_has_spans, cells)) > len(cells) / 2
    ]


def _filled(sample: list[dict[str, Any]], name: str) -> list[Any]:
    return [cell for fields in sample if (cell := fields.get(name)) not in (None, "", "[]", [])]


def _has_spans(cell: Any) -> bool:
    return any(map(_written, _as_list(cell) or []))


def find_columns(file: InputFile, text: str | None, entities: str | None) -> dict[str, str]:
    """Return the columns of the texts and of their spans, as settings."""
    found = span_columns(file)
    if entities:
        entities = columns.named_column(entities, [*file.columns, *found], file.path, "--label-column")
    elif not (entities := found[0] if len(found) == 1 else columns.first_named(found, _USUAL_NAMES[:1])):
        raise columns.unclear(file.path, "label", found)
    return {"text_column": text_column(file, text, [entities, *found]), "label_column": entities}


def text_column(file: InputFile, named: str | None, others: list[str]) -> str:
    if named:
        return columns.named_column(named, file.columns, file.path, "--text-column")
    sample = [{name: row[name] for name in row if name not in others} for row in records.first_records(file)]
    return columns.evident_text_column(sample, file.path)


def read(file: InputFile, text_column: str, span_column: str) -> Iterator[Annotated]:
    """Yield the texts that are annotated, exactly as they are written. Oddities go to the file's findings."""
    faults = Faults()
    unlabelled = tables.Tally()
    one_short = 0
    for place, line, fields in records.records(file):
        if isinstance(fields.get(text_column), list):
            message = f"{place} has a list in {text_column!r}, so its spans may count words, and not characters."
            raise InputError("bad-record", message, f"Give each word a tag, or write records like {_EXAMPLE}.")
        text = records.text_of(fields, text_column, place)
        # An empty cell says that there are no entities, and a null that nobody has looked.
        cell = (fields.get(span_column) or "") if file.table else fields.get(span_column)
        if unlabelled.add(cell is None, place):
            continue
        spans = _mended(_spans_in(cell, span_column, place), text, place, faults)
        one_short += sum(is_inside_word(text, end) and not is_inside_word(text, end + 1) for _, end, _ in spans)
        if text.strip():
            yield Annotated(text, spans, place, line)
    if one_short >= max(_LEAST_SPANS, _INCLUSIVE_SHARE * faults.total):
        message = f"In {file.path}, {one_short:,} of {faults.total:,} spans stop one character before a word's end."
        raise InputError("bad-record", message, "Add 1 to each end: it is the place after the entity's last character.")
    unlabelled.report(file, "are not annotated, and are left out", "Give a text without entities an empty list.")
    for fault, message, is_common in faults.described():
        tables.note_oddity(file, fault, message, "Check those annotations.", "warning" if is_common else "info")


def _spans_in(cell: Any, column: str, place: str) -> list[_Written]:
    values = _as_list(cell)
    found = [each for value in values or [] if (each := _written(value))]
    if values is None or len(found) < len(values):
        message = f"{place} has something in {column!r} that is no span with a start, an end and one label."
        raise InputError("bad-record", message, f"Write records like {_EXAMPLE}.")
    return [each for each in found if each.span.label != OUTSIDE]


def _as_list(cell: Any) -> list[Any] | None:
    """Return a list, also where a spreadsheet has it as JSON or as Python prints it."""
    if isinstance(cell, str) and not cell.strip():
        return []
    if isinstance(cell, str) and cell.lstrip().startswith("["):
        for parse in (json.loads, ast.literal_eval):
            errors = (ValueError, SyntaxError, TypeError, RecursionError, MemoryError)
            with suppress(*errors), warnings.catch_warnings(action="ignore"):
                return list(parse(cell.strip()))
    return cell if isinstance(cell, list) else None


def _written(value: Any) -> _Written | None:
    quoted = None
    if isinstance(value, dict):
        fields = {str(key).casefold(): each for key, each in value.items() if each is not None}
        quoted = fields.get("text")
        value = [next((fields[key] for key in keys if key in fields), None) for keys in _KEYS]
    elif not (isinstance(value, list | tuple) and len(value) >= 3 and isinstance(value[2], str)):
        return None
    start, end, label = value[:3]
    label = label[0] if isinstance(label, list) and len(label) == 1 else label
    are_places = all(re.fullmatch(r"-?[0-9]{1,12}(\.0)?", str(each)) for each in (start, end))
    if not (are_places and isinstance(label, str | int) and str(label).strip()):
        return None
    span = Span(int(float(start)), int(float(end)), sys.intern(str(label).strip()))
    return _Written(span, quoted if isinstance(quoted, str) and quoted.strip() else None)


def _mended(written: list[_Written], text: str, place: str, faults: Faults) -> list[Span]:
    """Return the spans in order, each once, inside the text and without spaces at their edges."""
    faults.total += len(written)
    spans = set()
    for before, (span, quoted) in zip(written, _best_counted(written, text), strict=True):
        if span != before.span:
            faults.add(_MISCOUNTED, span, text, place)
        if quoted and not _fits(_Written(span, quoted), text):
            moved = _nearest(span, quoted, text)
            span = moved or span
            faults.add(
                "are not where their quoted text is" if moved else "differ from their quoted text", span, text, place
            )
        covered = text[span.start : span.end] if 0 <= span.start < span.end else ""
        if not covered.strip():
            faults.add("are empty or outside their text", span, text, place)
            continue
        if span.end > len(text):
            faults.add("run past the end of their text", span, text, place)
        start = span.start + len(covered) - len(covered.lstrip())
        spans.add(Span(start, start + len(covered.strip()), span.label))
    is_taken = np.zeros(len(text), bool)
    for span in longest_first(spans):
        if is_taken[span.start : span.end].any():
            faults.add("overlap a longer span", span, text, place)
        else:
            is_taken[span.start : span.end] = True
    return sorted(spans)


def longest_first(spans: Iterable[Span]) -> list[Span]:
    """Return spans in the order in which they claim their words."""
    return sorted(spans, key=lambda span: (span.start - span.end, span))


def _best_counted(written: list[_Written], text: str) -> list[_Written]:
    """Return the spans as they are; unless some do not fit, and all do if the characters were counted otherwise."""
    if all(_fits(each, text) for each in written):
        return written
    places = np.array([each.span[:2] for each in written])
    shifts = []
    for pattern in _COUNTED_TWICE:
        # Where each such character ends, by that count.
        ends = np.array([found.end() + count for count, found in enumerate(pattern.finditer(text), 1)])
        shifts.append(-ends.searchsorted(places, "right"))
    for shift in (*shifts, len(text) - len(text.lstrip())):
        recounted = [
            each._replace(span=Span(start, end, each.span.label))
            for each, (start, end) in zip(written, (places + shift).tolist(), strict=True)
        ]
        if all(_fits(each, text) for each in recounted):
            return recounted
    return written


def _fits(written: _Written, text: str) -> bool:
    """Say whether a span covers its quoted text; or, without any, whole words and no space beside them."""
    (start, end, _), quoted = written
    covered = text[start:end]
    if quoted:
        return covered.split() == quoted.split()
    is_tight = 0 <= start < end <= len(text) and covered == covered.strip()
    return is_tight and not (is_inside_word(text, start) or is_inside_word(text, end))


def _nearest(span: Span, quoted: str, text: str) -> Span | None:
    later = text.find(quoted, max(0, span.start), max(0, span.start) + _FARTHEST_MOVE + len(quoted))
    earlier = text.rfind(quoted, max(0, span.start - _FARTHEST_MOVE), max(0, span.start) + len(quoted))
    start = min((at for at in (earlier, later) if at >= 0), key=lambda at: abs(at - span.start), default=None)
    return None if start is None else Span(start, start + len(quoted), span.label)
