"""Finds the table in a delimited file: its dialect, where it starts, and whether its first row names the columns.

The dialect is the one that gives the most regular table. A row is judged by how its cells compare with those below.
`csv.Sniffer` is not used: prose full of commas and quotes misleads it. Every threshold and weight here is a guess.
"""

import csv
import re
from collections import Counter
from collections.abc import Callable, Collection
from functools import cached_property, partial
from itertools import islice, takewhile, zip_longest
from pathlib import Path
from typing import Any

from maskwright.config.fields import DELIMITERS
from maskwright.config.schema import ReadingSettings
from maskwright.data.readers.columns import USUAL_NAMES
from maskwright.data.readers.input_file import TableLayout
from maskwright.data.readers.open import HEAD_CHARACTERS
from maskwright.data.readers.records import NUMBER, delimited_rows, swallows_rows
from maskwright.errors import InputError

MAX_COLUMNS = 100_000
_HEAD_LINES = 5000
# The header is looked for in this many rows.
_TOP_ROWS = 20
# A row is compared with this many below it, in this many columns.
_COMPARED_ROWS = 1000
_COMPARED_COLUMNS = 50


class _Reading:
    """What one dialect makes of a file's start. `names`, in lower case, mark a row as the header."""

    def __init__(self, lines: list[str], is_cut_short: bool, names: Collection[str], **dialect: Any) -> None:
        self.dialect = dialect
        self.names = names
        # The rows that hold anything, and how many lines are above each.
        self.rows: list[list[str]] = []
        self.lines: list[int] = []
        # The indices of those that follow an empty row.
        self.after_gap: set[int] = set()
        self.is_broken = False
        line = 0
        try:
            for row, lines_read in delimited_rows(lines, dialect):
                if any(map(str.strip, row)):
                    self.rows.append(row)
                    self.lines.append(line)
                else:
                    self.after_gap.add(len(self.rows))
                line = lines_read
            if is_cut_short and len(self.rows) > 2:
                self.rows.pop()
        except csv.Error as error:
            self.is_broken = not (is_cut_short and "unexpected end" in str(error))

    @cached_property
    def width(self) -> int:
        """The commonest number of cells; but 1 under a lone name, since those texts may hold the delimiter."""
        first, *others = self.rows or [[""]]
        width = Counter(map(len, reversed([first, *others]))).most_common(1)[0][0]
        has_lone_name = len(first) == 1 and re.fullmatch(r"\w+", first[0].strip())
        has_other_header = any(len(row) >= max(2, width - 1) and _is_name_like(row) for row in others[:5])
        is_regular = all(len(row) == width for row in others)
        is_title = has_other_header or (is_regular and first[0].strip().casefold() not in self.names)
        return 1 if has_lone_name and not is_title else width

    def below(self, index: int) -> list[list[str]]:
        """Return each column's filled cells under a row, without repeats of that row."""
        rows = [row for row in self.rows[index + 1 : index + 1 + _COMPARED_ROWS] if row != self.rows[index]]
        columns = islice(zip_longest([""] * self.width, *rows, fillvalue=""), min(self.width, _COMPARED_COLUMNS))
        return [[*filter(None, map(str.strip, cells))] for cells in columns]

    def recurring(self, index: int) -> set[str]:
        """Return, in lower case, the cells of a row that are among their column's values, as labels are."""
        pairs = zip(_folded(self.rows[index]), self.below(index), strict=False)
        return {cell for cell, column in pairs if cell in map(str.casefold, column)}

    def styles(self, index: int) -> tuple[list[str], list[str]]:
        """Return how each filled cell of a row is written, and how most of its column is."""
        pairs = [pair for pair in zip(self.rows[index], self.below(index), strict=False) if pair[0].strip()]
        usual = [Counter(map(_style, column[:200] or [""])).most_common(1)[0][0] for _, column in pairs]
        return [_style(cell.strip()) for cell, _ in pairs], usual

    def known_names(self, index: int) -> int:
        """Count the cells of a row that are usual or requested names, and do not recur."""
        names = {cell for cell in _folded(self.rows[index]) if cell in self.names}
        return len(names and names - self.recurring(index))

    @cached_property
    def named_row(self) -> int | None:
        """The row near the top with the most known names, if any has one."""
        candidates = []
        for index, row in enumerate(self.rows[:_TOP_ROWS]):
            is_set_apart = len(row) > 1 if self.width > 1 else index == 0 or index in self.after_gap
            fits = is_set_apart and abs(len(row) - self.width) <= 1 and not any(map(NUMBER.fullmatch, row))
            if fits and self.known_names(index):
                candidates.append(index)
            elif len(row) == self.width > 1 and self.recurring(index):
                break  # the examples have begun
        return max(candidates, key=lambda index: (self.known_names(index), _filled(self.rows[index])), default=None)

    @cached_property
    def layout(self) -> TableLayout:
        """The layout of the rows, with what marks one of them, but not yet where they start."""
        markers: dict[int, frozenset[str] | None] = {}
        for index, cells in enumerate(self.below(self.named_row or 0)):
            if cells and len(set(cells)) <= len(cells) / 2 and max(map(len, cells)) <= 40:
                markers[index] = frozenset(cells)
            elif cells and all(map(NUMBER.fullmatch, cells)):
                markers[index] = None
        return TableLayout(self.dialect, 0, self.width, markers=markers)

    @cached_property
    def leftovers(self) -> float:
        """The share of cells, in tenths, that are left with quotes or a space, which another style would remove."""
        cells = [cell for row in self.rows[:200] for cell in row if cell]
        return round(sum(cell[0] == " " or cell[0] == cell[-1] in "\"'" for cell in cells) / max(1, len(cells)), 1)

    def score(self) -> float:
        """Return how regular the table is."""
        if self.width == 1:
            return 0.3 if self.is_broken else 0.5 * bool(self.rows)
        body = self.rows[[*map(len, self.rows)].index(self.width) :]
        regular = sum(len(row) == self.width for row in body) / len(body)
        is_named = self.named_row is not None or _is_name_like(body[0])
        # Prose that happens to be regular has a space after each comma, and no column of labels or numbers.
        has_markers = bool(self.layout.markers)
        return regular + 0.1 * is_named + 0.04 * has_markers - 0.05 * self.leftovers - 0.2 * self.is_broken


def infer(path: Path, head: str, usual_delimiter: str, options: ReadingSettings, names: Collection[str]) -> TableLayout:
    """Return the layout of a file that starts with `head`, following the options. `names` are requested columns."""
    declared = re.fullmatch(r'"?sep=(.)"?\s*', head.partition("\n")[0])
    skipped = max(options.skip_rows or 0, 1 if declared else 0)
    lines = [line + "\n" for line in head.split("\n", skipped + _HEAD_LINES)[skipped:]]
    is_cut_short = len(head) >= HEAD_CHARACTERS - 1 or len(lines) > _HEAD_LINES
    known = {*USUAL_NAMES, *_folded([name for name in names if not name.isdigit()])}
    given = options.delimiter or (declared and declared[1])
    delimiters = [given] if given else dict.fromkeys([usual_delimiter, *(mark for mark in ",\t;|" if mark in head)])
    del lines[_HEAD_LINES:]
    read = partial(_Reading, lines, is_cut_short, known)
    readings = (
        _best_quoting(partial(read, delimiter=mark), mark, "".join(lines), options.quotes) for mark in delimiters
    )
    best = max(readings, key=_Reading.score)
    if best.width > MAX_COLUMNS:
        raise InputError("record-too-large", f"{path} has more than {MAX_COLUMNS:,} columns.", "Keep those you need.")
    if not best.rows:
        return TableLayout(best.dialect, skipped, 1)
    start = 0 if options.skip_rows is not None else _first_row(best)
    skipped += best.lines[start]
    has_header = _is_header(best, start) if options.header is None else options.header
    if has_header is None:
        row = ", ".join(best.rows[start][:5])
        message = f"{path}, line {skipped + 1} ({row}) could be the names of the columns, or the first example."
        raise InputError("bad-input", message, "Pass --header if it names them, or --no-header.")
    markers = {} if options.quotes else best.layout.markers
    return TableLayout(best.dialect, skipped, best.width, best.rows[start] if has_header else None, markers)


def describe(layout: TableLayout, is_delimited: bool = True) -> str:
    """Return the layout as the options that would state it."""
    delimiter = layout.dialect["delimiter"]
    name = next((name for name, mark in DELIMITERS.items() if mark == delimiter), delimiter)
    flags = f"--delimiter {name} " * is_delimited + ("--header" if layout.header else "--no-header")
    if "quoting" in layout.dialect:
        flags += " --no-quotes"
    if layout.skipped_lines:
        flags += f" --skip-rows {layout.skipped_lines}"
    return f"a table with the columns {', '.join(layout.names[:20])} ({flags})"


def _best_quoting(read: Callable[..., _Reading], delimiter: str, head: str, quotes: bool | None) -> _Reading:
    """Return the most regular reading with this delimiter, among the styles of quoting that the file has signs of."""
    bare = read(quoting=csv.QUOTE_NONE)
    if quotes is False or delimiter == " ":
        return bare
    opens_cell = f"(^|{re.escape(delimiter)})"
    styles: dict[str, dict[str, Any]] = {
        "": {},
        re.escape(f"{delimiter} "): {"skipinitialspace": True},
        r"\\": {"escapechar": "\\"},
        f"{opens_cell}'": {"quotechar": "'"},
    }
    quoted = max((read(**style) for sign, style in styles.items() if re.search(sign, head, re.M)), key=_Reading.score)
    if quotes:
        return quoted
    # Tab-separated files often have bare quotes, so there quoting must show itself before it wins a tie.
    shows_quoting = delimiter != "\t" or re.search(f'{opens_cell}"', head, re.M)
    best = max([quoted, bare] if shows_quoting else [bare, quoted], key=_Reading.score)
    return bare if _has_stray_quotes(quoted, bare) else best


def _has_stray_quotes(quoted: _Reading, bare: _Reading) -> bool:
    """Say whether quoting joins lines that, read without it, are each a proper row."""
    joined = [row for row in quoted.rows if any("\n" in cell for cell in row)]
    body = bare.rows[bare.named_row or 0 :]
    is_regular = bare.width > 1 and all(len(row) == bare.width for row in body)
    if not joined or not is_regular or bare.leftovers > quoted.leftovers + 0.1:
        return False
    return all(swallows_rows(row, bare.layout) for row in joined) if bare.layout.markers else len(body) > 10


def _first_row(reading: _Reading) -> int:
    """Return the index of the header, or else of the first example: the first row that is not a title."""
    if reading.named_row is not None or reading.width == 1:
        return reading.named_row or 0
    rows = reading.rows
    top = range(min(len(rows) - 1, _TOP_ROWS))
    above_examples = range(next((index for index in top if _is_example(reading, index)), 0))
    half = max(2, (reading.width + 1) // 2)
    if headers := [index for index in above_examples if _is_name_like(rows[index]) and _filled(rows[index]) >= half]:
        # A header stands on its table, while a title may be set off from it.
        return max(headers, key=lambda index: (_filled(rows[index]), index + 1 not in reading.after_gap))
    titles = takewhile(lambda index: _filled(rows[index]) == 1, top)
    set_off = [index + 1 for index in titles if index + 1 in reading.after_gap or rows[index][0].startswith(("#", "`"))]
    return max(set_off, default=0)


def _is_example(reading: _Reading, index: int) -> bool:
    row = reading.rows[index]
    if len(row) != reading.width or _filled(row) < 2:
        return False
    has_numbers = all(own == usual for own, usual in zip(*reading.styles(index), strict=True) if usual == "number")
    return bool(reading.recurring(index)) or (has_numbers and not _is_name_like(row))


def _is_header(reading: _Reading, index: int) -> bool | None:
    """Say whether a row names the columns, or None if it could as well be an example."""
    row = reading.rows[index]
    if index == reading.named_row or (reading.known_names(index) and _is_name_like(row)):
        return True
    own, usual = reading.styles(index)
    if not _is_name_like(row) or len(own) < min(2, reading.width):
        return False
    are_usual = [word in USUAL_NAMES for cell in _folded(row) for word in re.findall(r"[^\W_]+", cell)]
    has_spaces = any(" " in cell.strip() for cell in row)
    if reading.width == 1:
        others_have_spaces = all(" " in cell or not cell.isascii() for cell in reading.below(index)[0][:50])
        return all(are_usual) or (len(row) == 1 and not has_spaces and others_have_spaces)
    if "number" in usual:
        return True
    # Names are all written alike, unlike "Great phone" beside "mixed".
    if reading.recurring(index) or (own == usual and len(set(own)) > 1):
        return False
    return True if own != usual or not has_spaces or any(are_usual) else None


def _is_name_like(row: list[str]) -> bool:
    """Say whether every filled cell is short, starts with a letter and is no sentence."""
    return all(
        len(cell) <= 40 and len(cell.split()) <= 4 and re.match(r"(?!.*[.!?。]$)\W*[^\W\d]", cell)
        for cell in filter(None, map(str.strip, row))
    )


def _style(cell: str) -> str:
    return "number" if NUMBER.fullmatch(cell) else "capital" if cell[:1].isupper() else "other"


def _folded(row: list[str]) -> list[str]:
    return [cell.strip().casefold() for cell in row]


def _filled(row: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in row)
