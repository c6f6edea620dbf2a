"""Reads any format with named fields (JSON Lines, CSV, Parquet, Arrow) as records, and a record's field as text."""

import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

from maskwright.data.readers import arrow_records, delimited, json_records
from maskwright.data.readers.column_kinds import as_text
from maskwright.data.readers.input_file import InputFile, Record
from maskwright.data.readers.open import MAX_RECORD, too_large
from maskwright.data.readers.stream import Item, ReaderContext, document
from maskwright.errors import InputError

# These bound the sample's memory. Both are guesses.
_SAMPLE_RECORDS = 200
_SAMPLE_CHARACTERS = 4_000_000
_SURROGATE = re.compile("[\ud800-\udfff]")


def records(file: InputFile) -> Iterator[Record]:
    if file.format == "jsonl":
        return json_records.records(file)
    if file.format in ("parquet", "arrow"):
        return arrow_records.records(file)
    return delimited.records(file)


def read(file: InputFile, context: ReaderContext) -> Iterator[Item]:
    """Yield each record's text as one document."""
    for place, _, fields in records(file):
        text = text_of(fields, file.text_column, place)
        if text.strip():
            yield from document(text)
        else:
            context.skipped[f"a record whose {file.text_column!r} is empty"] += 1


def first_records(file: InputFile) -> list[dict[str, Any]]:
    """Return the fields of the first records, from which columns are chosen."""
    sample = []
    characters = 0
    for record in islice(records(file), _SAMPLE_RECORDS):
        sample.append(record.fields)
        characters += sum(len(value) for value in record.fields.values() if isinstance(value, str))
        if characters > _SAMPLE_CHARACTERS:
            break
    return sample


def text_of(record: dict[str, Any], column: str, place: str) -> str:
    """Return a record's field as text, or raise an error that names the record's `place`."""
    if column not in record:
        message = f"{place} has no field {column!r}, only {', '.join(list(record)[:10]) or 'an empty record'}."
        raise InputError("text-column", message, "Mend that record, or choose another field with --text-column.")
    value = record[column]
    text = "" if value is None else as_text(value)
    if text is None:
        if not isinstance(value, int | float):
            message = f"{place}: {column!r} holds a {type(value).__name__}, not text."
            raise InputError("text-column", message, "Mend that record, or choose another field with --text-column.")
        text = "" if value != value else str(value)  # pandas writes NaN for no text
    if len(text) > MAX_RECORD:
        raise too_large(place)
    if not text.isascii() and _SURROGATE.search(text):
        message = f"{place} holds half a character (a lone surrogate), as when an emoji is cut in two."
        raise InputError("encoding", message, "Remove or complete the \\ud800 to \\udfff escape there.")
    return text
