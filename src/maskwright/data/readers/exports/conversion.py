"""Finds the tool that a table is from, and makes of its annotations one record a text, with one kind of answer."""

import json
from collections import Counter, defaultdict
from collections.abc import Collection, Hashable, Iterator
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

from maskwright.data.readers import columns
from maskwright.data.readers.exports import doccano, label_studio, prodigy, spacy
from maskwright.data.readers.exports.annotation import Annotation, are_spans
from maskwright.data.readers.input_file import LABELLED, InputFile, Record, Use
from maskwright.data.readers.tables import Tally
from maskwright.errors import InputError

# Each has a `NAME`, `recognises(file, sample)` and `annotations(file)`.
_TOOLS = (label_studio, prodigy, doccano, spacy)
# The column that the answers get, by whether they are spans, unless the user names it as the tool does.
_COLUMN = {True: "entities", False: "label"}


def converted(file: InputFile, sample: list[dict[str, Any]], use: Use, names: Collection[str]) -> InputFile | None:
    """Return the file as ordinary records; or None if it is no export, or is to be read as it is stored."""
    is_labelled = use in LABELLED
    # In the other layouts, the texts can be read where they stand.
    if not (is_labelled or label_studio.has_tasks(file, sample) or spacy.has_pairs(file, sample)):
        return None
    if not (tool := next((tool for tool in _TOOLS if tool.recognises(file, sample)), None)):
        return None
    export = replace(file, findings={})
    found = _annotations(tool, export)
    # For each question that has an answer, whether those are spans.
    questions = {name: are_spans(answer) for each in found for name, answer in each.answers.items() if answer}
    # A column that is named, and would be lost, asks for the plain table.
    others = {name.casefold() for each in found for name in each.record.fields}
    named = {name.casefold() for each in names for name in (each, *columns.listed_columns(each))}
    if (named & {*map(str.casefold, file.columns)}) - others - {*map(str.casefold, questions), *_COLUMN.values()}:
        return None
    if not is_labelled:
        tasks = {each.task or each.record.place: each for each in found}
        rows = [each.record._replace(fields=each.record.fields | each.answers) for each in tasks.values()]
        return _with_rows(file, rows, f"the texts of an export of {tool.NAME}")
    question = _question(questions, found, use, named, file)
    if not question:
        if use == "conll" or not (_other_labels(found) & named or label_studio.has_rows(file)):
            kind = {"table": "classes", "conll": "entities"}.get(use, "classes or entities")
            message = f"{file.path} is an export of {tool.NAME}, but no text in it is annotated with {kind}."
            fix = "Drop --task." if questions else "Annotate some. Predictions and skipped texts do not count."
            raise InputError("label-column", message, fix)
        return _with_rows(export, list(_records(found, None, "", False, export)), f"an export of {tool.NAME}")
    of_spans = questions[question]
    column = question if question.casefold() in named else _COLUMN[of_spans]
    remark = f"an export of {tool.NAME}, with the {'entities' if of_spans else 'classes'} of {question!r}"
    rows = list(_records(found, question, column, of_spans, export))
    return _with_rows(export, rows, f"{remark} (--label-column)")


def _annotations(tool: ModuleType, file: InputFile) -> list[Annotation]:
    found: list[Annotation] = []
    try:
        found.extend(tool.annotations(file))
    except (KeyError, TypeError, AttributeError) as error:
        message = f"{file.path} starts as an export of {tool.NAME}, but has a record of another shape ({error!r})."
        raise InputError("bad-record", message, "Export it again.") from None
    return found


def _with_rows(file: InputFile, rows: list[Record], remark: str) -> InputFile:
    return replace(file, table=None, converted=partial(iter, rows)).with_remark(remark)


def _other_labels(found: list[Annotation]) -> set[str]:
    """Return the columns beside the answers that could hold labels."""
    rows = list({each.task or each.record.place: each.record.fields for each in found}.values())
    sample = rows[:: len(rows) // 1000 + 1]
    described = {name.casefold(): column for name, column in columns.described(sample).items()}
    possible = {name for name, each in described.items() if each.kind in ("classes", "numbers") or each.is_label_like}
    return possible - {*columns.TEXT_NAMES, "id"}


def _question(
    questions: dict[str, bool], found: list[Annotation], use: Use, named: set[str], file: InputFile
) -> str | None:
    """Return the question to learn, or None if the labels are in an ordinary column."""
    fitting = [name for name, of_spans in questions.items() if use == "examples" or of_spans == (use == "conll")]
    if asked := [name for name in fitting if name.casefold() in named]:
        return asked[0]
    if named.isdisjoint(_COLUMN.values()) and named & _other_labels(found):
        return None
    if len(fitting) > 1:
        raise columns.unclear(file.path, "label", fitting)
    return next(iter(fitting), None)


def _records(
    found: list[Annotation], question: str | None, column: str, of_spans: bool, file: InputFile
) -> Iterator[Record]:
    """Yield each text with its final answer, or else its commonest, or else its latest; or with None."""

    def key(each: Annotation) -> Hashable:
        answer = each.answers[question] if question else list(each.record.fields.items())
        members = answer if isinstance(answer, list) else [answer] * bool(answer)
        return frozenset(json.dumps(member, sort_keys=True, default=str) for member in members)

    tasks = defaultdict(list)
    for number, each in enumerate(found):
        tasks[(number,) if each.task is None else each.task].append(each)
    disputed = Tally()
    for given in tasks.values():
        answered = [each for each in given if not question or question in each.answers]
        answered = [each for each in answered if each.is_final] or answered
        votes = Counter(map(key, answered)) if len(answered) > 1 else Counter()
        best = max(reversed(answered), key=lambda each: votes[key(each)]) if votes else (answered or given)[0]
        disputed.add(len(votes) > 1, best.record.place)
        answer = best.answers.get(question or "")
        answer = [] if of_spans and answer is not None and not answer else answer
        yield best.record._replace(fields=best.record.fields | {column: answer}) if question else best.record
    problem = "have annotations that disagree, of which the commonest is taken, or else the latest"
    disputed.report(file, problem, "Settle them in the tool, and export again.")
