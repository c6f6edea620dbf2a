"""Reads questions from SQuAD's JSON (1.1 and 2.0), or flattened to one a record as `datasets` has them."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from maskwright.data.readers.input_file import InputFile, Record
from maskwright.data.readers.records import records
from maskwright.errors import InputError


@dataclass(frozen=True)
class Question:
    id: str
    question: str
    context: str
    # Empty if it has no answer. `start` is where the first one stands in the context.
    answers: list[str]
    start: int
    line: int | None = None


def recognises(file: InputFile) -> bool:
    """Return whether the file has SQuAD's fields."""
    fields = {name.partition(".")[0] for name in file.columns}
    is_nested = "paragraphs" in fields and file.format == "jsonl" and file.json.is_one_value
    return is_nested or (not file.table and {"question", "context", "answers"} <= fields)


def read(file: InputFile, labelled: bool) -> Iterator[Question]:
    """Yield the file's questions, checking that each first answer stands where the file says."""
    number = 0
    try:
        for place, line, entry in entries(file):
            texts = _of_answers(entry, "text", labelled)
            starts = _of_answers(entry, "answer_start", labelled)
            context = entry["context"]
            start = int(starts[0]) if texts else 0
            if texts and not context.startswith(texts[0], start):
                message = f"{place}: the answer {texts[0]!r} does not stand at character {start} of its passage."
                raise InputError("bad-record", message, "Correct its answer_start.")
            yield Question(str(entry.get("id", number)), entry["question"].strip(), context, texts, start, line)
            number += 1
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        message = f"{file.path} is not in SQuAD's layout at question {number + 1}: {error} is missing or wrong."
        raise InputError("bad-record", message, "Give each question `question`, `context` and `answers`.") from None


def _of_answers(entry: dict[str, Any], name: str, labelled: bool) -> list[Any]:
    """Return one field of each answer. `answers` is a list of objects, or an object of lists.

    Leaving `answers` out is an error: it does not mean that the question has no answer.
    """
    if entry.get("is_impossible") or not labelled:
        return []
    if f"answers.{name}" in entry:
        return list(entry[f"answers.{name}"] or [])
    return [answer[name] for answer in entry["answers"] or []]


def entries(file: InputFile) -> Iterator[Record]:
    """Yield a record for each question, with its context among the fields."""
    for record in records(file):
        if "paragraphs" not in record.fields:
            yield record
            continue
        for paragraph in record.fields["paragraphs"]:
            for entry in paragraph["qas"]:
                place = f"{file.path}, question {entry.get('id')}"
                yield Record(place, None, entry | {"context": paragraph["context"]})
