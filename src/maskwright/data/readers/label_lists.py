"""Reads tables in which a row has any number of labels."""

import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import zip_longest
from typing import Any

from maskwright.data.readers import labels, records, tables
from maskwright.data.readers.columns import Columns, as_spelt_in_file, flag_columns, named_column
from maskwright.data.readers.input_file import InputFile, Record
from maskwright.data.readers.tables import Labelled
from maskwright.errors import InputError

# A list as Python, JSON or NumPy print it.
_PRINTED_LIST = re.compile(r"\[.*]|\(.*\)|\{.*}", re.DOTALL)
_PRINTED_OBJECT = re.compile(r"""\s*\{\s*('[^']*'|"[^"]*"|\w+)\s*:""")
_MEMBER = re.compile(r"""'([^']*)'|"([^"]*)"|([^,\s][^,]*)""")
# A table with a column for each label has millions of cells, and few different ones.
_as_flag = lru_cache(64)(labels.as_flag)


def separator(file: InputFile, column: str) -> str | None:
    """Return what separates the labels in a column's cells, if any holds several and is no list."""
    cells = (record.fields.get(column) for record in records.records(file))
    counts = Counter(cell.strip() for cell in cells if isinstance(cell, str) and not _PRINTED_LIST.fullmatch(cell))
    found = labels.several(counts)
    mark = next((mark for mark in labels.SEPARATORS if any(mark in cell for cell in counts)), found and found.separator)
    left = labels.several(Counter(part.strip() for cell in counts for part in cell.split(mark))) if mark else None
    if left and left.is_sure:
        message = f"{file.path}: {column!r} has labels divided by {mark!r}, but also {left.example[:80]}."
        fix = f"Divide them all alike; or, if that is one label, pass --set 'label_separator={mark}'."
        raise InputError("label-column", message, fix)
    return mark


def columns_of_flags(file: InputFile, columns: Columns) -> list[str]:
    """Return the columns, as the file spells them, if the label's setting lists one for each label."""
    listed = flag_columns([dict.fromkeys(file.columns)], columns)
    return [named_column(name, file.columns, file.path, "--label-column") for name in listed]


def examples(file: InputFile, columns: Columns, mark: str | None) -> Iterator[Labelled]:
    """Yield the rows with their labels, which are in one column or each in its own."""
    flags = columns_of_flags(file, columns)
    texts = tables.examples(file, columns._replace(label_column=None), needs_text=True)
    rows = records.records(file)
    if flags:
        # An empty cell means no, unless its column spells that out.
        sample = records.first_records(file)
        full = {name for name in flags if any(_as_flag(str(fields.get(name))) is False for fields in sample)}
        unlabelled = tables.Tally()
        for item, row in zip_longest(texts, tables.without_totals(rows, flags[0], file)):
            if row and not unlabelled.add(all(row.fields.get(name) in (-1, "-1") for name in flags), row.place):
                yield replace(item, labels=_flagged(row, flags, full))
        unlabelled.report(file, "have -1 for every label, and are left out", "Label or remove them.")
        return
    column = str(as_spelt_in_file(columns, file.columns, file.path).label_column)
    skipped, unchosen = tables.Tally(), tables.Tally()
    for item, row in zip(texts, rows, strict=True):
        cell = row.fields.get(column)
        if not (file.converted and skipped.add(cell is None, row.place)):
            unchosen.add(bool(file.converted) and cell == "", row.place)
            yield replace(item, labels=_split(cell, mark, row.place))
    skipped.report(file, tables.NOT_ANNOTATED, "Label or remove them.")
    unchosen.report(file, "have no label chosen, and are read as having none", "Remove any that nobody has looked at.")


def with_places_as_labels(items: list[Labelled], known: Collection[str]) -> list[Labelled]:
    """If every row is an equally long list of flags, return the items with the places of those that are set."""
    values = {label for item in items for label in item.labels}
    if len({len(item.labels) for item in items}) != 1 or len(items[0].labels) < 2:
        return items
    flags = {value: labels.as_flag(value) for value in values}
    if None in flags.values() or (values - {"0", "1"}) & {*known}:
        return items
    return [
        replace(item, labels=tuple(str(place) for place, value in enumerate(item.labels) if flags[value]))
        for item in items
    ]


def _flagged(row: Record, columns: list[str], full: set[str]) -> tuple[str, ...]:
    cells = {name: "" if (cell := row.fields.get(name)) is None else str(cell) for name in columns}
    for name, cell in cells.items():
        if _as_flag(cell) is None and (name in full or (cell and labels.as_label(cell))):
            message = f"{row.place} has {cell[:80]!r} in the column {name!r}, which is neither 0 nor 1."
            raise InputError("bad-record", message, "Mend that row, or list the labels' columns with --label-column.")
    return tuple(name for name, cell in cells.items() if _as_flag(cell))


def _split(cell: Any, mark: str | None, place: str) -> tuple[str, ...]:
    members: list[Any] = cell if isinstance(cell, list) else [] if cell is None else [cell]
    if isinstance(cell, str) and _PRINTED_LIST.fullmatch(cell.strip()):
        inside = cell.strip()[1:-1]
        is_spaced = not re.search("[,'\"a-zA-Z]", inside)
        members = inside.split() if is_spaced else ["".join(groups) for groups in _MEMBER.findall(inside)]
    elif isinstance(cell, str) and mark and mark in cell:
        members = cell.split(mark)
    if any(isinstance(member, list | dict) for member in members) or _PRINTED_OBJECT.match(str(cell)):
        fix = "List only the names of the row's labels, or give each label a column."
        raise InputError("bad-record", f"{place} has a label that is itself a list or an object.", fix)
    return tuple(label for member in members if member is not None and (label := labels.as_label(member)))
