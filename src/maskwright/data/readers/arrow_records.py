"""Reads records from Parquet and Arrow, with the class names that `datasets` stores beside them."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from maskwright.data.readers.input_file import ClassName, InputFile, Record
from maskwright.data.readers.open import COMPRESSED, open_bytes
from maskwright.errors import InputError, first_line

_BATCH_ROWS = 256
# Such columns are never text or labels, and Python's own types cannot hold all of their values.
_TIMES = re.compile(r"(timestamp|duration|time32|time64|date32|date64)\[")


def records(file: InputFile) -> Iterator[Record]:
    for path in file.parts or [file.path]:
        yield from _file_records(path)


def _file_records(path: Path) -> Iterator[Record]:
    import pyarrow

    number = 0
    try:
        with _opened(path) as (schema, batches):
            class_names = _class_names(schema.metadata or {})
            for batch in batches:
                table = _plain_columns(pyarrow.Table.from_batches([batch]))
                for start in range(0, len(table), _BATCH_ROWS):
                    for fields in table.slice(start, _BATCH_ROWS).to_pylist():
                        number += 1
                        for column, names in class_names.items():
                            fields[column] = _named(fields.get(column), names)
                        yield Record(f"{path}, row {number}", None, fields)
    except (pyarrow.ArrowException, OSError, ValueError) as error:
        message = f"Cannot read {path} as Parquet or Arrow after {number} rows: {first_line(error)}."
        raise InputError("bad-input", message, "If it is damaged or cut short, copy it again.") from None


def _plain_columns(table: Any) -> Any:
    """Return the table with a column for each nested field, and without dates and times."""
    import pyarrow

    while any(map(pyarrow.types.is_struct, table.schema.types)):
        table = table.flatten()
    return table.select([index for index, kind in enumerate(table.schema.types) if not _TIMES.search(str(kind))])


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
