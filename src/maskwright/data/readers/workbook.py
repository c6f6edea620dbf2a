"""Reads a sheet of an Excel workbook as the rows of text that saving it as CSV would give."""

import csv
import datetime
import io
import re
import warnings
import zipfile
from collections.abc import Collection, Iterator
from functools import lru_cache
from itertools import zip_longest
from pathlib import Path
from typing import Any

from maskwright import units
from maskwright.data.readers.input_file import InputFile, Record, Split, TableLayout, named_split
from maskwright.data.readers.open import HEAD_CHARACTERS
from maskwright.errors import InputError, MaskwrightError, first_line, nearest

# These bound the time and the memory that a small archive can take. Both are guesses.
MAX_XML = 200_000_000
MAX_CELLS = 20_000_000
_SAVE_AS_CSV = "Save the sheet as CSV."
_ABOUT_THE_DATA = re.compile(r"read ?me|notes?|instructions?|info|about|legend|guidelines?", re.IGNORECASE)
# The rows that hold anything, by their numbers from 1.
_Rows = dict[int, list[str]]


def choose_sheet(path: Path, given: str | None, split: Split, names: Collection[str]) -> str:
    """Return the sheet that was named; or the only one with a table, with the named columns, or of this split."""
    sheets, hidden = _opened(path)
    if given:
        if named := [name for name in sheets if name.casefold() == given.casefold()]:
            return named[0]
        raise InputError("bad-input", f"{path} has no sheet {given!r} (--sheet).", nearest(given, list(sheets)))
    filled = [name for name, rows in sheets.items() if len(rows) > 1 and name not in hidden]
    filled = [name for name in filled if not _ABOUT_THE_DATA.fullmatch(name.strip())] or filled
    if chosen := named_split(filled, split):
        return chosen
    wanted = {name.casefold() for name in names}
    fitting = [name for name in filled if wanted <= _top_cells(sheets[name])] or filled
    if len(fitting) > 1:
        message = f"{path} has several sheets with data: {', '.join(fitting[:20])}."
        raise InputError("bad-input", message, f"Name one, as in --sheet {fitting[0]!r}.")
    return next(iter(fitting or [name for name in sheets if sheets[name]] or sheets))


def head(path: Path, sheet: str) -> str:
    """Return a sheet's start as CSV, with a line for each row, to judge its layout by."""
    rows = _opened(path)[0][sheet]
    width = max(map(len, rows.values()), default=0)
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    for number in range(1, max(rows, default=0) + 1):
        row = _on_one_line(rows.get(number, []))
        writer.writerow(row and row + [""] * (width - len(row)))
        if text.tell() > HEAD_CHARACTERS:
            break
    return text.getvalue()


def records(file: InputFile, layout: TableLayout) -> Iterator[Record]:
    names = layout.names
    header = [*filter(None, layout.header or [])]
    for number, row in _opened(file.path)[0][file.sheet].items():
        if number > layout.skipped_lines and not (header and header == _on_one_line([*filter(None, row)])):
            yield Record(f"{file.path}, row {number}", number, dict(zip_longest(names, row, fillvalue="")))


def _on_one_line(row: list[str]) -> list[str]:
    return [cell.replace("\r", " ").replace("\n", " ") for cell in row]


def _top_cells(rows: _Rows) -> set[str]:
    return {cell.strip().casefold() for row in list(rows.values())[:20] for cell in row}


def _opened(path: Path) -> tuple[dict[str, _Rows], set[str]]:
    """Return each sheet's rows, and the names of the hidden sheets."""
    try:
        status = path.stat()
        with warnings.catch_warnings(action="ignore"):  # about styles and extensions, which are not read
            return _parsed(path.resolve(), status.st_mtime_ns, status.st_size)
    except (MaskwrightError, MemoryError):
        raise
    except Exception as error:  # the archive, its XML and openpyxl have error classes of their own
        message = f"Cannot read {path} as an Excel workbook: {first_line(error)}."
        raise InputError("bad-input", message, "Save it again as .xlsx without a password, or as CSV.") from None


# A table is read several times, and parsing is slow. A command has a training and a validation file.
@lru_cache(2)
def _parsed(path: Path, _modified: int, _size: int) -> tuple[dict[str, _Rows], set[str]]:
    import openpyxl

    with zipfile.ZipFile(path) as archive:
        if sum(part.file_size for part in archive.infolist() if part.filename.endswith(".xml")) > MAX_XML:
            raise InputError("record-too-large", f"{path} holds more than {units.size(MAX_XML)} of XML.", _SAVE_AS_CSV)
    with path.open("rb") as stream:
        sheets = openpyxl.load_workbook(stream, read_only=True, data_only=True, keep_links=False).worksheets
        found = {sheet.title: _rows(sheet, path) for sheet in sheets}
        if any(blanks for _, blanks in found.values()):
            for sheet in openpyxl.load_workbook(stream, read_only=True, keep_links=False).worksheets:
                _require_results(sheet, found[sheet.title][1], path)
    hidden = {sheet.title for sheet in sheets if sheet.sheet_state != "visible"}
    return {title: rows for title, (rows, _) in found.items()}, hidden


def _rows(sheet: Any, path: Path) -> tuple[_Rows, set[tuple[int, int]]]:
    """Return a sheet's rows, and the places of the cells that are stored without a value."""
    from openpyxl.cell.read_only import EMPTY_CELL
    from openpyxl.utils.escape import unescape

    sheet.reset_dimensions()  # some programs store wrong ones
    rows = {}
    blanks = set()
    count = 0
    for number, cells in enumerate(sheet.iter_rows(), 1):
        if (count := count + len(cells) + 1) > MAX_CELLS:
            message = f"{path}: the sheet {sheet.title!r} spans more than {units.count(MAX_CELLS)} cells."
            raise InputError("record-too-large", message, _SAVE_AS_CSV)
        stored = [cell for cell in cells if cell is not EMPTY_CELL]
        blanks |= {(number, cell.column) for cell in stored if cell.value is None and cell.data_type == "n"}
        texts = {cell.column: text for cell in stored if (text := unescape(_as_text(cell.value))).strip()}
        if texts:
            rows[number] = [texts.get(column, "") for column in range(1, max(texts) + 1)]
    return rows, blanks


def _require_results(sheet: Any, blanks: set[tuple[int, int]], path: Path) -> None:
    """Refuse formulas that were written by a program, and never computed."""
    sheet.reset_dimensions()
    for cells in sheet.iter_rows() if blanks else ():
        for cell in cells:
            if cell.data_type == "f" and (cell.row, cell.column) in blanks:
                message = f"{path}: {cell.coordinate} of the sheet {sheet.title!r} is a formula without a result."
                raise InputError("bad-record", message, "Open the workbook in a spreadsheet program, and save it.")


def _as_text(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        return f"{value:.15g}"  # all the digits that Excel keeps
    if isinstance(value, datetime.datetime):
        return str(value).removesuffix(" 00:00:00")
    return "" if value is None else str(value)
