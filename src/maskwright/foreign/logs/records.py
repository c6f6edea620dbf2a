"""Finds the named numbers in a log's text, and groups them into records: the figures that were logged together.

One scan serves `key: value`, `key=value`, dictionaries and JSON, whole or cut, since it never parses their structure.
Every repetition in these patterns is bounded or possessive, so the time is linear in the text.
"""

import csv
import re
from dataclasses import dataclass, field
from typing import NamedTuple

from maskwright.foreign.logs import names
from maskwright.foreign.logs.names import Figure, Kind


@dataclass(slots=True)
class Record:
    """Figures that were logged together. `end` is the offset in the text at which the last of them ends."""

    figures: dict[Figure, float] = field(default_factory=dict)
    end: int = 0

    @property
    def has_loss(self) -> bool:
        return any(figure.kind == "loss" for figure in self.figures)

    def has(self, figures: set[Figure]) -> bool:
        return not figures.isdisjoint(self.figures)

    def has_training(self, kind: Kind) -> bool:
        return any(figure.kind == kind and not figure.is_validation for figure in self.figures)

    def value(self, kind: Kind) -> float | None:
        """Return the best-named figure of a kind."""
        found = [figure for figure in self.figures if figure.kind == kind]
        return self.figures[min(found, key=lambda figure: figure.rank)] if found else None


# Some pastes have lost the escape character, or show it as a symbol.
_COLOUR_CODE = re.compile(r"(?:\x1b|\^\[|\\x1b|\\033|\\u001b|␛|�)\[[0-9;?]{0,20}[A-Za-z]|\[[0-9;]{1,12}m")
# These give a name to the figures that trainers print without one.
_REWRITES = (
    (re.compile(r"(?<![\d:.])(\d{1,12}) - {1,20}[\d.]{1,12} sent/s"), r"step=\1 sent/s"),  # XLM
    (re.compile(r"(?<![\d/])(\d{1,12})/(\d{1,12}) \[(?=\d)"), r" bar_of\2=\1 ["),  # tqdm
    (re.compile(r"(?<![\d/])(\d{1,12})/(\d{1,12}) \[(?=[=.>])"), r" batch_of\2=\1 ["),  # Keras
    (re.compile(r'"step": ?\[(\d{1,12}), ?(\d{1,12}),? ?\]'), r'"epoch": \1, "step": \2'),  # NVIDIA's JSON
    (re.compile(r"Saving checkpoints for (?=\d)"), "global_step="),  # TensorFlow
    (re.compile(r"Loss for final step|Losses \{'\w{1,40}'"), "loss"),  # TensorFlow, and spaCy 2
    (re.compile(r"loss scaler \d{1,3} "), ""),  # Apex: the scaler's number, and not a scale
)

_WORD = r"[A-Za-z_][\w/.@-]{0,80}+"
_NUMBER = (
    r"\d{1,3}(?:,\d{3}){1,4}(?![\d.])"
    r"|[-+]?(?>\d{1,40}\.?\d{0,40}|\.\d{1,40})(?:[eE][-+]?\d{1,3})?+(?![kKM]\b)"
    r"|[-+]?(?i:nan|inf|infinity)\b"
)
_TOKEN = re.compile(
    # Headings, under which a plain `loss` is a validation loss.
    r"(?P<heading>Saving dict for|\* (?i:eval (?:results|metrics))|[\"'](?:eval|val|valid|validation)[\"']: ?\{)"
    r"|(?P<bracket>\}|(?<![:=])(?<![:=] )\{)"
    rf"|(?<![\w/.-])(?P<label>{_WORD}(?: {_WORD}){{0,2}}?)(?: ?\([A-Za-z ,-]{{1,20}}\))?"
    r"(?:[\"'”’]?[ \t]*+(?:[:=]|->)[ \t]*+(?:tensor\(|np\.float\d\d\()?[\"'“‘\[]?|[ \t]++)"
    rf"(?P<number>{_NUMBER})(?:(?P<percent> ?%(?![|:]))|/(?P<total>[1-9]\d{{0,11}}+)(?![./]))?"
)
# Such a word says whose the figures after it on its line are, as in `DEV : loss 0.4`.
_SPLIT_WORD = re.compile(rf"(?i)(?<![\w/.-])(?:{'|'.join(names.SPLIT_WORDS)})(?![\w/-]|\.\w)")
_LINE = re.compile(r"[^\r\n]+")
_LONGEST_TABLE_LINE = 20_000
_DELIMITERS = ("\t", ";", ",", "|", "  ", " ")
_BLANK = re.compile(r"(?i)|-+|nolog|none|null|n/?a")


def clean(text: str) -> str:
    """Return the text without colour codes, and with a name before each figure that lacked one."""
    text = _COLOUR_CODE.sub("", text).replace("\xa0", " ")
    for pattern, replacement in _REWRITES:
        text = pattern.sub(replacement, text)
    return text


def scan(text: str) -> list[Record]:
    """Return the records in a cleaned text.

    A line with several figures is a record, or several if a name recurs. Lines with one figure each run on into one
    record. Below a table's header, each row is a record.
    """
    grouper = _Grouper()
    table: _Table | None = None
    previous: list[tuple[Figure, str]] = []
    for line in _LINE.finditer(text):
        if table and (row := table.row(line[0])):
            grouper.close()
            grouper.records.append(Record(row, line.end()))
            continue
        tokens = list(_TOKEN.finditer(text, line.start(), line.end()))
        figures = [(figure, token["number"]) for token in tokens if (figure := names.figure(token["label"] or ""))]
        if not figures:
            table = _header(line[0]) or table
            grouper.announced = "".join(_SPLIT_WORD.findall(line[0])[-1:]) or grouper.announced
        elif figures == previous:  # another rank's copy, or a progress bar that is drawn again
            continue
        previous = figures or previous
        if len(figures) > 1:
            grouper.close()
        grouper.add_line(tokens, line.start())
        if len(figures) > 1:
            grouper.close()
    grouper.close()
    return grouper.records


class _Grouper:
    """Collects figures into the open record."""

    def __init__(self) -> None:
        self.records: list[Record] = []
        # The split that a line of words has named since the last loss, as `Running validation...` does.
        self.announced = ""
        self._open = Record()
        self._names: set[str] = set()
        self._heading = ""
        self._split = ""
        # How many characters each name's last value had.
        self._widths: dict[str, int] = {}

    def add_line(self, tokens: list[re.Match[str]], start: int) -> None:
        self._split = ""
        for token in tokens:
            if token["label"] and (plain := names.figure(token["label"])):
                self._add_figure(token, plain, _SPLIT_WORD.findall(token.string, start, token.end()))
                start = token.end()
            elif token["bracket"] or (token["heading"] and self._open.has_loss):
                self.close()
            if token["heading"]:
                self._heading = "validation"

    def close(self) -> None:
        """End the open record. A heading lasts until a record under it ends."""
        if self._open.figures:
            if self.records and self.records[-1].figures.items() < self._open.figures.items():
                self.records.pop()  # XLM prints each result alone, and then with the others
            self.records.append(self._open)
            self._open, self._names = Record(), set()
            self._heading = self._split = ""

    def _add_figure(self, token: re.Match[str], plain: Figure, split_words: list[str]) -> None:
        number = token["number"]
        is_last = token.end("number") >= len(token.string) - 2 and not token.string[-1].isspace()
        if is_last and number[-1] in "0123456789." and len(number) < self._widths.get(plain.name, 0) - 1:
            return  # it was cut off
        self._widths[plain.name] = len(number)
        if plain.name in self._names:
            self.close()
        self._names.add(plain.name)
        self._split = split_words[-1] if split_words else self._split
        is_marked = plain.is_training or plain.is_validation
        figure = plain if is_marked else names.figure(token["label"], self._heading or self._split) or plain
        value = float(number.replace(",", ""))
        if figure.kind == "score":
            value /= 100 if token["percent"] else int(token["total"] or 1)
            announced = None if is_marked or self._split else names.figure(token["label"], self.announced)
            figure = announced if announced and announced.is_validation else figure
        elif figure.kind == "loss":
            self.announced = ""
        self._open.figures[figure] = value
        self._open.end = token.end()


class _Table(NamedTuple):
    """The layout of a CSV file, or of a table pasted from a notebook."""

    delimiter: str
    columns: list[Figure | None]

    def row(self, line: str) -> dict[Figure, float]:
        """Return the figures in a line, or none if it is not one of the table's rows."""
        for delimiter in (self.delimiter, *_DELIMITERS):  # a program may print its header and its rows differently
            cells = _cells(line, delimiter)
            fits = 2 <= len(cells) <= len(self.columns) + 1 and delimiter == self.delimiter
            if (fits or len(cells) == len(self.columns)) and (numbers := self._numbers(cells)):
                return numbers
        return {}

    def _numbers(self, cells: list[str]) -> dict[Figure, float]:
        numbers = {}
        for figure, cell in zip(self.columns, cells, strict=False):
            # A count's commas separate thousands; any other comma is a decimal one.
            is_count = figure and figure.kind == "step"
            number = re.sub(r" |%|/\d+$", "", cell.replace(",", "" if is_count else "."))
            if figure and re.fullmatch(_NUMBER, number):
                numbers[figure] = float(number)
            elif figure and not _BLANK.fullmatch(number):
                return {}
        return numbers


def _header(line: str) -> _Table | None:
    """Return the table that this line heads: one with a column of losses, and another of a known figure."""
    if "loss" not in line.lower():
        return None
    for delimiter in _DELIMITERS:
        columns = [names.column(cell) if len(cell) < 200 else None for cell in _cells(line.strip("=* "), delimiter)]
        kinds = [figure.kind for figure in columns if figure]
        is_prose = delimiter == " " and not all(columns[:2])
        if "loss" in kinds and len(kinds) > 1 and not is_prose:
            return _Table(delimiter if delimiter != "  " else " ", columns)
    return None


def _cells(line: str, delimiter: str) -> list[str]:
    if len(line) > _LONGEST_TABLE_LINE:
        return []
    if delimiter == "  ":
        return re.split(r"\s{2,}", line.strip())
    if delimiter == " ":
        return re.findall(r"(?:Training|Validation) Loss|No log|\S+", line)
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])]
