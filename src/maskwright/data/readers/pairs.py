"""Reads what an embedding model trains on: pairs that match, those with negatives, and pairs with a score."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from maskwright.config.schema import Settings
from maskwright.data.readers import columns, labels, records, tables
from maskwright.data.readers.columns import Columns
from maskwright.data.readers.input_file import InputFile
from maskwright.errors import InputError

FIRST_NAMES = ("anchor", "query", "question", "premise", "sentence1", "text1", "title")
SECOND_NAMES = ("positive", "pos", "document", "passage", "answer", "hypothesis", "sentence2", "text2", "text")
_SCORE_NAMES = ("score", "label", "similarity", "is_duplicate")
_NEGATIVE = re.compile(r"(hard[_ ])?neg(ative)?s?[_ ]?\d*", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Pair:
    """A text, its match and any negatives; or two texts and a score; or, to predict for, one text."""

    texts: tuple[str, ...]
    score: float | None = None
    line: int | None = None


def has_evident_columns(file: InputFile) -> bool:
    names = {name.casefold() for name in file.columns}
    return bool(names & {"positive", "pos"}) and bool(names & {*FIRST_NAMES})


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
    names = [columns.named_column(name, file.columns, file.path, "--text-column") for name in wanted]
    for place, line, fields in records.records(file):
        if lists := [name for name in names if isinstance(fields.get(name), list) and len(fields[name]) > 1]:
            fix = "Give each match a row of its own, and each negative a column: negative_1, negative_2."
            raise InputError("bad-record", f"{place} has several texts in {lists[0]!r}.", fix)
        texts = tuple(records.text_of(fields, name, place).strip() for name in names)
        if all(texts):
            yield Pair(texts, None, line)
        elif "empty" not in file.findings:
            message = f"Rows with an empty text are left out; the first is {place}."
            tables.note_oddity(file, "empty", message, "Fill or remove them.")
