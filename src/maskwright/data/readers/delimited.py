"""Reads CSV and TSV. The dialect is whichever reads the file's start as the most regular table.

`csv.Sniffer` is not used: prose full of commas and quotes misleads it. Every threshold and weight here is a guess.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from maskwright.data.readers.open import MAX_RECORD, head_text, record_lines, too_large
from maskwright.errors import InputError

_HEAD = 1 << 20
_HEAD_LINES = 5000
_QUOTED: list[dict[str, Any]] = [{}, {"skipinitialspace": True}, {"escapechar": "\\"}, {"quotechar": "'"}]
_BARE: dict[str, Any] = {"quoting": csv.QUOTE_NONE}


@dataclass(frozen=True)
class _Layout:
    dialect: dict[str, Any]
    skipped_lines: int
    width: int
    score: float
    may_have_header: bool = True


def records(path: Path, encoding: str | None, usual_delimiter: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each row's place in the file, and its cells by column name."""
    csv.field_size_limit(MAX_RECORD)
    head = head_text(path, encoding, _HEAD)
    if not head.strip():
        return
    lines = [line + "\n" for line in head.split("\n")]
    layout = _best_layout(lines, usual_delimiter, cut_short=len(head) >= _HEAD - 1 or len(lines) > _HEAD_LINES)
    reader = csv.reader(islice(record_lines(path, encoding), layout.skipped_lines, None), strict=True, **layout.dialect)
    header: list[str] = []
    header_row = None
    line = layout.skipped_lines + 1
    try:
        for row in reader:
            place = f"line {line}"
            line = layout.skipped_lines + reader.line_num + 1
            if not any(map(str.strip, row)):
                continue
            if not header:
                header_row = row if layout.may_have_header and _looks_like_names(row, layout.width) else None
                header = _names(header_row, layout.width)
            if row == header_row:  # also where files were joined end to end
                continue
            if layout.width == 1:
                row = [layout.dialect["delimiter"].join(row)]
            if any(map(str.strip, row[layout.width :])):
                message = f"{path}, {place} has {len(row)} fields where the table has {layout.width}."
                raise InputError("bad-record", message, "Quote the field that holds the separator, or mend the line.")
            yield place, dict.fromkeys(header) | dict(zip(header, row, strict=False))
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_large(f"{path}, line {line}") from None
        message = f"{path}, line {line}: a quote is not closed, or not doubled ({error})."
        fix = "Mend the quotes. To pretrain on the file as plain text, pass --file-format text."
        raise InputError("bad-record", message, fix) from None


def _best_layout(lines: list[str], usual: str, cut_short: bool) -> _Layout:
    declared = re.fullmatch(r'"?sep=(.)"?\s*', lines[0])
    delimiters = [declared[1]] if declared else list(dict.fromkeys([usual, *",\t;|"]))
    lines = lines[:_HEAD_LINES]
    layouts = []
    for delimiter in delimiters:
        # Tab-separated files often have bare quotes, so quoting must show itself before it is believed.
        quoted = any(line.startswith('"') or f'{delimiter}"' in line for line in lines)
        styles = [*_QUOTED, _BARE] if quoted or delimiter != "\t" else [_BARE, *_QUOTED]
        layouts += [_try(lines, {"delimiter": delimiter} | style, cut_short) for style in styles]
    return max(layouts, key=lambda layout: layout.score)


def _try(lines: list[str], dialect: dict[str, Any], cut_short: bool) -> _Layout:
    """Return the table that a dialect finds in the lines, scored by how regular it is."""
    rows, broken = _parse(lines, dialect, cut_short)
    rows = [(line, row) for line, row in rows if not (line == 0 and row[0].startswith("sep="))]
    if not rows:
        return _Layout(dialect, 0, 1, -1 if broken else 0)
    width = Counter(len(row) for _, row in reversed(rows)).most_common(1)[0][0]
    single_named = len(rows[0][1]) == 1 and re.fullmatch(r"\w+", rows[0][1][0].strip())
    if width == 1 or (single_named and not _has_header(rows[1:], width)):
        names = [line for line, row in rows[:5] if len(row) == 1 and row[0].strip().lower() in ("text", "sentence")]
        return _Layout(dialect, (names or [rows[0][0]])[0], 1, 0.3 if broken else 0.5)
    start = _table_start(rows, width)
    body = [row for _, row in rows[start:]]
    regular = sum(len(row) == width for row in body) / len(body)
    # Quotes or spaces left around every cell mean that another style fits better.
    cells = [cell for row in body[:200] for cell in row if cell]
    leftovers = sum(cell[0] == " " or cell[0] == cell[-1] in "\"'" for cell in cells) / max(1, len(cells))
    named = _has_header(rows[start:], width)
    score = regular + 0.1 * named - 0.05 * round(leftovers, 1) - 0.2 * broken
    return _Layout(dialect, rows[start if named else _first_of_width(rows, width)][0], width, score, named)


def _parse(lines: Iterable[str], dialect: dict[str, Any], cut_short: bool) -> tuple[list[tuple[int, list[str]]], bool]:
    """Return the rows that hold anything, each with the index of its first line, and whether the quoting broke."""
    reader = csv.reader(lines, strict=True, **dialect)
    rows = []
    line = 0
    try:
        for row in reader:
            if any(map(str.strip, row)):
                rows.append((line, row))
            line = reader.line_num
    except csv.Error as error:
        return rows, not (cut_short and "unexpected end" in str(error))
    return rows[:-1] if cut_short and len(rows) > 2 else rows, False


def _first_of_width(rows: list[tuple[int, list[str]]], width: int) -> int:
    return next(index for index, (_, row) in enumerate(rows) if len(row) == width)


def _table_start(rows: list[tuple[int, list[str]]], width: int) -> int:
    """Return the index of the first row past any title, which a spreadsheet pads to full width with empty cells."""
    full = [index for index, (_, row) in enumerate(rows[:12]) if len(row) == width and all(map(str.strip, row))]
    first_full = full[0] if full else None
    first_example = next((index for index in full if _recurs(rows[index:])), min(12, len(rows)))
    candidates = [index for index in range(first_example) if _has_header(rows[index:], width)]
    if not candidates or (first_full is not None and candidates[0] > first_full + 1):
        return _first_of_width(rows, width)
    named_text = [i for i in candidates if "text" in (cell.strip().lower() for cell in rows[i][1])]
    filled = [i for i in candidates if i == first_full or sum(map(bool, rows[i][1])) >= max(2, width - 1)]
    return (named_text or filled or candidates)[0]


def _has_header(rows: list[tuple[int, list[str]]], width: int) -> bool:
    return bool(rows) and _looks_like_names(rows[0][1], width) and not _recurs(rows)


def _recurs(rows: list[tuple[int, list[str]]]) -> bool:
    """Return whether a cell of the first row comes again in its column, as a label does and a name does not."""
    stripped = [[cell.strip() for cell in row] for _, row in rows]
    first = stripped[0]
    others = [row for row in stripped if row != first]
    repeats = (sum(row[at : at + 1] == [cell] for row in others) for at, cell in enumerate(first) if cell)
    return max(repeats, default=0) >= 2


def _looks_like_names(row: list[str], width: int) -> bool:
    cells = [cell.strip() for cell in row if cell.strip()]
    if len(row) not in (width - 1, width, width + 1) or len(cells) < (width + 1) // 2 or len(row) < min(2, width):
        return False
    return all(
        len(cell) <= 40 and len(cell.split()) <= 4 and re.match(r"(?!.*[.!?。]$)\W*[^\W\d]", cell) for cell in cells
    )


def _names(row: list[str] | None, width: int) -> list[str]:
    """Return the column names. A file without a header has columns named 1, 2, 3."""
    if not row:
        return [str(number) for number in range(1, width + 1)]
    names: list[str] = []
    for number, cell in enumerate([*row, ""][:width], 1):
        names.append(cell.strip() if cell.strip() and cell.strip() not in names else str(number))
    return names
