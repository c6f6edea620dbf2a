"""spaCy's data as JSON: pairs of a text and its annotations, records with `cats`, and what `Doc.to_json` gives."""

from collections.abc import Iterator
from typing import Any

from maskwright.data.readers import labels, records
from maskwright.data.readers.exports.annotation import Annotation, without
from maskwright.data.readers.input_file import InputFile, Record
from maskwright.data.readers.tables import Tally
from maskwright.errors import InputError

NAME = "spaCy"
BINARY_FIX = (
    "With spaCy, write json.dumps(doc.to_json()) on a line for each doc in "
    "DocBin().from_disk(PATH).get_docs(spacy.blank('xx').vocab)."
)
_CATEGORY = "cats."


def recognises(file: InputFile, sample: list[dict[str, Any]]) -> bool:
    if file.table:
        return False
    rows = [_unpaired(fields) for fields in sample]
    names = {name for fields in rows for name in fields}
    values = [value for fields in rows for value in _categories(fields).values()]
    is_evident = values or "ents" in names or has_pairs(file, sample)
    # Other numbers are a model's scores, and such a file is a table like any other.
    return "text" in names and bool(is_evident) and None not in map(labels.as_flag, values)


def has_pairs(file: InputFile, sample: list[dict[str, Any]]) -> bool:
    names = {name for fields in sample if (unpaired := _unpaired(fields)) is not fields for name in unpaired}
    return not file.table and any(name.partition(".")[0] in ("entities", "cats", "spans") for name in names)


def annotations(file: InputFile) -> Iterator[Annotation]:
    rows = [row._replace(fields=_unpaired(row.fields)) for row in records.records(file)]
    names = {name for row in rows for name in _categories(row.fields)}
    nulls = Tally()
    for row in rows:
        if nulls.add(row.fields == {"text": None}, row.place):
            continue
        spans = (name for name in row.fields if name in ("entities", "ents") or name.startswith("spans."))
        answers = {name: row.fields[name] for name in spans if row.fields[name] is not None}
        if _categories(row.fields):
            answers["cats"] = _chosen(row, len(names))
        yield Annotation(without(row, *(name for name in row.fields if name.startswith(_CATEGORY))), answers)
    nulls.report(file, "are null, as texts that were skipped are, and are left out", "Annotate or remove them.")


def _unpaired(fields: dict[str, Any]) -> dict[str, Any]:
    """Return a pair as one record. With a null among them, pairs were not read as rows."""
    if isinstance(fields.get("1"), str) and all(name == "1" or name.startswith("2.") for name in fields):
        return {"text" if name == "1" else name.removeprefix("2."): value for name, value in fields.items()}
    match fields.get("text"):
        case [str(text), dict(annotated)]:
            return {"text": text, **records.flattened(annotated, "A pair")}
    return fields


def _categories(fields: dict[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in fields.items() if name.startswith(_CATEGORY) and value is not None}
    return {name.removeprefix(_CATEGORY): value for name, value in given.items()}


def _chosen(row: Record, count: int) -> list[str]:
    chosen = []
    for name, value in _categories(row.fields).items():
        if (is_set := labels.as_flag(value)) is None:
            message = f"{row.place} has {value!r} for the category {name!r}, which is neither 0 nor 1."
            raise InputError("bad-record", message, "Mend that record.")
        if is_set or count == 1:
            chosen.append(name if is_set else f"not {name}")
    return chosen
