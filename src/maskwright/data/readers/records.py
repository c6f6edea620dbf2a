"""Reads any format with named fields (JSON Lines, CSV, Parquet and so on) as records, and a field as text."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain, islice, zip_longest
from pathlib import Path
from typing import Any

from maskwright.data.readers import fasta, workbook
from maskwright.data.readers.input_file import ClassName, InputFile, Record, TableLayout
from maskwright.data.readers.open import COMPRESSED, MAX_RECORD, open_bytes, record_lines, too_large
from maskwright.errors import InputError, first_line

# These bound the sample's memory. Both are guesses.
_SAMPLE_RECORDS = 200
_SAMPLE_CHARACTERS = 4_000_000
_SURROGATE = re.compile("[\ud800-\udfff]")
NUMBER = re.compile(r"[-+−]?(\d+([.,]\d+)*|\.\d+)([eE][-+]?\d+)?")
_QUOTES_FIX = "Mend the quotes, or pass --no-quotes if they are part of the text."
MAX_NESTING = 100
_BATCH_ROWS = 256
# Such columns are never text or labels, and Python's own types cannot hold all of their values.
_TIMES = re.compile(r"(timestamp|duration|time32|time64|date32|date64)\[")


def records(file: InputFile, with_times: bool = False) -> Iterator[Record]:
    """Yield each record that holds anything. Arrow's dates and times are left out, or else given as text."""
    if file.converted:
        return file.converted()
    if file.table:
        return (workbook.records if file.format == "xlsx" else _delimited_records)(file, file.table)
    if file.format == "jsonl":
        return _json_records(file)
    if file.format == "fasta":
        return fasta.records(file)
    return chain.from_iterable(_arrow_records(path, with_times) for path in file.parts or [file.path])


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


def as_text(value: Any) -> str | None:
    """Return a string, bytes or a list of strings as one string, and anything else as None."""
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        return "\n".join(value)
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return value if isinstance(value, str) else None


def delimited_rows(lines: Iterable[str], dialect: dict[str, Any]) -> Iterator[tuple[list[str], int]]:
    """Yield each row, and how many lines have been read by its end."""
    if dialect["delimiter"] == " ":
        for number, line in enumerate(lines, 1):
            yield line.strip().split(maxsplit=1), number
        return
    csv.field_size_limit(MAX_RECORD)
    reader = csv.reader(lines, strict=True, **dialect)
    for row in reader:
        yield row, reader.line_num


def _delimited_records(file: InputFile, layout: TableLayout) -> Iterator[Record]:
    names = layout.names
    lines = islice(record_lines(file.path, file.encoding), layout.skipped_lines, None)
    line = layout.skipped_lines + 1
    try:
        for row, lines_read in delimited_rows(lines, layout.dialect):
            place = f"{file.path}, line {line}"
            last_line = layout.skipped_lines + lines_read
            if last_line > line and swallows_rows(row, layout):
                message = (
                    f"{place} opens a quote that closes on line {last_line}, but the lines between look like rows."
                )
                raise InputError("bad-record", message, f"{_QUOTES_FIX} If they are one text, pass --quotes.")
            # The header comes again where files were joined end to end. A table from a chat ends in a fence.
            is_fence = row == ["```"] and layout.width > 1
            if row != layout.header and any(map(str.strip, row)) and not is_fence:
                yield Record(place, line, dict(zip_longest(names, _cells(row, layout, place))))
            line = last_line + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise too_large(f"{file.path}, line {line}") from None
        message = f"{file.path}, line {line}: a quote is not closed, or not doubled ({error})."
        raise InputError("bad-record", message, _QUOTES_FIX) from None


def _cells(row: list[str], layout: TableLayout, place: str) -> list[str]:
    if layout.width == 1:
        return [layout.dialect["delimiter"].join(row)]
    if any(map(str.strip, row[layout.width :])):
        message = f"{place} has {len(row)} fields where the table has {layout.width}."
        fix = "Quote the field that holds the separator. If this is no such table, pass --delimiter or --file-format."
        raise InputError("bad-record", message, fix)
    return row[: layout.width]


def swallows_rows(row: list[str], layout: TableLayout) -> bool:
    """Say whether a row of several lines is really several rows, which two stray quote marks have joined."""
    delimiter = layout.dialect["delimiter"]
    lines = [line.split(delimiter) for line in delimiter.join(row).split("\n") if line.strip()]
    if not layout.markers or len(lines) < 2 or any(len(cells) < layout.width for cells in lines):
        return False
    text_column = next(index for index, cell in enumerate(row) if "\n" in cell)
    for cells in lines:
        for index, values in layout.markers.items():
            # Texts may hold the delimiter, so the columns after the text are counted from the end.
            cell = cells[index if index < text_column else index - layout.width]
            if not (NUMBER.fullmatch(cell) if values is None else cell in values):
                return False
    return True


def _json_records(file: InputFile) -> Iterator[Record]:
    layout = file.json
    if layout.is_one_value:
        whole = json_value(file.path, file.encoding)
        values = whole if layout.key is None else whole[layout.key]
        numbered: Iterable[tuple[int, Any]] = enumerate(values if isinstance(values, list) else [values], 1)
    else:
        numbered = json_lines(file.path, file.encoding)
    for number, value in numbered:
        place = f"{file.path}, {'record' if layout.is_one_value else 'line'} {number}"
        if layout.has_rows and isinstance(value, list):
            value = {str(column): cell for column, cell in enumerate(value, 1)}
        fields = flattened(value, place) if isinstance(value, dict) else {"text": value}
        yield Record(place, None if layout.is_one_value else number, fields)


def json_lines(path: Path, encoding: str) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(record_lines(path, encoding), 1):
        if line.strip():
            yield number, _parse_json(line.rstrip(), path, number)


def json_value(path: Path, encoding: str) -> Any:
    text = io.StringIO()
    for line in record_lines(path, encoding):
        text.write(line)
        if text.tell() > MAX_RECORD:
            raise too_large(f"{path} is a single JSON value, not JSON Lines")
    return _parse_json(text.getvalue(), path, 1)


def _parse_json(text: str, path: Path, line: int) -> Any:
    try:
        return json.loads(text, strict=False)
    except RecursionError:
        raise _too_deep(f"{path}, line {line}") from None
    except ValueError as error:
        place = f"{path}, line {line + getattr(error, 'lineno', 1) - 1}"
        fix = "Mend or remove that line. To pretrain on a file that is not JSON, pass --file-format text."
        raise InputError("bad-record", f"{place} is not valid JSON: {getattr(error, 'msg', error)}.", fix) from None


def flattened(value: dict[str, Any], place: str, prefix: str = "", depth: int = 1) -> dict[str, Any]:
    """Flatten nested objects into one, joining names with dots."""
    if depth > MAX_NESTING:
        raise _too_deep(place)
    flat: dict[str, Any] = {}
    for name, item in value.items():
        if isinstance(item, dict):
            flat |= flattened(item, place, f"{prefix}{name}.", depth + 1)
        else:
            flat[prefix + name] = item
    return flat


def _too_deep(place: str) -> InputError:
    return InputError("record-too-large", f"{place} nests deeper than {MAX_NESTING} levels.", "Flatten that record.")


def _arrow_records(path: Path, with_times: bool) -> Iterator[Record]:
    """Yield the rows of Parquet or Arrow, with the class names that `datasets` stores beside them."""
    import pyarrow

    number = 0
    try:
        with _opened(path) as (schema, batches):
            class_names = _class_names(schema.metadata or {})
            for batch in batches:
                for fields in _plain_rows(pyarrow.Table.from_batches([batch]), with_times):
                    number += 1
                    fields |= {column: _named(fields.get(column), names) for column, names in class_names.items()}
                    yield Record(f"{path}, row {number}", None, fields)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        message = f"Cannot read {path} as Parquet or Arrow after {number} rows: {first_line(error)}."
        raise InputError("bad-input", message, "If it is damaged or cut short, copy it again.") from None


def _plain_rows(table: Any, with_times: bool) -> Iterator[dict[str, Any]]:
    """Yield a table's rows with a column for each nested field."""
    import pyarrow

    while any(map(pyarrow.types.is_struct, table.schema.types)):
        table = table.flatten()
    if with_times:
        fields = (each.with_type(pyarrow.string()) if _TIMES.match(str(each.type)) else each for each in table.schema)
        table = table.cast(pyarrow.schema(fields))
    table = table.select([index for index, kind in enumerate(table.schema.types) if not _TIMES.search(str(kind))])
    for start in range(0, len(table), _BATCH_ROWS):
        yield from table.slice(start, _BATCH_ROWS).to_pylist()


def _class_names(metadata: dict[bytes, bytes]) -> dict[str, dict[int, ClassName]]:
    """Return the names of the classes in each column that is a `ClassLabel`, or a list of them."""
    features = json.loads(metadata.get(b"huggingface", b"{}")).get("info", {}).get("features") or {}
    found = {}
    for column, feature in features.items():
        member = feature[0] if isinstance(feature, list) else feature.get("feature", feature)
        if isinstance(member, dict) and member.get("_type") == "ClassLabel" and member.get("names"):
            found[column] = {number: ClassName.of(name, number) for number, name in enumerate(member["names"])}
    return found


def _named(value: Any, names: dict[int, ClassName]) -> Any:
    if isinstance(value, list):
        return [_named(item, names) for item in value]
    return float("nan") if value == -1 else names.get(value, value)  # `datasets` writes -1 for no label


@contextmanager
def _opened(path: Path) -> Iterator[tuple[Any, Iterator[Any]]]:
    """Open a Parquet file, an Arrow file or an Arrow stream, as its schema and its record batches."""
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
            yield parquet.schema_arrow, parquet.iter_batches(_BATCH_ROWS)
        elif magic == b"ARROW1":
            table = pyarrow.ipc.open_file(file)
            yield table.schema, (table.get_batch(index) for index in range(table.num_record_batches))
        else:
            batches = pyarrow.ipc.open_stream(file)
            yield batches.schema, iter(batches)
