"""Decides which of a table's columns hold the text, the second text and the label. All thresholds are guesses."""

from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from maskwright.errors import InputError, nearest

TEXT_NAMES = ("text", "content", "body", "document", "article", "sentence", "paragraph", "raw_content")
_LABEL_NAMES = (
    "label",
    "gold_label",
    "labels",
    "score",
    "is_duplicate",
    "quality",
    "target",
    "class",
    "category",
    "sentiment",
)
_PAIR_NAMES = (
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("text", "text_pair"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("#1 string", "#2 string"),
)
# Names that mark a row as a header.
USUAL_NAMES = frozenset(
    [
        *TEXT_NAMES,
        *_LABEL_NAMES,
        *chain(*_PAIR_NAMES),
        *("id", "idx", "index", "title", "review", "comment", "message", "tweet", "description", "rating", "intent"),
        "anchor",
    ]
)


class Columns(NamedTuple):
    text_column: str | None
    pair_column: str | None
    label_column: str | None


def columns_of(records: Sequence[dict[str, Any]]) -> list[str]:
    """Return the names of all fields, in order of first appearance."""
    return list(dict.fromkeys(name for record in records for name in record))


def named_column(name: str, columns: list[str], path: Path, option: str) -> str:
    """Return the column that the user named with `option`, ignoring case unless one matches exactly."""
    matches = [column for column in columns if column.casefold() == name.strip().casefold()]
    if matches:
        return name if name in matches else matches[0]
    message = f"{path} has no column {name!r} ({option}); it has {', '.join(columns[:20])}."
    raise InputError("text-column", message, nearest(name, columns))


def as_text(value: Any) -> str | None:
    """Return a string, bytes or a list of strings as one string, and anything else as None."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n".join(value)
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return value if isinstance(value, str) else None


def prose_lengths(records: Sequence[dict[str, Any]]) -> dict[str, int]:
    """Count the characters of prose in each column, leaving out ASCII without spaces: identifiers, dates and URLs."""
    lengths = dict.fromkeys(columns_of(records), 0)
    for record in records:
        for name, value in record.items():
            text = (as_text(value) or "").strip()
            if (" " in text or not text.isascii()) and any(map(str.isalpha, text)):
                lengths[name] += len(text)
    return lengths


def evident_text_column(records: list[dict[str, Any]], path: Path) -> str:
    """Return the column that holds the text: one with a usual name, or else the only one with much prose.

    The shares of the longest column that count as much, a half and a quarter, are guesses.
    """
    lengths = prose_lengths(records)
    longest = max(lengths.values(), default=0)
    for usual in TEXT_NAMES:
        for column, length in lengths.items():
            if column.casefold() == usual and (usual == "text" or length >= longest / 2):
                return column
    candidates = [column for column, length in lengths.items() if length >= longest / 4]
    if len(candidates) == 1:
        return candidates[0]
    if not candidates:
        raise InputError("text-column", f"The records of {path} have no fields.", "Give each a `text` field.")
    raise InputError(
        "text-column",
        f"In {path}, the text could be in any of: {', '.join(candidates[:20])}.",
        f"Choose one, as in --text-column {candidates[0]}.",
    )


def input_columns(sample: list[dict[str, Any]], trained_on: Columns, path: Path) -> Columns:
    """Return the columns to predict from: those of the training file if this one has them, else the evident ones."""
    names = {name.casefold() for name in sample[0]}
    if trained_on.text_column and {name.casefold() for name in trained_on[:2] if name} <= names:
        return trained_on
    found = find_columns(sample, Columns(None, None, None), path, labelled=False)
    if trained_on.text_column and bool(found.pair_column) != bool(trained_on.pair_column):
        raise unclear(path, "text", list(sample[0]))
    return found


def find_columns(sample: list[dict[str, Any]], given: Columns, path: Path, labelled: bool = True) -> Columns:
    """Return the text, pair and label columns: as given, or else inferred from their names and content."""
    names = columns_of(sample)
    text, pair, label = as_spelt_in_file(given, names, path)
    free = {name.casefold(): name for name in names if name != label}
    prose = prose_lengths(sample)
    if not text:
        named = [(free[first], free[second]) for first, second in _PAIR_NAMES if {first, second} <= free.keys()]
        longest = max((prose[name] for name in free.values()), default=0)
        texts = [name for name in free.values() if prose[name] > longest / 4 and name.casefold() not in _LABEL_NAMES]
        if named:
            candidates = list(named[0])
        elif "text" in free:
            candidates = [free["text"]]
        else:
            candidates = texts
        if not candidates and len(others := [name for name in free if name not in _LABEL_NAMES]) == 1:
            candidates = [free[others[0]]]  # texts of one word each
        if len(candidates) not in (1, 2):
            raise unclear(path, "text", candidates or names)
        text = candidates[0]
        if not pair:
            pair = candidates[1] if len(candidates) == 2 else None
    others = [name for name in names if name not in (text, pair)]
    if not label:
        label = _label_column(sample, others, path) if labelled else None
    return Columns(text, pair, label)


def as_spelt_in_file(columns: Columns, names: list[str], path: Path) -> Columns:
    """Return the given columns as the file spells them, or raise an error for one that it lacks."""

    def find(name: str | None, option: str) -> str | None:
        return named_column(name, names, path, option) if name else name

    return Columns(
        find(columns.text_column, "--text-column"),
        find(columns.pair_column, "--pair-column"),
        find(columns.label_column, "--label-column"),
    )


def _label_column(sample: list[dict[str, Any]], names: list[str], path: Path) -> str:
    for usual in _LABEL_NAMES:
        for name in names:
            if name.casefold() == usual:
                return name
    values = {name: [str(record.get(name) or "").strip() for record in sample] for name in names}
    names = [name for name in names if any(record.get(name) not in (None, "") for record in sample)] or names
    filled = [
        name for name in names if sum(record.get(name) not in (None, "") for record in sample) > 0.9 * len(sample)
    ]
    few = [name for name in filled if 1 < len({*values[name]}) <= len(sample) / 2]
    for candidates in (
        names,
        few,
        [name for name in few if all(value.isdigit() or not value for value in values[name])],
    ):
        if len(candidates) == 1:
            return candidates[0]
    raise unclear(path, "label", few or names)


def unclear(path: Path, what: str, candidates: list[str]) -> InputError:
    if not candidates:
        fix = "Give a table of texts and labels. If it is one, name its separator with --delimiter."
        return InputError(f"{what}-column", f"{path} has no column for the {what}.", fix)
    message = f"In {path}, the {what} could be in any of: {', '.join(candidates[:20])}."
    return InputError(f"{what}-column", message, f"Choose one, as in --{what}-column {candidates[0]}.")
