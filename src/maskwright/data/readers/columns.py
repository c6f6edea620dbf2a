"""Decides which of a table's columns hold the text, the second text and the label. All thresholds are guesses."""

import csv
import re
import shlex
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

from maskwright.data.readers.column_kinds import Column, describe
from maskwright.errors import InputError, nearest

TEXT_NAMES = ("text", "content", "body", "document", "article", "sentence", "paragraph", "raw_content")
_PROSE_NAMES = (*TEXT_NAMES, "review", "comment", "message", "tweet", "description")
# These name the label whatever else a table has, and the rest only where they have no rival.
_SURE_LABEL_NAMES = ("label", "gold_label", "labels")
_LABEL_NAMES = (*_SURE_LABEL_NAMES, "score", "is_duplicate", "quality", "target", "class", "category", "sentiment")
_PAIR_NAMES = (
    ("sentence1", "sentence2"),
    ("question1", "question2"),
    ("premise", "hypothesis"),
    ("question", "sentence"),
    ("question", "passage"),
    ("query", "passage"),
    ("query", "document"),
    ("claim", "evidence"),
    ("text", "text_pair"),
    ("text1", "text2"),
    ("text_a", "text_b"),
    ("#1 string", "#2 string"),
)
# The kinds of column that are never taken for labels.
_NO_LABELS = ("keys", "sources", "empty")
_NUMBER_AT_END = re.compile(r"(?<=[^\W\d_])[ _.-]?\d+$")
# Names that mark a row as a header.
USUAL_NAMES = frozenset(
    [*_PROSE_NAMES, *_LABEL_NAMES, *chain(*_PAIR_NAMES), "id", "idx", "index", "title", "rating", "intent", "anchor"]
)


class Columns(NamedTuple):
    text_column: str | None
    pair_column: str | None
    label_column: str | None


def columns_of(records: Sequence[dict[str, Any]]) -> list[str]:
    """Return the names of all fields, in order of first appearance."""
    return list(dict.fromkeys(name for record in records for name in record))


def named_column(name: str, columns: Sequence[str], path: Path, option: str) -> str:
    """Return the column that the user named with `option`, ignoring case unless one matches exactly."""
    matches = [column for column in columns if column.casefold() == name.strip().casefold()]
    if matches:
        return name if name in matches else matches[0]
    message = f"{path} has no column {name!r} ({option}); it has {', '.join(columns[:20])}."
    raise InputError("text-column", message, nearest(name, columns))


def first_named(columns: Sequence[str], usual: Sequence[str]) -> str | None:
    """Return the column with the first of these lower-case names that any has."""
    return next((column for name in usual for column in columns if column.casefold() == name), None)


def listed_columns(names: str) -> list[str]:
    """Return the columns that one setting lists, with commas between them."""
    return next(csv.reader([names.replace("\n", " ")], skipinitialspace=True))


def described(sample: Sequence[dict[str, Any]]) -> dict[str, Column]:
    return {name: describe(name, sample) for name in columns_of(sample)}


def evident_text_column(records: list[dict[str, Any]], path: Path) -> str:
    """Return the column that holds the text: one with a usual name, or else the only one with much text."""
    columns = described(records)
    if not columns:
        raise InputError("text-column", f"The records of {path} have no fields.", "Give each a `text` field.")
    longest = max(column.length * (column.kind == "prose") for column in columns.values())
    for usual in TEXT_NAMES:
        for name, column in columns.items():
            is_ample = column.length >= longest / 2 and column.kind not in ("keys", "numbers", "nested")
            if name.casefold() == usual and (usual == "text" or is_ample):
                return name
    return _text_columns(columns, path, most=1)[0]


def _text_columns(columns: dict[str, Column], path: Path, most: int, rivals: Sequence[str] = ()) -> list[str]:
    """Return the text's column or a pair's two, unless another could be it. Names are taken for want of other text."""

    def having(*kinds: str, least: float = 0) -> list[str]:
        return [name for name, column in columns.items() if column.kind in kinds and column.length > least]

    def length(names: list[str]) -> int:
        return sum(columns[name].length for name in names)

    if len(columns) == 1 and having("classes", "sources"):
        return list(columns)
    least = max((columns[name].length for name in having("prose", "strings", "names")), default=0) / 4
    prose, strings, names = (having(kind, least=least) for kind in ("prose", "strings", "names"))
    usual = [name for name in having("classes", "names", "strings") if name.casefold() in _PROSE_NAMES]
    texts = prose or usual or strings or names
    is_named = any(name.casefold() in _PROSE_NAMES for name in texts)
    others = [] if is_named else [name for name in (*strings, *rivals) if columns[name].length > least]
    others += [name for name in names if (columns[name].has_words if prose else columns[name].length > length(texts))]
    others = [name for name in others if name not in texts]
    if others or not 1 <= len(texts) <= (most if texts in (prose, names) else 1):
        raise unclear(path, "text", sorted(texts + others, key=lambda name: -columns[name].length))
    # Prose may stand beside any amount of numbers and ids.
    if length(texts) < length(having("nested") if prose or usual else list(columns)) / 4:
        message = f"In {path}, no field is plainly the text: {texts[0]!r} is only a small part of each record."
        raise InputError("text-column", message, "Name it with --text-column, or leave this file out.")
    return texts


def input_columns(sample: list[dict[str, Any]], trained_on: Columns, path: Path) -> Columns:
    """Return the columns to predict from: those of the training file if this one has them, else the evident ones."""
    # A column's number says nothing about what another file has there.
    names = {
        name.casefold()
        for name, column in described(sample).items()
        if not name.isdigit() or column.kind in ("prose", "strings", "names")
    }
    if trained_on.text_column and {name.casefold() for name in trained_on[:2] if name} <= names:
        return trained_on
    found = find_columns(sample, Columns(None, None, None), path, labelled=False)
    require_same_texts(trained_on, found, path, columns_of(sample))
    return found


def require_same_texts(trained_on: Columns, found: Columns, path: Path, names: Sequence[str]) -> None:
    """Refuse single texts for a model that was trained on pairs, and the reverse."""
    if trained_on.text_column and bool(found.pair_column) != bool(trained_on.pair_column):
        wanted = "pairs of texts" if trained_on.pair_column else "single texts"
        message = f"The model takes {wanted}, and {path} has the columns {', '.join(names[:20])}."
        fix = "Name them with --text-column and --pair-column." if trained_on.pair_column else "Pass --text-column."
        raise InputError("text-column", message, fix)


def find_columns(sample: list[dict[str, Any]], given: Columns, path: Path, labelled: bool = True) -> Columns:
    """Return the text, pair and label columns: as given, or else inferred from their names and content."""
    columns = described(sample)
    text, pair, label = as_spelt_in_file(given, list(columns), path)
    if not text:
        labels = [label] if label else [name for name in columns if name.casefold() in _LABEL_NAMES]
        free = {name: column for name, column in columns.items() if name not in (pair, *labels)}
        spelt = {name.casefold(): name for name in free}
        named = [names for names in (*_PAIR_NAMES, ("text",)) if spelt.keys() >= {*names}]
        # Beside the label, short texts that recur may be the queries of pairs.
        rivals = [name for name, column in free.items() if labels and column.kind == "classes" and column.has_words]
        found = [spelt[name] for name in named[0]] if named else _text_columns(free, path, 1 if pair else 2, rivals)
        text = found[0]
        pair = pair or (found[1] if len(found) == 2 else None)
    if labelled and not label:
        label = _label_column({name: column for name, column in columns.items() if name not in (text, pair)}, path)
    return Columns(text, pair, label)


def may_have_labels(sample: list[dict[str, Any]], given: Columns, path: Path) -> bool:
    """Say whether a table has a column beside its texts that could hold labels."""
    columns = described(sample)
    others = {*columns} - {*find_columns(sample, given, path, labelled=False)}
    return any(columns[name].kind not in _NO_LABELS for name in others)


def flag_columns(sample: list[dict[str, Any]], given: Columns) -> list[str]:
    """Return the columns that each say whether a row has one label, if that is how the table gives its labels."""
    if given.label_column:
        is_one = given.label_column.strip().casefold() in map(str.casefold, columns_of(sample))
        return [] if is_one or "," not in given.label_column else listed_columns(given.label_column)
    columns = described(sample)
    flags = [name for name, column in columns.items() if column.is_flag]
    has_rival = any(name.casefold() in _LABEL_NAMES and name not in flags for name in columns)
    return flags if len(flags) > 1 and not has_rival else []


def as_listed(names: list[str]) -> str:
    """Return the setting from which `listed_columns` gives these."""
    return ",".join('"{}"'.format(name.replace('"', '""')) if {*name} & {*',"'} else name for name in names)


def as_spelt_in_file(columns: Columns, names: Sequence[str], path: Path) -> Columns:
    """Return the given columns as the file spells them, or raise an error for one that it lacks."""
    options = ("--text-column", "--pair-column", "--label-column")
    given = zip(columns, options, strict=True)
    return Columns(*(name and named_column(name, names, path, option) for name, option in given))


def _label_column(columns: dict[str, Column], path: Path) -> str:
    possible = [name for name, column in columns.items() if column.kind not in _NO_LABELS]
    flags = [name for name in possible if columns[name].is_flag]
    sure = first_named(list(columns), _SURE_LABEL_NAMES)
    # Among other yes-or-no columns, `quality` is one more aspect.
    usual = {*_LABEL_NAMES} - ({"quality"} if len(flags) > 1 else set())
    named = [name for name in possible if name.casefold() in usual]
    label_like = [name for name in possible if columns[name].is_label_like or (name in flags and len(flags) > 1)]
    candidates = [sure] if sure else named or label_like or possible
    if len({*flags} & {*candidates}) > 1:
        message = f"In {path}, the label could be in any of: {', '.join(candidates[:20])}."
        fix = "Choose one with --label-column; or, if each yes-or-no column is a label, pass --task multilabel."
        raise InputError("label-column", message, fix)
    if len(flags) == 1 and flags[0] in candidates and all(map(str.isdigit, columns)):  # as in CoLA
        return flags[0]
    if len(candidates) != 1:
        raise unclear(path, "label", candidates)
    label = candidates[0]
    stems = {name: _NUMBER_AT_END.sub("", name.casefold()) for name in (label, *possible)}
    alike = [name for name in stems if stems[name] == stems[label] and columns[name].kind == columns[label].kind]
    if len(alike) > 1:
        message = f"In {path}, a row has labels in several columns: {', '.join(alike[:20])}."
        raise InputError("label-column", message, "Choose one with --label-column, or join them in one, as in a|b.")
    return label


def unclear(path: Path, what: str, candidates: list[str]) -> InputError:
    if not candidates:
        message = f"{path} has no column that looks like the {what}: ids, dates and row numbers are not taken for it."
        fix = f"Name it with --{what}-column, or the separator with --delimiter."
        return InputError(f"{what}-column", message, fix)
    could_be = "could be in any of:" if len(candidates) > 1 else "may or may not be in"
    message = f"In {path}, the {what} {could_be} {', '.join(candidates[:20])}."
    return InputError(f"{what}-column", message, f"Name it, as in --{what}-column {shlex.quote(candidates[0])}.")
