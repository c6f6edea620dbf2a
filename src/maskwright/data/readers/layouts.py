"""Infers the layout of plain text, JSON and CoNLL from a file's start. The thresholds are guesses."""

import re
from collections import Counter
from itertools import islice
from pathlib import Path
from typing import Any

from maskwright.data.characters import has_unspaced_script
from maskwright.data.readers.columns import TEXT_NAMES
from maskwright.data.readers.conll import ENTITY_TAG, WORD_NUMBER, fields_of
from maskwright.data.readers.input_file import (
    ConllLayout,
    JsonLayout,
    Split,
    are_splits,
    choose_splits,
)
from maskwright.data.readers.open import record_lines
from maskwright.data.readers.plain import is_wrapped
from maskwright.data.readers.records import json_lines, json_value

# One file among many is taken for a single document if it has fewer characters than this.
_SHORT_FILE = 32_000
_SAMPLE_RECORDS = 50
DOCUMENT_ENDS = {
    "blank-line": "documents end at blank lines",
    "line": "one document a line",
    "file": "one document a file",
}


def of_text(head: str, among_many: bool) -> str:
    """Return how a file separates its documents, as a key of `DOCUMENT_ENDS`, judged from its start."""
    lines = [line.strip() for line in head.strip().split("\n")]
    if not all(lines):
        return "blank-line"
    return "file" if (among_many and len(head) < _SHORT_FILE) or is_wrapped(lines) else "line"


def of_json(path: Path, encoding: str, split: Split) -> JsonLayout:
    """Return where the file's records are. Of an object that holds several splits, the wanted one is taken."""
    lines = [line.strip() for line in islice(filter(str.strip, record_lines(path, encoding)), 2)]
    if not lines:
        return JsonLayout()
    is_alone = len(lines) == 1
    if not (is_alone or lines[0].endswith(("[", "{", ",")) or lines[1].startswith((",", "]"))):
        values = (value for _, value in islice(json_lines(path, encoding), _SAMPLE_RECORDS))
        return JsonLayout(has_rows=lines[0].startswith("[") and _are_rows(list(values)))
    whole = json_value(path, encoding)
    if isinstance(whole, list):
        return JsonLayout(True, None, _are_rows(whole[:_SAMPLE_RECORDS]))
    key = _key_of_records(whole, path, split, is_alone) if isinstance(whole, dict) else None
    if key is None:
        return JsonLayout(not is_alone)
    return JsonLayout(True, key, _are_rows(whole[key][:_SAMPLE_RECORDS]))


def _key_of_records(whole: dict[str, Any], path: Path, split: Split, is_one_line: bool) -> str | None:
    """Return the key of an object's records, or None if the object is a record itself."""
    arrays = [key for key, value in whole.items() if isinstance(value, list) and value]
    if are_splits(arrays):
        return choose_splits(arrays, split, path)[0]
    if {*arrays} == {"classes", "annotations"}:  # as NER Annotator writes for spaCy
        return "annotations"
    if len(arrays) != 1 or not isinstance(whole[arrays[0]][0], dict | list):
        return None
    is_wrapper = arrays[0] in ("data", next(iter(whole))) and not any(name in whole for name in TEXT_NAMES)
    return arrays[0] if is_wrapper or not is_one_line else None


def _are_rows(values: list[Any]) -> bool:
    """Say whether these are lists of cells, with a text and a label, rather than lists of a document's sentences."""
    if not values or not all(isinstance(value, list) and len(value) == len(values[0]) > 1 for value in values):
        return False
    columns = zip(*values, strict=True)
    return any(
        all(not isinstance(cell, str) or re.fullmatch(r"[!-~]{1,60}", cell) for cell in cells) for cells in columns
    )


def is_conll(lines: list[str], by_shape: bool) -> bool:
    """Return whether a file's first lines look like CoNLL: by their tags, their numbering or else their shape."""
    lines = lines[:2000]
    rows = _conll_rows(lines)
    layout = of_conll(lines)
    # A table of texts has spaces in its cells.
    of_words = sum(len(row) == layout.width and " " not in "".join(row[:4]) for row in rows) > 0.9 * len(rows)
    is_conllu = layout.is_numbered and layout.width == 10 and layout.has_tabs
    has_sentence_breaks = sum(not line.strip() for line in lines) > 0.01 * len(rows)
    has_shape = by_shape and has_sentence_breaks and (layout.has_tabs or layout.width <= 6)
    return of_words and layout.width > 1 and (layout.has_entity_tags or is_conllu or has_shape)


def are_unspaced_texts(lines: list[str]) -> bool:
    """Say whether lines are in a script without spaces, and too long to be its words, which blank lines would group."""
    filled = [line.strip() for line in lines if line.strip()]
    longest_word = 3 if len(filled) == len(lines) else 8
    return sum(len(line) > longest_word and has_unspaced_script(line) for line in filled) > len(filled) / 2


def of_conll(lines: list[str]) -> ConllLayout:
    """Return the layout that a file's first lines show."""
    rows = _conll_rows(lines)
    if not rows:
        return ConllLayout()
    width = Counter(map(len, rows)).most_common(1)[0][0]
    has_tabs = sum("\t" in line.strip() for line in lines) > len(rows) / 2
    is_numbered = width > 1 and all(WORD_NUMBER.fullmatch(row[0]) for row in rows)
    entity_columns = [
        number
        for number in range(2, min(width, 50) + 1)
        if sum(len(row) >= number and bool(ENTITY_TAG.fullmatch(row[number - 1])) for row in rows) > 0.9 * len(rows)
    ]
    tag_column = None
    if is_numbered and entity_columns:
        tag_column = entity_columns[0]  # any further ones hold nested entities
    elif is_numbered and width == 10:
        tag_column = 4  # CoNLL-U's part of speech
    elif entity_columns and entity_columns[-1] != width:
        tag_column = entity_columns[-1]
    return ConllLayout(width, has_tabs, is_numbered, bool(entity_columns), tag_column)


def _conll_rows(lines: list[str]) -> list[list[str]]:
    return [fields_of(line) for line in lines if line.strip() and not line.startswith(("#", "-DOCSTART-"))]
