"""Finds the table in a delimited file: its dialect, where it starts, and whether its first row names the columns.

`csv.Sniffer` is not used: prose full of commas and quotes misleads it. Every threshold and weight here is a guess.
"""

import csv
import re
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from maskwright.config.fields import DELIMITERS
from maskwright.config.schema import ReadingSettings
from maskwright.data.readers import records
from maskwright.data.readers.columns import USUAL_NAMES
from maskwright.data.readers.input_file import TableLayout
from maskwright.data.readers.records import NUMBER
from maskwright.errors import InputError

_DELIMITER_NAMES = {character: name for name, character in DELIMITERS.items()}
HEAD_CHARACTERS = 1 << 20
MAX_COLUMNS = 100_000
_HEAD_LINES = 5000
# The header is looked for in this many rows.
_TOP_ROWS = 20
# A row is compared with this many below it, in this many columns.
_COMPARED_ROWS = 1000
_COMPARED_COLUMNS = 50
_BARE: dict[str, Any] = {"quoting": csv.QUOTE_NONE}


@dataclass(frozen=True)
class _Reading:
    """What one dialect makes of a file's start: the rows that hold anything, and the line of each, from 0."""

    dialect: dict[str, Any]
    rows: list[list[str]]
    lines: list[int]
    is_broken: bool
    # Lower-case names that mark a row as the header.
    names: Collection[str]

    @cached_property
    def width(self) -> int:
        """The commonest number of cells; but 1 under a lone name, since those texts may hold the delimiter."""
        if not self.rows:
            return 1
        width = Counter(map(len, reversed(self.rows))).most_common(1)[0][0]
        first, *others = self.rows
        has_lone_name = len(first) == 1 and re.fullmatch(r"\w+", first[0].strip())
        has_other_header = any(len(row) >= width - 1 and _is_name_like(row) and len(row) > 1 for row in others[:5])
        is_regular = all(len(row) == width for row in others)
        is_title = has_other_header or (is_regular and first[0].strip().casefold() not in self.names)
        return 1 if has_lone_name and not is_title else width

    def column(self, index: int, first_row: int) -> list[str]:
        """Return a column's filled cells from this row on, without repeats of the row above it."""
        above = self.rows[first_row - 1] if first_row else None
        rows = self.rows[first_row : first_row + _COMPARED_ROWS]
        cells = (row[index].strip() for row in rows if index < len(row) and row != above)
        return [cell for cell in cells if cell]

    def known_names(self, row: int) -> int:
        """Count the cells of a row that are usual or requested names, and are not among their column's values."""
        cells = [cell.strip().casefold() for cell in self.rows[row]]
        return sum(cell in self.names and not self.recurs(row, index) for index, cell in enumerate(cells))

    def recurs(self, row: int, index: int) -> bool:
        cell = self.rows[row][index].strip().casefold()
        return cell in map(str.casefold, self.column(index, row + 1))

    @cached_property
    def named_row(self) -> int | None:
        """The row near the top with the most known names, if any has one."""
        candidates = []
        for index, row in enumerate(self.rows[:_TOP_ROWS]):
            fits = abs(len(row) - self.width) <= 1 and len(row) >= min(2, self.width)
            if fits and not any(map(NUMBER.fullmatch, row)) and self.known_names(index):
                candidates.append(index)
            elif len(row) == self.width > 1 and any(
                self.recurs(index, at) for at in range(min(len(row), _COMPARED_COLUMNS))
            ):
                break  # the examples have begun
        if self.width == 1:
            candidates = [index for index in candidates if index == 0 or self.follows_gap(index)]
        return max(candidates, key=lambda row: (self.known_names(row), _filled(self.rows[row])), default=None)

    def follows_gap(self, row: int) -> bool:
        """Say whether an empty line or row stands just above this row."""
        spanned = sum(cell.count("\n") for cell in self.rows[row - 1]) + 1
        return self.lines[row] > self.lines[row - 1] + spanned

    @cached_property
    def markers(self) -> dict[int, frozenset[str] | None]:
        found: dict[int, frozenset[str] | None] = {}
        for index in range(min(self.width, _COMPARED_COLUMNS)):
            cells = self.column(index, (self.named_row or 0) + 1)
            if cells and len(set(cells)) <= len(cells) / 2 and max(map(len, cells)) <= 40:
                found[index] = frozenset(cells)
            elif cells and all(map(NUMBER.fullmatch, cells)):
                found[index] = None
        return found

    @cached_property
    def leftovers(self) -> float:
        """The share of cells, in tenths, that are left with quotes or a space, which another style would remove."""
        cells = [cell for row in self.rows[:200] for cell in row if cell]
        return round(sum(cell[0] == " " or cell[0] == cell[-1] in "\"'" for cell in cells) / max(1, len(cells)), 1)

    def score(self) -> float:
        """Return how regular the table is."""
        if self.width == 1:
            return 0.3 if self.is_broken else 0.5 * bool(self.rows)
        first_full = next(index for index, row in enumerate(self.rows) if len(row) == self.width)
        body = self.rows[first_full:]
        regular = sum(len(row) == self.width for row in body) / len(body)
        is_named = self.named_row is not None or _is_name_like(body[0])
        # Prose that happens to be regular has a space after each comma, and no column of labels or numbers.
        return regular + 0.1 * is_named + 0.04 * bool(self.markers) - 0.05 * self.leftovers - 0.2 * self.is_broken


def infer(path: Path, head: str, usual_delimiter: str, options: ReadingSettings, names: Collection[str]) -> TableLayout:
    """Return the layout of a file that starts with `head`, following the options. `names` are requested columns."""
    all_lines = [line + "\n" for line in head.split("\n", _HEAD_LINES + (options.skip_rows or 0))]
    is_cut_short = len(head) >= HEAD_CHARACTERS - 1 or len(all_lines) > _HEAD_LINES + (options.skip_rows or 0)
    declared = re.fullmatch(r'"?sep=(.)"?\s*', all_lines[0])
    first_line = max(options.skip_rows or 0, 1 if declared else 0)
    lines = all_lines[first_line : first_line + _HEAD_LINES]
    known = {*USUAL_NAMES, *(name.strip().casefold() for name in names if not name.isdigit())}
    given = options.delimiter or (declared and declared[1])
    delimiters = [given] if given else list(dict.fromkeys([usual_delimiter, *(d for d in ",\t;|" if d in head)]))
    best = max(
        (_best_reading(lines, delimiter, options.quotes, is_cut_short, known) for delimiter in delimiters),
        key=_Reading.score,
    )
    if best.width > MAX_COLUMNS:
        raise InputError("record-too-large", f"{path} has more than {MAX_COLUMNS:,} columns.", "Keep those you need.")
    if not best.rows:
        return TableLayout(best.dialect, first_line, 1)
    start = 0 if options.skip_rows is not None else _first_row(best)
    has_header = options.header
    if has_header is None:
        has_header = _is_header(best, start, f"{path}, line {first_line + best.lines[start] + 1}")
    header = best.rows[start] if has_header else None
    markers = {} if options.quotes else best.markers
    return TableLayout(best.dialect, first_line + best.lines[start], best.width, header, markers)


def describe(layout: TableLayout) -> str:
    """Return the layout as the options that would state it."""
    delimiter = layout.dialect["delimiter"]
    flags = [
        f"--delimiter {_DELIMITER_NAMES.get(delimiter, delimiter)}",
        "--header" if layout.header else "--no-header",
    ]
    if "quoting" in layout.dialect:
        flags.append("--no-quotes")
    if layout.skipped_lines:
        flags.append(f"--skip-rows {layout.skipped_lines}")
    return f"a table with the columns {', '.join(records.column_names(layout)[:20])} ({' '.join(flags)})"


def _best_reading(
    lines: list[str], delimiter: str, quotes: bool | None, is_cut_short: bool, names: Collection[str]
) -> _Reading:
    """Return the most regular reading with this delimiter, among the styles of quoting."""

    def read(style: dict[str, Any]) -> _Reading:
        return _read(lines, {"delimiter": delimiter} | style, is_cut_short, names)

    if quotes is False or delimiter == " ":
        return read(_BARE)
    text = "\n" + "".join(lines)
    styles: list[dict[str, Any]] = [{}]
    if f"{delimiter} " in text:
        styles.append({"skipinitialspace": True})
    if "\\" in text:
        styles.append({"escapechar": "\\"})
    if "\n'" in text or f"{delimiter}'" in text:
        styles.append({"quotechar": "'"})
    best = max(map(read, styles), key=_Reading.score)
    if quotes:
        return best
    bare = read(_BARE)
    # Tab-separated files often have bare quotes, so there quoting must show itself before it is believed.
    shows_quoting = delimiter != "\t" or '\n"' in text or '\t"' in text
    has_stray_quotes = _has_stray_quotes(best, bare)
    prefers_bare = bare.score() > best.score() or (bare.score() == best.score() and not shows_quoting)
    return bare if prefers_bare or has_stray_quotes else best


def _has_stray_quotes(quoted: _Reading, bare: _Reading) -> bool:
    """Say whether quoting joins lines that, read without it, are each a proper row."""
    joined = [row for row in quoted.rows if any("\n" in cell for cell in row)]
    body = bare.rows[bare.named_row or 0 :]
    is_regular = bare.width > 1 and all(len(row) == bare.width for row in body)
    if not joined or not is_regular or bare.leftovers > quoted.leftovers + 0.1:
        return False
    layout = TableLayout(bare.dialect, 0, bare.width, markers=bare.markers)
    return all(records.swallows_rows(row, layout) for row in joined) if bare.markers else len(body) > 10


def _read(lines: list[str], dialect: dict[str, Any], is_cut_short: bool, names: Collection[str]) -> _Reading:
    reading = _Reading(dialect, [], [], False, names)
    line = 0
    try:
        for row, lines_read in records.delimited_rows(lines, dialect):
            if any(map(str.strip, row)):
                reading.rows.append(row)
                reading.lines.append(line)
            line = lines_read
    except csv.Error as error:
        return replace(reading, is_broken=not (is_cut_short and "unexpected end" in str(error)))
    if is_cut_short and len(reading.rows) > 2:
        reading.rows.pop()
    return reading


def _first_row(reading: _Reading) -> int:
    """Return the index of the header, or else of the first example: the first row that is not a title."""
    rows = reading.rows
    if reading.named_row is not None:
        return reading.named_row
    if reading.width == 1:
        return 0
    top = range(min(len(rows) - 1, _TOP_ROWS))
    first_example = next((index for index in top if _is_example(reading, index)), 0)
    names = [index for index in range(first_example) if len(rows[index]) > 1 and _is_name_like(rows[index])]
    # A header stands on its table, while a title may be set off from it.
    fullest = max(names, key=lambda row: (_filled(rows[row]), not reading.follows_gap(row + 1)), default=None)
    if fullest is not None and _filled(rows[fullest]) >= max(2, (reading.width + 1) // 2):
        return fullest
    titles = [index for index in top if all(_filled(row) == 1 for row in rows[: index + 1])]
    set_off = [index + 1 for index in titles if reading.follows_gap(index + 1) or rows[index][0].startswith(("#", "`"))]
    return max(set_off, default=0)


def _is_example(reading: _Reading, index: int) -> bool:
    row = reading.rows[index]
    if len(row) != reading.width or _filled(row) < 2:
        return False
    if any(reading.recurs(index, at) for at in range(min(len(row), _COMPARED_COLUMNS))):
        return True
    return not _is_name_like(row) and all(
        _style(row[at]) == "number" or not row[at].strip()
        for at in range(min(len(row), _COMPARED_COLUMNS))
        if _usual_style(reading, at, index) == "number"
    )


def _is_header(reading: _Reading, index: int, place: str) -> bool:
    """Say whether a row names the columns. Raises an error if it could as well be an example."""
    row = reading.rows[index]
    columns = [at for at in range(min(len(row), reading.width, _COMPARED_COLUMNS)) if row[at].strip()]
    if index == reading.named_row or (reading.known_names(index) and _is_name_like(row)):
        return True
    if not _is_name_like(row) or len(columns) < min(2, reading.width):
        return False
    words = [word for cell in row for word in re.split(r"[\W_]+", cell.casefold()) if word]
    has_spaces = any(" " in cell.strip() for cell in row)
    if reading.width == 1:
        others_have_spaces = all(" " in cell or not cell.isascii() for cell in reading.column(0, index + 1)[:50])
        return all(word in USUAL_NAMES for word in words) or (len(row) == 1 and not has_spaces and others_have_spaces)
    own = [_style(row[at]) for at in columns]
    usual = [_usual_style(reading, at, index) for at in columns]
    if "number" in usual:
        return True
    if any(reading.recurs(index, at) for at in columns):
        return False
    if own == usual and len(set(own)) > 1:  # as in "Great phone" beside "mixed"; names are all written alike
        return False
    if own != usual or not has_spaces or any(word in USUAL_NAMES for word in words):
        return True
    message = f"{place} ({', '.join(row[:5])}) could be the names of the columns, or the first example."
    raise InputError("bad-input", message, "Pass --header if it names them, or --no-header.")


def _is_name_like(row: list[str]) -> bool:
    """Say whether every filled cell is short, starts with a letter and is no sentence."""
    cells = [cell.strip() for cell in row if cell.strip()]
    return all(
        len(cell) <= 40 and len(cell.split()) <= 4 and re.match(r"(?!.*[.!?。]$)\W*[^\W\d]", cell) for cell in cells
    )


def _style(cell: str) -> str:
    if NUMBER.fullmatch(cell.strip()):
        return "number"
    return "capital" if cell.strip()[:1].isupper() else "other"


def _usual_style(reading: _Reading, column: int, below: int) -> str:
    styles = Counter(map(_style, reading.column(column, below + 1)[:200]))
    return styles.most_common(1)[0][0] if styles else "other"


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)
