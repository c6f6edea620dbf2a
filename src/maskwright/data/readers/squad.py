"""Reads questions from SQuAD's JSON (1.1 and 2.0), or flattened to one a record as `datasets` has them."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from maskwright.data.readers import format_of, records
from maskwright.data.readers.open import head_text
from maskwright.errors import InputError


@dataclass(frozen=True)
class Question:
    id: str
    question: str
    context: str
    # Empty if it has no answer. `start` is where the first one stands in the context.
    answers: list[str]
    start: int


def recognises(path: Path, encoding: str | None) -> bool:
    """Return whether the file starts like SQuAD data."""
    if format_of(path, None, encoding) != "jsonl":
        return False
    head = head_text(path, encoding, 100_000)
    return '"qas"' in head or all(f'"{name}"' in head for name in ("question", "context", "answers"))


def read(path: Path, encoding: str | None, labelled: bool) -> list[Question]:
    """Return the file's questions, checking that each first answer stands where the file says."""
    questions: list[Question] = []
    try:
        for place, entry in _entries(path, encoding):
            texts = _of_answers(entry, "text", labelled)
            starts = _of_answers(entry, "answer_start", labelled)
            context = entry["context"]
            start = int(starts[0]) if texts else 0
            if texts and not context.startswith(texts[0], start):
                message = (
                    f"{path}, {place}: the answer {texts[0]!r} does not stand at character {start} of its passage."
                )
                raise InputError("bad-record", message, "Correct its answer_start.")
            question_id = str(entry.get("id", len(questions)))
            questions.append(Question(question_id, entry["question"].strip(), context, texts, start))
    except (KeyError, IndexError, TypeError, ValueError, AttributeError) as error:
        message = f"{path} is not in SQuAD's layout at question {len(questions) + 1}: {error} is missing or wrong."
        raise InputError("bad-record", message, "Give each question `question`, `context` and `answers`.") from None
    return questions


def _of_answers(entry: dict[str, Any], name: str, labelled: bool) -> list[Any]:
    """Return one field of each answer. `answers` is a list of objects, or an object of lists.

    Leaving `answers` out is an error: it does not mean that the question has no answer.
    """
    if entry.get("is_impossible") or not labelled:
        return []
    if f"answers.{name}" in entry:
        return list(entry[f"answers.{name}"] or [])
    return [answer[name] for answer in entry["answers"] or []]


def _entries(path: Path, encoding: str | None) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yield each question's place in the file, and its fields with the context among them."""
    kind = format_of(path, None, encoding)
    if kind != "jsonl" or '"qas"' not in head_text(path, encoding, 100_000):
        read_records = records.TABLES.get(kind, records.TABLES["jsonl"])
        yield from read_records(path, encoding)
        return
    for article in records.read_json(path, encoding)["data"]:
        for paragraph in article["paragraphs"]:
            for entry in paragraph["qas"]:
                yield f"question {entry.get('id')}", entry | {"context": paragraph["context"]}
