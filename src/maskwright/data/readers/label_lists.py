"""Reads tables in which a row has any number of labels."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from maskwright.data.readers import labels, records, tables
from maskwright.data.readers.columns import Columns, as_spelt_in_file
from maskwright.data.readers.input_file import InputFile
from maskwright.data.readers.tables import Labelled
from maskwright.errors import InputError

# A list as Python, JSON or NumPy print it.
_PRINTED_LIST = re.compile(r"\[.*]|\(.*\)|\{.*}", re.DOTALL)
_MEMBER = re.compile(r"""'([^']*)'|"([^"]*)"|([^,\s][^,]*)""")


def separator(cells: list[Any]) -> str | None:
    """Return what separates the labels in these cells, if any holds several and is no list."""
    counts = Counter(cell.strip() for cell in cells if isinstance(cell, str) and not _PRINTED_LIST.fullmatch(cell))
    if mark := next((mark for mark in "|;," if any(mark in cell for cell in counts)), None):
        return mark
    return " " if labels.example_of_several(counts) else None


def examples(file: InputFile, columns: Columns, mark: str | None) -> Iterator[Labelled]:
    """Yield the rows with their labels. If every row is an equally long list of 0 and 1, the places are the labels."""
    columns = as_spelt_in_file(columns, list(file.columns), file.path)
    rows = zip(tables.examples(file, columns._replace(label_column=None)), records.records(file), strict=True)
    items = [
        replace(item, labels=_split(row.fields.get(str(columns.label_column)), mark, row.place)) for item, row in rows
    ]
    are_flags = len({len(item.labels) for item in items}) == 1 and all({*item.labels} <= {"0", "1"} for item in items)
    for item in items:
        if are_flags and len(item.labels) > 1:
            yield replace(item, labels=tuple(str(place) for place, flag in enumerate(item.labels) if flag == "1"))
        else:
            yield item


def _split(cell: Any, mark: str | None, place: str) -> tuple[str, ...]:
    members: list[Any] = cell if isinstance(cell, list) else [] if cell is None else [cell]
    if isinstance(cell, str) and _PRINTED_LIST.fullmatch(cell.strip()):
        inside = cell.strip()[1:-1]
        is_spaced = not re.search("[,'\"a-zA-Z]", inside)
        members = inside.split() if is_spaced else ["".join(groups) for groups in _MEMBER.findall(inside)]
    elif isinstance(cell, str) and mark and mark in cell:
        members = cell.split(mark)
    if any(isinstance(member, list | dict) for member in members):
        raise InputError("bad-record", f"{place} has a label that is itself a list or an object.", "Give plain names.")
    return tuple(label for member in members if member is not None and (label := labels.as_label(member)))
