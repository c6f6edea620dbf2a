"""Reads labelled texts, or pairs of texts, from any table."""

import math
import re
import sys
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from maskwright.data.readers import labels, records
from maskwright.data.readers.columns import Columns, as_spelt_in_file
from maskwright.data.readers.input_file import ClassName, InputFile, Record
from maskwright.errors import InputError
from maskwright.telemetry.events import Finding, Severity

# Columns are chosen from at most twice this many rows.
_SAMPLE_ROWS = 1000
_TOTAL = re.compile(r"(grand |sub)?totals?:?|sum|summe|gesamt|average|mean|合计|合計|总计|итого", re.IGNORECASE)
_MISSING = "have a missing label, such as NaN, and are left out"
NOT_ANNOTATED = "are skipped, rejected or not annotated, and are left out"


@dataclass(frozen=True, slots=True)
class Labelled:
    text: str
    pair: str | None
    label: str | None
    place: str
    line: int | None = None
    # In place of `label`, where a row can have several.
    labels: tuple[str, ...] = ()

    @property
    def shown(self) -> str:
        """The text, or both texts."""
        return self.text if self.pair is None else f"{self.text} | {self.pair}"

    @property
    def number(self) -> float | None:
        """The label as a finite number, if it is one."""
        return labels.as_number(self.label or "")

    @property
    def all_labels(self) -> tuple[str, ...]:
        return self.labels if self.label is None else (self.label,)

    def renamed(self, names: Mapping[str, str]) -> "Labelled":
        if names.keys().isdisjoint(self.all_labels):
            return self
        label = self.label and names.get(self.label, self.label)
        return replace(self, label=label, labels=tuple(dict.fromkeys(names.get(each, each) for each in self.labels)))


def spread_sample(file: InputFile) -> list[dict[str, Any]]:
    """Return rows from all over the file, since it may be sorted by label."""
    sample: list[dict[str, Any]] = []
    stride = 1
    for index, record in enumerate(records.records(file)):
        if index % stride == 0:
            sample.append(record.fields)
        if len(sample) == 2 * _SAMPLE_ROWS:
            sample = sample[::2]
            stride *= 2
    return sample


def examples(file: InputFile, columns: Columns, needs_text: bool = False) -> Iterator[Labelled]:
    """Yield the table's rows as examples; without a label column, unlabelled. Oddities go to the file's findings."""
    if not file.columns:
        return
    columns = as_spelt_in_file(columns, file.columns, file.path)
    rows = records.records(file)
    if columns.label_column:
        rows = without_totals(rows, columns.label_column, file)
    empty = Tally()
    unlabelled = Tally()
    for record in rows:
        item = _example(record, columns, file)
        is_unlabelled = unlabelled.add(bool(columns.label_column) and item.label is None, item.place)
        empty.add(not is_unlabelled and (not item.text or item.pair == ""), item.place)
        if not is_unlabelled:
            yield item
    if (columns.label_column or needs_text) and 0 < empty.count == empty.total:
        message = f"Every text in {file.path} is empty."
        raise InputError("empty-input", message, "Name the right one with --text-column.")
    empty.report(file, "have an empty text", "Check --text-column, or remove them.")
    unlabelled.report(file, NOT_ANNOTATED if file.converted else _MISSING, "Label or remove them.")


def with_one_spelling(items: list[Labelled], known: Collection[str], file: InputFile) -> list[Labelled]:
    """Return the items with each label in its commonest spelling, unless case may be what tells the labels apart."""
    usual: dict[str, str] = {}
    names = {}
    for label, _ in Counter(label for item in items for label in item.all_labels).most_common():
        spelling = usual.setdefault(labels.folded(label), label)
        if spelling != label and label not in known and not isinstance(label, ClassName):
            names[label] = spelling
    listed = ", ".join(f"{label!r} as {spelling!r}" for label, spelling in list(names.items())[:5])
    # Chords and credit ratings are no words: Cm and CM, Aaa and AAA.
    codes = [
        label for label in names if len({*filter(str.isalpha, label.casefold())}) < 3 and labels.as_flag(label) is None
    ]
    if names and (len(usual) == 1 or any(label.casefold() == names[label].casefold() for label in codes)):
        message = f"{file.path} has labels that are nearly the same, and stay apart: it is not safe to read {listed}."
        note_oddity(file, "case", message, "If they are one label, spell them alike.")
        return items
    if names:
        message = f"{file.path} spells a label in several ways, which are read as one: {listed}."
        note_oddity(file, "case", message, "If they are different labels, give them different names.")
    return [item.renamed(names) for item in items]


def without_headings(items: list[Labelled], is_label: Callable[[str], bool], file: InputFile) -> list[Labelled]:
    """Return the items without rows such as a title or units, which have no text and something else for a label."""
    kept = []
    for item in items:
        if item.text or item.pair or all(map(is_label, item.all_labels)):
            kept.append(item)
        else:
            message = f"{item.place} has no text, and a label that no text has. Such rows are left out."
            note_oddity(file, "heading", message, "Remove them.", "info")
    return kept


@dataclass
class Tally:
    """Counts the rows that have one oddity."""

    count: int = 0
    total: int = 0
    first_place: str = ""

    def add(self, is_odd: bool, place: str) -> bool:
        self.count += is_odd
        self.total += 1
        self.first_place = self.first_place or place * is_odd
        return is_odd

    def report(self, file: InputFile, problem: str, fix: str, unit: str = "rows") -> None:
        if self.count:
            message = f"{self.count:,} of {self.total:,} {unit} {problem}; the first is {self.first_place}."
            note_oddity(file, problem, message, fix, "warning" if self.count > self.total / 100 else "info")


def note_oddity(file: InputFile, subject: str, message: str, fix: str, severity: Severity = "warning") -> None:
    file.findings[subject] = Finding("odd-examples", severity, message, fix, subject=f"{file.path}: {subject}")


def _example(record: Record, columns: Columns, file: InputFile) -> Labelled:
    """A null label is marked as missing. An empty cell may instead be a title, or a row that has slipped."""
    place, line, fields = record
    text, pair, label = columns
    name = None
    is_null = not file.table and fields.get(label or "", "") is None
    if label and not (is_null or (file.converted and fields.get(label) in (None, ""))):
        if fields.get(label) is None or not str(fields[label]).strip():
            fix = "Mend or remove that row; if it is a title, pass --skip-rows."
            raise InputError("bad-record", f"{place} has nothing in the column {label!r}.", fix)
        name = labels.as_label(fields[label])
    first = records.text_of(fields, text, place).strip() if text else ""
    second = records.text_of(fields, pair, place).strip() if pair else None
    return Labelled(first, second, sys.intern(name) if type(name) is str else name, place, line)


def without_totals(rows: Iterator[Record], label_column: str, file: InputFile) -> Iterator[Record]:
    """Yield the rows, but not a last one that only sums up the others, as spreadsheets have."""
    above: Counter[str] = Counter()
    last, label = None, ""
    for row in rows:
        if last:
            above[label] += 1
            yield last
        last, label = row, str(row.fields.get(label_column) or "").strip()
    if not last:
        return
    total = sum((labels.as_number(each) or 0.0) * count for each, count in above.items())
    is_sum = above.total() >= 5 and abs(total) > 1 and math.isclose(labels.as_number(label) or 0, total, rel_tol=1e-3)
    says_total = any(isinstance(cell, str) and _TOTAL.fullmatch(cell.strip()) for cell in last.fields.values())
    if file.table and label not in above and (is_sum or says_total):
        note_oddity(file, "totals", f"{last.place} is a row of totals, and is left out.", "Remove it.", "info")
    else:
        yield last
