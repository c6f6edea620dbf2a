"""Reads the rows of CSV and TSV, in a layout that is already known."""

import csv
import re
from collections.abc import Iterable, Iterator
from itertools import islice

from maskwright.data.readers.input_file import InputFile, Record, TableLayout
from maskwright.data.readers.open import MAX_RECORD, record_lines, too_large
from maskwright.errors import InputError

NUMBER = re.compile(r"[-+−]?(\d+([.,]\d+)*|\.\d+)([eE][-+]?\d+)?")
_QUOTES_FIX = "Mend the quotes, or pass --no-quotes if they are part of the text."


def parse(lines: Iterable[str], dialect: dict[str, object]) -> Iterator[tuple[list[str], int]]:
    """Yield each row, and how many lines have been read by its end."""
    if dialect["delimiter"] == " ":
        for number, line in enumerate(lines, 1):
            yield line.strip().split(maxsplit=1), number
        return
    csv.field_size_limit(MAX_RECORD)
    reader = csv.reader(lines, strict=True, **dialect)  # type: ignore[arg-type]
    for row in reader:
        yield row, reader.line_num


def records(file: InputFile) -> Iterator[Record]:
    """Yield each row that holds anything."""
    layout = file.table
    if not layout:
        return
    names = column_names(layout)
    lines = islice(record_lines(file.path, file.encoding), layout.skipped_lines, None)
    line = layout.skipped_lines + 1
    try:
        for row, lines_read in parse(lines, layout.dialect):
            place = f"{file.path}, line {line}"
            last_line = layout.skipped_lines + lines_read
            if last_line > line and swallows_rows(row, layout):
                message = (
                    f"{place} opens a quote that closes on line {last_line}, but the lines between look like rows."
                )
                raise InputError("bad-record", message, f"{_QUOTES_FIX} If they are one text, pass --quotes.")
            # The header comes again where files were joined end to end. A table from a chat ends in a fence.
            is_fence = row == ["```"] and layout.width > 1
            if row != layout.header and any(map(str.strip, row)) and not is_fence:
                yield Record(
                    place, line, dict.fromkeys(names) | dict(zip(names, _cells(row, layout, place), strict=False))
                )
            line = last_line + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_large(f"{file.path}, line {line}") from None
        message = f"{file.path}, line {line}: a quote is not closed, or not doubled ({error})."
        raise InputError("bad-record", message, _QUOTES_FIX) from None


def _cells(row: list[str], layout: TableLayout, place: str) -> list[str]:
    if layout.width == 1:
        return [layout.dialect["delimiter"].join(row)]
    if any(map(str.strip, row[layout.width :])):
        message = f"{place} has {len(row)} fields where the table has {layout.width}."
        fix = "Quote the field that holds the separator. If this is no such table, pass --delimiter or --file-format."
        raise InputError("bad-record", message, fix)
    return row


def swallows_rows(row: list[str], layout: TableLayout) -> bool:
    """Say whether a row of several lines is really several rows, which two stray quote marks have joined."""
    delimiter = layout.dialect["delimiter"]
    lines = [line.split(delimiter) for line in delimiter.join(row).split("\n") if line.strip()]
    if not layout.markers or len(lines) < 2 or any(len(cells) < layout.width for cells in lines):
        return False
    text_column = next(index for index, cell in enumerate(row) if "\n" in cell)
    for cells in lines:
        for index, values in layout.markers.items():
            # Texts may hold the delimiter, so the columns after the text are counted from the end.
            cell = cells[index if index < text_column else index - layout.width]
            if not (NUMBER.fullmatch(cell) if values is None else cell in values):
                return False
    return True


def column_names(layout: TableLayout) -> list[str]:
    """Return the header's names. Columns without one are named 1, 2, 3."""
    header = layout.header or []
    names: dict[str, None] = {}
    for number in range(1, layout.width + 1):
        name = header[number - 1].strip() if number <= len(header) else ""
        names[name if name and name not in names else str(number)] = None
    return list(names)
