"""Reads what an embedding model trains on: pairs that match, those with negatives, and pairs with a score."""

import ast
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from maskwright.config.schema import Settings
from maskwright.data.readers import columns, labels, records, tables
from maskwright.data.readers.columns import Columns
from maskwright.data.readers.input_file import InputFile, Record
from maskwright.errors import InputError

FIRST_NAMES = ("anchor", "query", "question", "premise", "sentence1", "text1", "title")
_POSITIVE_NAMES = ("positive", "pos", "positives", "positive_passages", "positive_ctxs")
SECOND_NAMES = (*_POSITIVE_NAMES, "document", "passage", "answer", "hypothesis", "sentence2", "text2", "text")
_SCORE_NAMES = ("score", "label", "similarity", "is_duplicate")
_NEGATIVE = re.compile(r"(hard[_ ])?neg(ative)?s?([_ ]?\d*|_passages|_ctxs)", re.IGNORECASE)
_WRITTEN_LIST = re.compile(r"""\[\s*(['"{].*)?]""", re.DOTALL)
_STRING = re.compile(r"""('(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+")(\s*[,:])?""")
# Of a row's lists. Each is embedded at every step, and mined lists have hundreds. A guess.
MOST_NEGATIVES = 8


@dataclass(frozen=True, slots=True)
class Pair:
    """A text, its match and any negatives; or two texts and a score; or, to predict for, one text."""

    texts: tuple[str, ...]
    score: float | None = None
    line: int | None = None


def has_evident_columns(file: InputFile) -> bool:
    names = {name.casefold() for name in file.columns}
    return bool(names & {*_POSITIVE_NAMES}) and bool(names & {*FIRST_NAMES})


def find_columns(file: InputFile, settings: Settings) -> dict[str, Any]:
    """Return the columns as settings: those given, those with usual names, or else those of prose, in their order."""
    sample = tables.spread_sample(file)
    names = list(file.columns)
    given = Columns(settings.text_column, settings.pair_column, settings.label_column)
    first, second, score = columns.as_spelt_in_file(given, names, file.path)
    negatives = [columns.named_column(name, names, file.path, "negative_columns") for name in settings.negative_columns]
    negatives = negatives or [name for name in names if _NEGATIVE.fullmatch(name) and name not in (first, second)]
    kinds = {name: column.kind for name, column in columns.described(sample).items()}
    prose = [name for name in names if kinds.get(name) == "prose" and name not in negatives]
    if not (first or second) and len(prose) == 3 and all(map(str.isdigit, names)):
        first, second, *negatives = prose
    second = second or columns.first_named([name for name in names if name != first], SECOND_NAMES)
    first = first or columns.first_named([name for name in names if name != second], FIRST_NAMES)
    free = [name for name in prose if name not in (first, second)]
    if not (first and second) and len(free) != [first, second].count(None):
        message = f"In {file.path}, the two texts of a pair could be in any of: {', '.join(names[:20])}."
        raise InputError("text-column", message, "Name them with --text-column and --pair-column.")
    first = first or free.pop(0)
    second = second or free.pop(0)
    filled = [name for name in names if kinds.get(name, "empty") != "empty"]
    others = [name for name in filled if name not in (first, second, *negatives)]
    score = score or columns.first_named(others, _SCORE_NAMES)
    if not score and others and others == filled[-1:] and others[0].isdigit() and kinds[others[0]] != "keys":
        score = others[0]
    if score and negatives:
        message = f"{file.path} has both negatives ({negatives[0]}) and scores ({score})."
        raise InputError("label-column", message, "Keep one of the two.")
    return {"text_column": first, "pair_column": second, "label_column": score, "negative_columns": negatives}


def read(file: InputFile, settings: Settings) -> Iterator[Pair]:
    if settings.label_column:
        return _scored(file, settings)
    return _matching(file, [str(settings.text_column), str(settings.pair_column), *settings.negative_columns])


def _scored(file: InputFile, settings: Settings) -> Iterator[Pair]:
    for item in tables.examples(file, Columns(settings.text_column, settings.pair_column, settings.label_column)):
        score = labels.as_number({"true": "1", "false": "0"}.get(str(item.label).lower(), str(item.label)))
        if score is None:
            fix = "Give numbers that grow with the likeness, or only the matching pairs and no such column."
            raise InputError("bad-record", f"{item.place} has the score {item.label!r}, which is not a number.", fix)
        yield Pair((item.text, item.pair or ""), score, item.line)


def _matching(file: InputFile, wanted: list[str]) -> Iterator[Pair]:
    """Yield an example for each of a row's matches. All have equally many negatives, as a batch needs."""
    names = [columns.named_column(name, file.columns, file.path, "--text-column") for name in wanted]
    rows = [(row, [_texts(row, name) for name in names]) for row in records.records(file)]
    if any(len(texts) > 1 for _, cells in rows for texts in cells) or not any(all(cells) for _, cells in rows):
        count = min(MOST_NEGATIVES, max((sum(map(len, cells[2:])) for _, cells in rows), default=0))
        required = 2
    else:
        count, required = len(names) - 2, len(names)
    empty, cut = tables.Tally(), tables.Tally()
    for (place, line, _), cells in rows:
        firsts, matches, *lists = cells
        if len(firsts) > 1:
            message = f"{place} has several texts in {names[0]!r}."
            raise InputError("bad-record", message, "Give each a row of its own, or pass --text-column.")
        if empty.add(not all(cells[:required]), place):
            continue
        negatives = [text for texts in lists for text in texts]
        cut.add(len(negatives) > count * len(matches), place)
        for number, match in enumerate(matches):
            own = [negatives[(number * count + at) % len(negatives)] for at in range(min(count, len(negatives)))]
            # A copy of the match fills a place, and is never counted as a negative.
            yield Pair((firsts[0], match, *own, *[match] * (count - len(own))), None, line)
    empty.report(file, "have an empty text, and are left out", "Fill or remove them.")
    cut.report(file, f"have more than {count} negatives for a match, and lose the last", "Put the hardest first.")


def _texts(row: Record, name: str) -> list[str]:
    """Return the texts in a cell: one, or a list of strings or of passages, which in CSV is written out."""
    cell = row.fields.get(name)
    if isinstance(cell, str) and _WRITTEN_LIST.fullmatch(cell.strip()):
        cell = _parsed(cell.strip())
    if not isinstance(cell, list):
        return [*filter(None, [records.text_of(row.fields, name, row.place).strip()])]
    members = (each if isinstance(each, dict) else {"text": each} for each in cell)
    return [text for member in members if (text := records.text_of(member, "text", row.place).strip())]


def _parsed(cell: str) -> Any:
    # NumPy writes no commas, and Python would then join the texts into one.
    for parse in (json.loads, lambda text: ast.literal_eval(_STRING.sub(_with_comma, text))):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return parse(cell)
    return cell


def _with_comma(string: re.Match[str]) -> str:
    return string[1] + (string[2] or ",")
