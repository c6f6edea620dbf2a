"""doccano's exports. They hold every text, and do not tell one that nobody has seen from one without labels."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from maskwright.data.readers import columns, records
from maskwright.data.readers.exports.annotation import NO_CHOICE, Annotation, are_spans, without
from maskwright.data.readers.input_file import InputFile, Record
from maskwright.data.readers.tables import Tally

NAME = "doccano"
_QUESTIONS = ("label", "entities", "cats")
# In CSV. A label such as C# ends in the same mark.
_JOINT = re.compile(r"(?<=\S)#(?=[^#\s])")


def recognises(file: InputFile, sample: list[dict[str, Any]]) -> bool:
    names = {*file.columns}
    if file.table:
        # In another letter case, these names may as well be those of someone's own spreadsheet.
        label = columns.first_named(file.columns, ["label"]) or ""
        has_joints = any(_JOINT.search(fields.get(label) or "") for fields in sample)
        has_names = {"id", "text", "label", "comments"} <= {*map(str.casefold, names)}
        return has_names and ({"id", "Comments"} <= names or has_joints)
    if "id" not in names or names.isdisjoint(("text", "data")):
        return False
    lists = {name for name in names if all(isinstance(fields.get(name), list) for fields in sample)}
    if "annotations" in lists:
        marks = [mark for fields in sample for mark in fields["annotations"]]
        return bool(marks) and all(isinstance(mark, dict) and {"label", "user"} <= {*mark} for mark in marks)
    if "Comments" in lists or lists == {"entities", "cats"}:
        return not lists.isdisjoint(_QUESTIONS)
    return lists == {"label"} and all(isinstance(label, str) for fields in sample for label in fields["label"])


def annotations(file: InputFile) -> Iterator[Annotation]:
    own = [name for name in file.columns if name.casefold() in (*_QUESTIONS, "comments")]
    empty = Tally()
    has_spans = False
    for record in records.records(file):
        found = list(_by_user(record)) or [Annotation(without(record, *own), _answers(file, record))]
        answers = [answer for each in found for answer in each.answers.values()]
        has_spans = has_spans or any(map(are_spans, answers))
        empty.add(not any(answers), record.place)
        yield from found
    if has_spans:
        fix = "If nobody has looked at them, export only the approved documents."
        empty.report(file, "have no entity marked, and are read as texts without any", fix)


def _answers(file: InputFile, record: Record) -> dict[str, Any]:
    if file.table:
        name = str(columns.first_named(file.columns, ["label"]))
        cell = (record.fields[name] or "").strip()
        return {name: _JOINT.split(cell) if _JOINT.search(cell) else cell}
    given = {name: record.fields.get(name) for name in (*_QUESTIONS, "annotations")}
    return {name: answer or NO_CHOICE for name, answer in given.items() if isinstance(answer, list)}


def _by_user(record: Record) -> Iterator[Annotation]:
    """Read the oldest layout, in which one list holds everyone's marks, and labels are numbers."""
    marks = defaultdict(list)
    for mark in record.fields.get("annotations") or []:
        label = str(mark["label"])
        is_span = "start_offset" in mark
        marks[mark["user"]].append([mark["start_offset"], mark["end_offset"], label] if is_span else label)
    for answer in marks.values():
        yield Annotation(without(record), {"annotations": answer}, record.place)
