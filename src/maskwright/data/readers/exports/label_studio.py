"""Label Studio's exports: JSON, with a record for each task; and JSON-MIN and CSV, with one for each annotation."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from maskwright.data.readers import records
from maskwright.data.readers.exports.annotation import NO_CHOICE, Annotation, without
from maskwright.data.readers.input_file import InputFile, Record
from maskwright.errors import InputError

NAME = "Label Studio"
_BOOKKEEPING = ("annotator", "annotation_id", "created_at", "updated_at", "lead_time", "agreement", "history")
# What a result holds, by the kind of its control.
_VALUES = ("labels", "choices", "rating", "number", "taxonomy")
_ADDRESS = re.compile(r"(\w+://|/data/)\S+\.txt(\?\S*)?")


def recognises(file: InputFile, sample: list[dict[str, Any]]) -> bool:
    return has_rows(file) or has_tasks(file, sample)


def has_rows(file: InputFile) -> bool:
    """Say whether this is JSON-MIN or CSV, in which a single choice looks like any other column."""
    return {"id", "annotator", "annotation_id", "created_at"} <= {*file.columns}


def has_tasks(file: InputFile, sample: list[dict[str, Any]]) -> bool:
    """Say whether this is the full JSON export."""
    names = {*file.columns}
    if not any(name.startswith("data.") for name in names) or names.isdisjoint(("annotations", "completions")):
        return False
    given = [_given(fields) for fields in sample]
    return all(
        isinstance(each, list) and all(isinstance(one, dict) and "result" in one for one in each) for each in given
    )


def annotations(file: InputFile) -> Iterator[Annotation]:
    found = list(_of_rows(file) if has_rows(file) else _of_tasks(file))
    if found and all(_ADDRESS.fullmatch(str(each.record.fields.get("text"))) for each, _ in found):
        message = f"The tasks in {file.path} have the addresses of their texts, and not the texts."
        raise InputError("text-column", message, "Put each text in place of its address.")
    # A control that was left untouched is absent from a submitted annotation.
    untouched = dict.fromkeys((name for each, _ in found for name in each.answers), NO_CHOICE)
    for each, is_submitted in found:
        yield each._replace(answers=untouched | each.answers if is_submitted else {})


def _given(fields: dict[str, Any]) -> Any:
    return fields.get("annotations") or fields.get("completions") or []


def _of_tasks(file: InputFile) -> Iterator[tuple[Annotation, bool]]:
    for place, line, fields in records.records(file):
        data = {name.removeprefix("data."): value for name, value in fields.items() if name.startswith("data.")}
        record = without(Record(place, line, {"id": fields.get("id")} | data))
        submitted = [each for each in _given(fields) if not (each.get("was_cancelled") or each.get("skipped"))]
        if not submitted:
            yield Annotation(record, {}), False
        for each in sorted(submitted, key=_time):
            answers: dict[str, list[Any]] = defaultdict(list)
            for result in each["result"] or []:
                if members := _members(result.get("value") or {}):
                    answers[result["from_name"]] += members
            yield Annotation(record, dict(answers), place, bool(each.get("ground_truth"))), True


def _of_rows(file: InputFile) -> Iterator[tuple[Annotation, bool]]:
    """A control is known by its cells. One with a single choice in every row stays a column like any other."""
    rows = [(record, _controls(record.fields)) for record in records.records(file)]
    names = {name for _, controls in rows for name in controls}
    tasks = defaultdict(list)
    for record, controls in rows:
        tasks[record.fields.get("id") or record.place].append((record, controls))
    for task, given in tasks.items():
        for record, controls in sorted(given, key=lambda row: _time(row[0].fields)):
            fields = record.fields
            single = {name: [cell] for name in names if isinstance(cell := fields.get(name), str) and cell.strip()}
            rest = without(record, *names, *_BOOKKEEPING)
            is_submitted = fields.get("annotation_id") not in (None, "")
            if not is_submitted:
                rest.fields.update({name: None for name, cell in rest.fields.items() if cell == ""})
            yield Annotation(rest, single | controls, task), is_submitted


def _time(annotation: dict[str, Any]) -> str:
    return str(annotation.get("updated_at") or annotation.get("created_at") or "")


def _controls(fields: dict[str, Any]) -> dict[str, list[Any]]:
    found = {}
    for name, cell in fields.items():
        if name.endswith(".choices") and isinstance(cell, list):
            name, cell = name.removesuffix(".choices"), {"choices": cell}
        elif isinstance(cell, str) and cell.lstrip("[ \n").startswith("{"):
            with suppress(ValueError, RecursionError):
                cell = json.loads(cell)
        values = [each for each in (cell if isinstance(cell, list) else [cell]) if isinstance(each, dict)]
        if name not in _BOOKKEEPING and any(key in value for value in values for key in _VALUES):
            found[name] = [member for value in values for member in _members(value)]
    return found


def _members(value: dict[str, Any]) -> list[Any]:
    """Return a result's spans or classes. What is said about one region is no class of the whole text."""
    if "start" in value:
        span = {key: value[key] for key in ("start", "end", "text") if value.get(key) is not None}
        return [span | {"label": label} for label in value.get("labels") or []]
    numbers = [str(value[key]) for key in ("rating", "number") if value.get(key) is not None]
    return [*map(str, value.get("choices") or []), *map(" > ".join, value.get("taxonomy") or []), *numbers]
