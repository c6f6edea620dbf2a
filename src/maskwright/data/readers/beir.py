"""Reads a retrieval test in BEIR's layout: corpus.jsonl, queries.jsonl and qrels/test.tsv."""

from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from maskwright.config.schema import ReadingSettings
from maskwright.data.readers import detect, labels, records
from maskwright.errors import InputError

# By query and then by document: how relevant that is, where 0 is not at all.
Judgements = dict[str, dict[str, int]]
_QRELS_NAMES = ("query-id", "corpus-id", "score")


def recognises(folder: Path) -> bool:
    return (folder / "qrels").is_dir() or all((folder / f"{name}.jsonl").is_file() for name in ("corpus", "queries"))


def texts(folder: Path, name: str, options: ReadingSettings) -> Iterator[tuple[str, str]]:
    """Yield the id and the text of each document in the `corpus`, or of each of the `queries`. A title comes first."""
    seen = set()
    for place, _, fields in records.records(detect.inspect(_find(folder, f"{name}.jsonl"), options, "table")):
        identifier = str(fields.get("_id", fields.get("id", ""))).strip()
        if not identifier or identifier in seen:
            problem = f"repeats the _id {identifier!r}" if identifier else "has no _id"
            raise InputError("bad-record", f"{place} {problem}.", "Give every record one of its own.")
        seen.add(identifier)
        title = records.text_of(fields, "title", place) if "title" in fields else ""
        yield identifier, f"{title} {records.text_of(fields, 'text', place)}".strip()


def judgements(folder: Path, options: ReadingSettings) -> Judgements:
    """Return the judgements of the queries that have a relevant document."""
    file = detect.inspect(_find(folder, "qrels/test.tsv"), options, "table", names=_QRELS_NAMES)
    filled = [name for name in file.columns if any(record.fields.get(name) for record in records.records(file))]
    by_name = {name.casefold().replace("_", "-"): name for name in file.columns}
    columns = [by_name[name] for name in _QRELS_NAMES] if by_name.keys() >= {*_QRELS_NAMES} else filled
    if len(columns) != 3:
        message = f"{file.path} has {len(columns)} columns."
        raise InputError("bad-input", message, f"Give three: {', '.join(_QRELS_NAMES)}.")
    found: Judgements = defaultdict(dict)
    for place, _, fields in records.records(file):
        query, document, score = ("" if fields.get(name) is None else str(fields[name]).strip() for name in columns)
        if not (query and document):
            raise InputError("bad-record", f"{place} lacks a query's or a document's id.", "Mend or remove that row.")
        grade = labels.as_number(score)
        if grade is None or not grade.is_integer() or abs(grade) > 1000:
            message = f"{place} has the score {score!r}."
            raise InputError("bad-record", message, "Give whole numbers, such as 0, 1 and 2.")
        found[query][document] = int(grade)
    return {query: grades for query, grades in found.items() if max(grades.values()) > 0}


def _find(folder: Path, name: str) -> Path:
    if not (folder / name).is_file():
        fix = "A BEIR folder has corpus.jsonl, queries.jsonl and qrels/test.tsv."
        raise InputError("missing-input", f"{folder / name} does not exist.", fix)
    return folder / name
