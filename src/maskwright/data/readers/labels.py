"""Decides what a table's labels are: classes, scores, or several labels a row. The thresholds are guesses."""

import math
import re
import unicodedata
from collections import Counter
from typing import Any, NamedTuple

from maskwright.data.readers.input_file import ClassName
from maskwright.errors import InputError

# What pandas, Excel and databases write for no value. "NA" and "None" are real classes too often to be listed.
_MISSING = {"NaN", "nan", "NAN", "<NA>", "#N/A", "NULL", "null", "\\N", "#VALUE!", "#DIV/0!", "#REF!", "#NUM!"}
_DECIMAL_COMMA = re.compile(r"([-+]?\d+),(\d+(?:[eE][-+]?\d+)?)")
_GROUPED = re.compile(r"[-+]?\d{1,3}([,. \xa0\u202f'])\d{3}(\1\d{3})*(?!\1)[.,]\d+")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}[,.]\d{3}")
_FLAGS = dict.fromkeys(("1", "true", "yes", "y", "x"), True) | dict.fromkeys(("0", "false", "no", "n"), False)
_LIST = re.compile(r"\[.*]|\(.*,.*\)|\{.*,.*}", re.DOTALL)
# What divides labels; and what may, but is as often part of one label's name.
SEPARATORS = "|;,｜；，、\n"
_DOUBTFUL_SEPARATORS = " /+&#"


def as_label(value: Any) -> str | None:
    """Return a cell as a label, or None for a missing one. A whole number is one label however it is written."""
    if isinstance(value, ClassName):
        return value
    if isinstance(value, list) and len(value) == 1 and isinstance(value[0], str | int):
        return as_label(value[0])
    text = unicodedata.normalize("NFKC", str(value)).strip()
    if re.fullmatch(r"-?\d{1,9}(\.\d+)?([eE]\+?\d{1,2})?", text) and not text.isdigit() and float(text).is_integer():
        return str(int(float(text)))
    return None if text in _MISSING else text


def as_flag(value: Any) -> bool | None:
    """Return whether a cell says yes or no, if it says either."""
    return _FLAGS.get((as_label(value) or "").casefold())


def folded(label: str) -> str:
    """Return what all spellings of one label have in common."""
    return re.sub(r"(?<=\w)\.$", "", label.casefold().replace("_", " "))


def as_number(label: str) -> float | None:
    """Return the label as a finite number, with a decimal point or comma, if it is one."""
    label = label.strip("$€£¥% ")
    if grouped := _GROUPED.fullmatch(label):
        label = label.replace(grouped[1], "")
    comma = _DECIMAL_COMMA.fullmatch(label)
    try:
        value = float(f"{comma[1]}.{comma[2]}" if comma else label.replace("−", "-"))
    except ValueError:
        return None
    return value if math.isfinite(value) else None


def in_order(labels: set[str]) -> list[str]:
    """Return classes in the order of their stored numbers, or else sorted so that the label 10 gets the id 10."""
    numbers: dict[str, int] = {label: label.number for label in labels if isinstance(label, ClassName)}
    if len(numbers) == len(labels):
        return sorted(map(str, labels), key=numbers.__getitem__)
    return sorted(map(str, labels), key=lambda label: (len(label) if label.isdigit() else 0, label))


def are_scores(counts: Counter[str]) -> bool:
    """Return whether labels are regression targets: mostly numbers, and not all whole ones."""
    numbers = {label: number for label in counts if (number := as_number(label)) is not None}
    are_numbers = sum(counts[label] for label in numbers) > counts.total() / 2
    return are_numbers and any(not number.is_integer() for number in numbers.values())


def require_clear_commas(counts: Counter[str], column: str) -> None:
    """Refuse scores in which a comma, or a point among decimal commas, could mark either decimals or thousands."""
    with_commas = [label for label in counts if _DECIMAL_COMMA.fullmatch(label)]
    unclear = with_commas if all(map(_THOUSANDS.fullmatch, with_commas)) else [*filter(_has_grouping_point, counts)]
    if unclear:
        message = f"{column} has scores such as {unclear[0]}, whose mark could be one of decimals or thousands."
        raise InputError("label-column", message, "Write them with a decimal point, and without marks of thousands.")


def _has_grouping_point(label: str) -> bool:
    return "." in label and bool(_THOUSANDS.fullmatch(label))


class Several(NamedTuple):
    """A cell that seems to hold several labels. A list has no `separator`."""

    example: str
    separator: str | None
    is_sure: bool


def several(counts: Counter[str]) -> Several | None:
    """Return the evidence, if there is any, that the cells of a column hold several labels."""
    if lists := [label for label in counts if _LIST.fullmatch(label) and re.search(r"[,'\"]|\d \d|^\[]", label)]:
        return Several(lists[0], None, True)
    for mark in SEPARATORS + _DOUBTFUL_SEPARATORS:
        cells = [label for label in counts if mark in label and not re.search(", (and|or) ", label)]
        if cells and (is_sure := _are_combinations(cells, counts, mark)) is not None:
            return Several(cells[0], mark, is_sure)
    return None


def _are_combinations(cells: list[str], counts: Counter[str], mark: str) -> bool | None:
    """Return True if the cells with this mark combine labels, False if they may, and None if they do not."""
    parts = [[folded(part.strip()) for part in cell.split(mark)] for cell in cells]
    alone = {folded(label) for label in counts if mark not in label}
    known = sum(alone.issuperset(names) for names in parts)
    occur_alone = known >= 0.6 * len(parts)
    uses = Counter(name for names in parts for name in names)
    # In a path such as Home|Kitchen, each name keeps to its level.
    has_levels = alone.union(names[0] for names in parts).isdisjoint(name for names in parts for name in names[1:])
    are_mixed = len(parts) > len(uses) and not has_levels
    if mark in _DOUBTFUL_SEPARATORS:
        return (mark == " " and known > 2) if occur_alone or are_mixed else None
    if all(map(_DECIMAL_COMMA.fullmatch, cells)):
        # Scores such as 2,5 and 4 look the same, but have few different fractions or few whole numbers.
        fractions = {fraction for _, fraction in parts} - {"5", "25", "75"}
        are_often_alone = sum(counts[cell] for cell in cells) <= 0.7 * counts.total()
        are_sorted = all(float(first) < float(second) and second[0] != "0" for first, second in parts)
        are_ordered_classes = are_sorted and len({first for first, _ in parts}) > 2
        return False if len(fractions) > 1 and are_often_alone and (occur_alone or are_ordered_classes) else None
    if all(as_number(cell) is not None for cell in cells):  # with marks of thousands
        return None
    if mark == "|" or occur_alone or are_mixed:
        return len(parts) == 1 or not has_levels
    # One name may hold a comma, as "Food, drink" does.
    are_names = mark in "、\n" or all(", " in cell for cell in cells)
    return None if are_names and max(uses.values()) == 1 and alone.isdisjoint(uses) else False


def perhaps_missing(counts: Counter[str]) -> str | None:
    """Return a label that may be a class, but more likely stands for none."""
    doubtful = [label for label in counts if label.casefold() in ("na", "n/a", "none", "?", "-")]
    others_are_numbers = all(as_number(label) is not None for label in counts if label not in doubtful)
    return next((label for label in doubtful if others_are_numbers or label.casefold() in ("na", "n/a")), None)
