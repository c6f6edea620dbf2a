"""Reads labelled texts, or pairs of texts, from CSV, TSV, JSON Lines or Parquet.

The thresholds by which columns are recognised are guesses.
"""

import math
import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from maskwright.data.readers import format_of, records
from maskwright.data.readers.records import Record
from maskwright.errors import InputError

_LABEL_NAMES = (
    "label",
    "gold_label",
    "labels",
    "score",
    "is_duplicate",
    "quality",
    "target",
    "class",
    "category",
    "sentiment",
)
_PAIR_NAMES = (
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("text", "text_pair"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("#1 string", "#2 string"),
)


class Columns(NamedTuple):
    text_column: str | None
    pair_column: str | None
    label_column: str | None


@dataclass(frozen=True)
class Labelled:
    text: str
    pair: str | None
    label: str | None
    place: str

    @property
    def number(self) -> float | None:
        """The label as a finite number, if it is one. A decimal comma is accepted unless it could mark thousands."""
        try:
            value = float(re.sub(r"^(-?\d+),(\d{1,2}|\d{4,})$", r"\1.\2", self.label or ""))
        except ValueError:
            return None
        return value if math.isfinite(value) else None


def load(path: Path, encoding: str | None) -> list[Record]:
    return list(records.TABLES.get(format_of(path, None, encoding), records.TABLES["tsv"])(path, encoding))


def input_columns(table: list[Record], trained_on: Columns, path: Path) -> Columns:
    """Return the columns to predict from: those of the training file if this one has them, else the evident ones."""
    names = {name.casefold() for name in table[0][1]}
    if trained_on.text_column and {name.casefold() for name in trained_on[:2] if name} <= names:
        return trained_on
    found = find_columns(table, Columns(None, None, None), path, labelled=False)
    if trained_on.text_column and bool(found.pair_column) != bool(trained_on.pair_column):
        raise _unclear(path, "text", list(table[0][1]))
    return found


def find_columns(table: list[Record], given: Columns, path: Path, labelled: bool = True) -> Columns:
    """Return the text, pair and label columns: as given, or else inferred from their names and content."""
    sample = [record for _, record in table[:: len(table) // 2000 + 1]]
    names = records.columns_of(sample)
    text, pair, label = _as_spelt_in_file(given, names, path)
    free = {name.casefold(): name for name in names if name != label}
    prose = records.prose_lengths(sample)
    if not text:
        named = [(free[first], free[second]) for first, second in _PAIR_NAMES if {first, second} <= free.keys()]
        longest = max((prose[name] for name in free.values()), default=0)
        texts = [name for name in free.values() if prose[name] > longest / 4 and name.casefold() not in _LABEL_NAMES]
        if named:
            candidates = list(named[0])
        elif "text" in free:
            candidates = [free["text"]]
        else:
            candidates = texts
        if len(candidates) not in (1, 2):
            raise _unclear(path, "text", candidates or names)
        text = candidates[0]
        if not pair:
            pair = candidates[1] if len(candidates) == 2 else None
    others = [name for name in names if name not in (text, pair)]
    if not label:
        label = _label_column(sample, others, path) if labelled else None
    return Columns(text, pair, label)


def _as_spelt_in_file(columns: Columns, names: list[str], path: Path) -> Columns:
    """Return the given columns as the file spells them, or raise an error for one that it lacks."""

    def find(name: str | None, option: str) -> str | None:
        return records.named_column(name, names, path, option) if name else name

    return Columns(
        find(columns.text_column, "--text-column"),
        find(columns.pair_column, "--pair-column"),
        find(columns.label_column, "--label-column"),
    )


def _label_column(sample: list[dict[str, Any]], names: list[str], path: Path) -> str:
    for usual in _LABEL_NAMES:
        for name in names:
            if name.casefold() == usual:
                return name
    values = {name: [str(record.get(name) or "").strip() for record in sample] for name in names}
    filled = [
        name for name in names if sum(record.get(name) not in (None, "") for record in sample) > 0.9 * len(sample)
    ]
    few = [name for name in filled if 1 < len({*values[name]}) <= len(sample) / 2]
    for candidates in (
        names,
        few,
        [name for name in few if all(value.isdigit() or not value for value in values[name])],
    ):
        if len(candidates) == 1:
            return candidates[0]
    raise _unclear(path, "label", few or names)


def _unclear(path: Path, what: str, candidates: list[str]) -> InputError:
    if not candidates:
        return InputError(
            f"{what}-column", f"{path} has no column for the {what}.", "Give a table of texts and labels."
        )
    message = f"In {path}, the {what} could be in any of: {', '.join(candidates[:20])}."
    return InputError(f"{what}-column", message, f"Choose one, as in --{what}-column {candidates[0]}.")


def examples(table: list[Record], columns: Columns, path: Path) -> list[Labelled]:
    """Return the table's rows as examples. Without a label column, they have no labels."""
    names = records.columns_of([record for _, record in table[:200]])
    text, pair, label = _as_spelt_in_file(columns, names, path)
    found = []
    for line, record in table:
        place = f"{path}, {line}"
        for column in filter(None, (text, pair, label)):
            if record.get(column) is None or (column == label and not str(record[column]).strip()):
                raise InputError(
                    "bad-record", f"{place} has nothing in the column {column!r}.", "Mend or remove that row."
                )
        first = records.text_of(record, text, place).strip() if text else ""
        second = records.text_of(record, pair, place).strip() if pair else None
        found.append(Labelled(first, second, _label(record[label]) if label else None, place))
    return found


def _label(value: Any) -> str:
    """Return a label as text, so that a whole number is the same label however a spreadsheet wrote it."""
    text = unicodedata.normalize("NFKC", str(value)).strip()
    if re.fullmatch(r"-?\d{1,9}(\.\d+)?([eE]\+?\d{1,2})?", text) and not text.isdigit() and float(text).is_integer():
        return str(int(float(text)))
    return text


def looks_continuous(items: list[Labelled]) -> bool:
    """Return whether the labels are regression targets: nearly all numbers, and not all whole ones."""
    numbers = [item.number for item in items if item.number is not None]
    return len(numbers) > 0.9 * len(items) and any(not number.is_integer() for number in numbers)
