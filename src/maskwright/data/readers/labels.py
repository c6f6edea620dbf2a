"""Decides what a table's labels are: classes, scores, or several labels a row. The thresholds are guesses."""

import math
import re
import unicodedata
from collections import Counter
from typing import Any

from maskwright.data.readers.input_file import ClassName
from maskwright.errors import InputError

# What pandas, Excel and databases write for no value. "NA" and "None" are real classes too often to be listed.
_MISSING = {"NaN", "nan", "NAN", "<NA>", "#N/A", "NULL", "null", "\\N", "#VALUE!", "#DIV/0!", "#REF!", "#NUM!"}
_DECIMAL_COMMA = re.compile(r"([-+]?\d+),(\d+(?:[eE][-+]?\d+)?)")
_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_LIST = re.compile(r"\[.*]|\(.*,.*\)", re.DOTALL)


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


def as_number(label: str) -> float | None:
    """Return the label as a finite number, with a decimal point or comma, if it is one."""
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
    """Return whether labels are regression targets: nearly all numbers, and not all whole ones."""
    numbers = {label: number for label in counts if (number := as_number(label)) is not None}
    are_numbers = sum(counts[label] for label in numbers) > 0.9 * counts.total()
    return are_numbers and any(not number.is_integer() for number in numbers.values())


def require_clear_commas(counts: Counter[str], column: str) -> None:
    """Refuse scores in which a comma could mark either decimals or thousands."""
    with_commas = [label for label in counts if _DECIMAL_COMMA.fullmatch(label)]
    if with_commas and all(map(_THOUSANDS.fullmatch, with_commas)):
        message = f"{column} has scores such as {with_commas[0]}, whose comma could mark decimals or thousands."
        raise InputError("label-column", message, "Write them with a decimal point, and without marks of thousands.")


def example_of_several(counts: Counter[str]) -> str | None:
    """Return a cell that lists several labels, if the column has such: a list, or labels that also occur alone."""
    if lists := [label for label in counts if _LIST.fullmatch(label) and re.search(r"[,'\"]|\d \d|^\[]", label)]:
        return lists[0]
    for separator in ",;| ":
        parts = {label: [part.strip() for part in label.split(separator)] for label in counts if separator in label}
        if parts and _are_combinations(parts, counts, separator):
            return next(iter(parts))
    return None


def _are_combinations(parts: dict[str, list[str]], counts: Counter[str], separator: str) -> bool:
    """Say whether labels that hold a separator, given with their parts, combine other labels."""
    known = sum(all(name in counts for name in names) for names in parts.values())
    occur_alone = known >= 0.6 * len(parts)
    if separator == " ":
        return occur_alone and known > 2
    if not all(map(_DECIMAL_COMMA.fullmatch, parts)):
        return occur_alone or len(parts) > len({name for names in parts.values() for name in names})
    # Scores such as 2,5 and 4 look the same, but have few different fractions or few whole numbers.
    fractions = {fraction for _, fraction in parts.values()} - {"5", "25", "75"}
    alone = counts.total() - sum(counts[label] for label in parts)
    are_sorted = all(float(first) < float(second) and second[0] != "0" for first, second in parts.values())
    has_many_classes = len({first for first, _ in parts.values()}) > 2
    return len(fractions) > 1 and alone >= 0.3 * counts.total() and (occur_alone or (are_sorted and has_many_classes))


def perhaps_missing(counts: Counter[str]) -> str | None:
    """Return a label that may be a class, but more likely stands for none."""
    doubtful = [label for label in counts if label.casefold() in ("na", "n/a", "none", "?", "-")]
    others_are_numbers = all(as_number(label) is not None for label in counts if label not in doubtful)
    return next((label for label in doubtful if others_are_numbers or label.casefold() in ("na", "n/a")), None)


def spelt_two_ways(counts: Counter[str]) -> tuple[str, str] | None:
    """Return two labels that differ only in letter case or a full stop, if there are any."""
    spellings: dict[str, str] = {}
    for label in counts:
        if (first := spellings.setdefault(label.casefold().rstrip("."), label)) != label:
            return first, label
    return None
