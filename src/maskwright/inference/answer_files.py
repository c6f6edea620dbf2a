"""Writes a model's answers as JSON Lines, or as CSV that is safe to open in a spreadsheet."""

import csv
import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any, TextIO

from maskwright.errors import InputError
from maskwright.storage import output_folder
from maskwright.telemetry.events import without_nan

# A spreadsheet takes a cell that begins so for a formula, unless it is a number.
_FORMULA = re.compile(r"[\t\r\n]|\s*[=+\-@＝＋－＠]")
_NUMBER = re.compile(r"[+-]\d+([.,]\d+)?([eE][+-]?\d+)?")


def as_json(answer: Any, ensure_ascii: bool = True) -> str:
    # A kept column may hold dates or decimals.
    return json.dumps(without_nan(answer), ensure_ascii=ensure_ascii, default=str)


def write(path: Path, answers: Iterable[dict[str, Any]]) -> int:
    """Write the answers as they come, and return their number. The file appears only once it is complete."""
    suffix = path.suffix.lower()
    if suffix not in (".csv", ".jsonl"):
        raise InputError("bad-output", f"--out cannot be {path}.", "Name a file that ends in .csv or .jsonl.")
    # Excel reads UTF-8 only after its mark.
    encoding, write_all = ("utf-8-sig", _write_csv) if suffix == ".csv" else ("utf-8", _write_json_lines)
    with (
        output_folder.created(path.parent),
        output_folder.writing(path, "predictions") as draft,
        draft.open("w", encoding=encoding, errors="backslashreplace", newline="") as file,
    ):
        return write_all(file, answers)


def _write_json_lines(file: TextIO, answers: Iterable[dict[str, Any]]) -> int:
    count = 0
    for answer in answers:
        file.write(as_json(answer) + "\n")
        count += 1
    return count


def _write_csv(file: TextIO, answers: Iterable[dict[str, Any]]) -> int:
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    count = 0
    for count, answer in enumerate(map(_columns, answers), 1):
        if count == 1:
            writer.writerow(map(_cell, answer))
        writer.writerow(map(_cell, answer.values()))
    return count


def _columns(answer: dict[str, Any]) -> dict[str, Any]:
    """Give each of the `top` labels two columns, and each of all labels' `scores` one."""
    columns: dict[str, Any] = {}
    for name, value in answer.items():
        match name, value:
            case "top", [{"label": _, "score": _}, *_]:  # and not a kept column of that name
                columns |= {f"top{rank}.{key}": guess[key] for rank, guess in enumerate(value, 1) for key in guess}
            case "scores", dict():
                columns |= {f"scores.{label}": score for label, score in value.items()}
            case _:
                columns[name] = value
    return columns


def _cell(value: Any) -> Any:
    if value is None or isinstance(value, int | float):
        return value
    text = as_json(value, ensure_ascii=False) if isinstance(value, list | dict) else str(value)
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text
