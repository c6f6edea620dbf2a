"""Reads formats with named fields (JSON Lines, CSV, Parquet, Arrow), and finds the field that holds the text."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any

from maskwright.data.readers import delimited
from maskwright.data.readers.open import COMPRESSED, MAX_RECORD, head_text, open_bytes, record_lines, too_large
from maskwright.data.readers.stream import Item, ReaderContext, document
from maskwright.errors import InputError, first_line, nearest

# These bound recursion and memory. All are guesses.
MAX_NESTING = 100
_SAMPLE_RECORDS = 200
_SAMPLE_CHARACTERS = 4_000_000
_ARROW_BATCH_ROWS = 256
# The place of a record in its file ("line 7"), and its fields; nested names are joined with dots.
Record = tuple[str, dict[str, Any]]
_TEXT_NAMES = ("text", "content", "body", "document", "article", "sentence", "paragraph", "raw_content")
_SURROGATE = re.compile("[\ud800-\udfff]")


def reader(name: str) -> Callable[[Path, ReaderContext], Iterator[Item]]:
    """Return the reader for a format in `TABLES`. Each record's text is one document."""
    return lambda path, context: _read(path, TABLES[name](path, context.options.encoding), context)


def _read(path: Path, records: Iterator[Record], context: ReaderContext) -> Iterator[Item]:
    sample = _take_sample(records)
    if not sample:
        return
    fields = [record for _, record in sample]
    if context.options.text_column:
        column = named_column(context.options.text_column, columns_of(fields), path, "--text-column")
    else:
        column = _evident_column(fields, path)
        context.remarks[f"text from the field {column!r} (--text-column)"] += 1
    for place, record in chain(sample, records):
        text = text_of(record, column, f"{path}, {place}")
        if text.strip():
            yield from document(text)
        else:
            context.skipped[f"a record whose {column!r} is empty"] += 1


def columns_of(records: Sequence[dict[str, Any]]) -> list[str]:
    """Return the names of all fields, in order of first appearance."""
    return list(dict.fromkeys(name for record in records for name in record))


def named_column(name: str, columns: list[str], path: Path, option: str) -> str:
    """Return the column that the user named with `option`, ignoring case unless one matches exactly."""
    matches = [column for column in columns if column.casefold() == name.strip().casefold()]
    if matches:
        return name if name in matches else matches[0]
    message = f"{path} has no column {name!r} ({option}); it has {', '.join(columns[:20])}."
    raise InputError("text-column", message, nearest(name, columns))


def text_of(record: dict[str, Any], column: str, place: str) -> str:
    """Return a record's field as text, or raise an error that names the record's `place`."""
    if column not in record:
        message = f"{place} has no field {column!r}, only {', '.join(list(record)[:10]) or 'an empty record'}."
        raise InputError("text-column", message, "Mend that record, or choose another field with --text-column.")
    value = record[column]
    text = "" if value is None else _as_text(value)
    if text is None:
        if not isinstance(value, int | float):
            message = f"{place}: {column!r} holds a {type(value).__name__}, not text."
            raise InputError("text-column", message, "Mend that record, or choose another field with --text-column.")
        text = str(value)
    if len(text) > MAX_RECORD:
        raise too_large(place)
    if not text.isascii() and _SURROGATE.search(text):
        message = f"{place} holds half a character (a lone surrogate), as when an emoji is cut in two."
        raise InputError("encoding", message, "Remove or complete the \\ud800 to \\udfff escape there.")
    return text


def _as_text(value: Any) -> str | None:
    """Return a string, bytes or a list of strings as one string, and anything else as None."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n".join(value)
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return value if isinstance(value, str) else None


def _take_sample(records: Iterator[Record]) -> list[Record]:
    """Consume and return the first records, from which the text column is chosen."""
    sample = []
    characters = 0
    for place, fields in islice(records, _SAMPLE_RECORDS):
        sample.append((place, fields))
        characters += sum(len(value) for value in fields.values() if isinstance(value, str))
        if characters > _SAMPLE_CHARACTERS:
            break
    return sample


def prose_lengths(records: Sequence[dict[str, Any]]) -> dict[str, int]:
    """Count the characters of prose in each column, leaving out ASCII without spaces: identifiers, dates and URLs."""
    lengths = dict.fromkeys(columns_of(records), 0)
    for record in records:
        for name, value in record.items():
            text = (_as_text(value) or "").strip()
            if (" " in text or not text.isascii()) and any(map(str.isalpha, text)):
                lengths[name] += len(text)
    return lengths


def _evident_column(records: list[dict[str, Any]], path: Path) -> str:
    """Return the column that holds the text: one with a usual name, or else the only one with much prose.

    The shares of the longest column that count as much, a half and a quarter, are guesses.
    """
    lengths = prose_lengths(records)
    longest = max(lengths.values(), default=0)
    for usual in _TEXT_NAMES:
        for column, length in lengths.items():
            if column.casefold() == usual and (usual == "text" or length >= longest / 2):
                return column
    candidates = [column for column, length in lengths.items() if length >= longest / 4]
    if len(candidates) == 1:
        return candidates[0]
    if not candidates:
        raise InputError("text-column", f"The records of {path} have no fields.", "Give each a `text` field.")
    raise InputError(
        "text-column",
        f"In {path}, the text could be in any of: {', '.join(candidates[:20])}.",
        f"Choose one, as in --text-column {candidates[0]}.",
    )


def _json_records(path: Path, encoding: str | None) -> Iterator[Record]:
    """Yield the records of JSON Lines, or of a file that is one JSON value."""
    opening = head_text(path, encoding).lstrip().partition("\n")[0].strip()
    if opening.startswith("[") or opening == "{" or _wraps_records(path, encoding):
        for number, value in enumerate(_unwrap(read_json(path, encoding)), 1):
            yield f"record {number}", _fields(value, f"{path}, record {number}")
        return
    for number, line in enumerate(record_lines(path, encoding), 1):
        if line.strip():
            value = _parse(line.rstrip(), path, number)
            yield f"line {number}", _fields(value, f"{path}, line {number}")


def _unwrap(whole: list[Any] | dict[str, Any]) -> list[Any]:
    """Return the records in a JSON value: an array, an object's only array of objects, or else the object itself."""
    if isinstance(whole, list):
        return whole
    arrays = [value for value in whole.values() if isinstance(value, list) and value]
    if len(arrays) == 1 and isinstance(arrays[0][0], dict):
        return arrays[0]
    return [whole]


def _wraps_records(path: Path, encoding: str | None) -> bool:
    """Return whether the file is one line that starts like `{"data": [{`, and has no text of its own."""
    if not re.match(r'\s*\{\s*"\w+":\s*\[\s*\{', head_text(path, encoding)):
        return False
    lines = list(islice(filter(str.strip, record_lines(path, encoding)), 2))
    if len(lines) != 1:
        return False
    wrapper = _parse(lines[0], path, 1)
    return not any(name in wrapper for name in _TEXT_NAMES)


def read_json(path: Path, encoding: str | None) -> Any:
    """Parse a file that is one JSON value."""
    text = head_text(path, encoding, MAX_RECORD + 1)
    if len(text) > MAX_RECORD:
        raise too_large(f"{path} is a single JSON value, not JSON Lines")
    return _parse(text, path, 1)


def _parse(text: str, path: Path, line: int) -> Any:
    try:
        return json.loads(text, strict=False)
    except RecursionError:
        raise _too_deep(f"{path}, line {line}") from None
    except ValueError as error:
        place = f"{path}, line {line + getattr(error, 'lineno', 1) - 1}"
        fix = "Mend or remove that line. To pretrain on a file that is not JSON, pass --file-format text."
        raise InputError("bad-record", f"{place} is not valid JSON: {getattr(error, 'msg', error)}.", fix) from None


def _fields(value: Any, place: str, prefix: str = "", depth: int = 1) -> dict[str, Any]:
    """Flatten nested objects into one, joining names with dots. Any other value becomes the field "text"."""
    if not isinstance(value, dict):
        return {"text": value}
    if depth > MAX_NESTING:
        raise _too_deep(place)
    flat: dict[str, Any] = {}
    for name, item in value.items():
        if isinstance(item, dict):
            flat |= _fields(item, place, f"{prefix}{name}.", depth + 1)
        else:
            flat[prefix + name] = item
    return flat


def _too_deep(place: str) -> InputError:
    return InputError("record-too-large", f"{place} nests deeper than {MAX_NESTING} levels.", "Flatten that record.")


def _arrow_records(path: Path, _encoding: str | None) -> Iterator[Record]:
    import pyarrow

    number = 0
    try:
        with _arrow_batches(path) as batches:
            for batch in batches:
                for start in range(0, len(batch), _ARROW_BATCH_ROWS):
                    for row in batch.slice(start, _ARROW_BATCH_ROWS).to_pylist():
                        number += 1
                        yield f"row {number}", _fields(row, f"{path}, row {number}")
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        message = f"Cannot read {path} as Parquet or Arrow after {number} rows: {first_line(error)}."
        raise InputError("bad-input", message, "If it is damaged or cut short, copy it again.") from None


@contextmanager
def _arrow_batches(path: Path) -> Iterator[Iterator[Any]]:
    """Open a Parquet file, an Arrow file or an Arrow stream as an iterator of record batches."""
    import pyarrow.ipc
    import pyarrow.parquet

    with open_bytes(path) as stream:
        # These formats are read from the end, which a compressed stream cannot do.
        file = pyarrow.BufferReader(stream.read()) if path.suffix.lower() in COMPRESSED else pyarrow.OSFile(str(path))
    with file:
        magic = file.read(6)
        file.seek(0)
        if magic.startswith(b"PAR1"):
            parquet = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            yield parquet.iter_batches(_ARROW_BATCH_ROWS)
        elif magic == b"ARROW1":
            table = pyarrow.ipc.open_file(file)
            yield (table.get_batch(index) for index in range(table.num_record_batches))
        else:
            yield iter(pyarrow.ipc.open_stream(file))


TABLES: dict[str, Callable[[Path, str | None], Iterator[Record]]] = {
    "jsonl": _json_records,
    "csv": lambda path, encoding: delimited.records(path, encoding, ","),
    "tsv": lambda path, encoding: delimited.records(path, encoding, "\t"),
    "parquet": _arrow_records,
    "arrow": _arrow_records,
}
