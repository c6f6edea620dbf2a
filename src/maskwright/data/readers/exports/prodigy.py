"""What Prodigy's `db-out` writes: each task as it was shown, with the `answer` that it got."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from maskwright.data.readers import records
from maskwright.data.readers.exports.annotation import NO_CHOICE, Annotation, without
from maskwright.data.readers.input_file import InputFile, Record
from maskwright.data.readers.tables import Tally
from maskwright.errors import InputError

NAME = "Prodigy"
_ANSWERS = ("accept", "reject", "ignore")
# In these interfaces, spans only highlight what a pattern matched.
_OF_CLASSES = ("classification", "choice")
_OF_SPANS = ("ner_manual", "spans_manual", "pos_manual")
# These ask about one span, and say nothing about the rest of the text.
_OF_ONE_SPAN = ("ner", "spans", "pos")


def recognises(file: InputFile, sample: list[dict[str, Any]]) -> bool:
    names = {*file.columns}
    if file.table or not {"text", "answer"} <= names or names.isdisjoint(("spans", "accept", "label", "tokens")):
        return False
    return all(fields.get("answer") in (*_ANSWERS, None) for fields in sample)


def annotations(file: InputFile) -> Iterator[Annotation]:
    rows = list(records.records(file))
    labels = {label for row in rows if (label := _asked_label(row.fields))}
    verdicts: dict[Any, dict[str, bool]] = defaultdict(dict)
    for _, _, fields in rows:
        if len(labels) > 1 and (label := _asked_label(fields)):
            verdicts[fields.get("text")][label] = fields["answer"] == "accept"
    partial = Tally()
    for row in rows:
        fields = row.fields
        # Several people's answers come with their names.
        task = fields.get("text") if fields.get("_annotator_id") or fields.get("_session_id") else None
        is_partial = partial.add(fields.get("_view_id") in _OF_ONE_SPAN, row.place)
        answers = _accepted(row) if fields.get("answer") == "accept" and not is_partial else {}
        if (label := _asked_label(fields)) and len(labels) == 1:
            answers["label"] = [label if fields["answer"] == "accept" else f"not {label}"]
        elif label:
            task = fields.get("text")
            accepted = [name for name, is_right in verdicts[task].items() if is_right]
            if accepted or len(verdicts[task]) == len(labels):
                answers["label"] = accepted
        yield Annotation(without(row, "label"), answers, task, fields.get("_view_id") == "review")
    fix = "Annotate whole texts, with ner.manual or ner.correct; ner.silver-to-gold starts from these answers."
    if partial.count == partial.total:
        raise InputError("label-column", f"Each row of {file.path} judges one span, and leaves its text open.", fix)
    partial.report(file, "judge one span, and leave the rest of their text open", fix)


def _asked_label(fields: dict[str, Any]) -> str | None:
    """Return the label that a row says yes or no to, if it does."""
    view = fields.get("_view_id") or ("ner_manual" if fields.get("tokens") else None)  # old versions name none
    is_other = view in (*_OF_SPANS, *_OF_ONE_SPAN) or fields.get("options") is not None
    is_answered = fields.get("answer") in ("accept", "reject") and fields.get("label") not in (None, "")
    return str(fields["label"]) if is_answered and not is_other else None


def _accepted(row: Record) -> dict[str, Any]:
    fields = row.fields
    answers: dict[str, Any] = {}
    if fields.get("options") is not None or fields.get("accept") is not None:
        answers["accept"] = list(map(str, fields.get("accept") or [])) or NO_CHOICE
    is_of_classes = fields.get("_view_id") in _OF_CLASSES or _asked_label(fields) or answers
    if fields.get("_view_id") == "blocks" or not is_of_classes:
        answers["spans"] = [
            {key: span[key] for key in ("start", "end", "label", "text") if span.get(key) is not None}
            for span in fields.get("spans") or []
            if span.get("answer") not in ("reject", "ignore")
        ]
    return answers
