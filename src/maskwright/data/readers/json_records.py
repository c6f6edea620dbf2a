"""Reads records from JSON Lines, or from a file that is one JSON value."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from maskwright.data.readers import splits
from maskwright.data.readers.columns import TEXT_NAMES
from maskwright.data.readers.input_file import InputFile, JsonLayout, Record, Split
from maskwright.data.readers.open import MAX_RECORD, record_lines, too_large
from maskwright.errors import InputError

MAX_NESTING = 100
_SAMPLE_RECORDS = 50


def infer(path: Path, encoding: str, split: Split) -> JsonLayout:
    """Return where the file's records are. Of an object that holds several splits, the wanted one is taken."""
    lines = [line.strip() for line in islice(filter(str.strip, record_lines(path, encoding)), 2)]
    if not lines:
        return JsonLayout()
    is_alone = len(lines) == 1
    goes_on = lines[0].endswith(("[", "{", ",")) or (not is_alone and lines[1].startswith((",", "]")))
    if not goes_on and not is_alone:
        values = (value for _, value in _line_values(path, encoding))
        return JsonLayout(has_rows=lines[0].startswith("[") and _are_rows(list(islice(values, _SAMPLE_RECORDS))))
    whole = _whole(path, encoding)
    if isinstance(whole, list):
        return JsonLayout(True, None, _are_rows(whole[:_SAMPLE_RECORDS]))
    key = _key_of_records(whole, path, split, is_alone) if isinstance(whole, dict) else None
    if key is None:
        return JsonLayout(not is_alone)
    return JsonLayout(True, key, _are_rows(whole[key][:_SAMPLE_RECORDS]))


def _key_of_records(whole: dict[str, Any], path: Path, split: Split, is_one_line: bool) -> str | None:
    """Return the key of an object's records, or None if the object is a record itself."""
    arrays = [key for key, value in whole.items() if isinstance(value, list) and value]
    if splits.are_splits(arrays):
        return splits.choose(arrays, split, path)[0]
    if len(arrays) != 1 or not isinstance(whole[arrays[0]][0], dict | list):
        return None
    is_wrapper = arrays[0] in ("data", next(iter(whole))) and not any(name in whole for name in TEXT_NAMES)
    return arrays[0] if is_wrapper or not is_one_line else None


def _are_rows(values: list[Any]) -> bool:
    """Say whether these are lists of cells, with a text and a label, rather than lists of a document's sentences."""
    if not values or not all(isinstance(value, list) and len(value) == len(values[0]) > 1 for value in values):
        return False
    columns = zip(*values, strict=True)
    return any(
        all(not isinstance(cell, str) or re.fullmatch(r"[!-~]{1,60}", cell) for cell in cells) for cells in columns
    )


def records(file: InputFile) -> Iterator[Record]:
    layout = file.json
    if not layout.is_one_value:
        for number, value in _line_values(file.path, file.encoding):
            yield _record(value, f"{file.path}, line {number}", number, layout)
        return
    whole = _whole(file.path, file.encoding)
    values = whole if layout.key is None else whole[layout.key]
    for number, value in enumerate(values if isinstance(values, list) else [values], 1):
        yield _record(value, f"{file.path}, record {number}", None, layout)


def _record(value: Any, place: str, line: int | None, layout: JsonLayout) -> Record:
    if layout.has_rows and isinstance(value, list):
        value = {str(number): cell for number, cell in enumerate(value, 1)}
    return Record(place, line, _flattened(value, place) if isinstance(value, dict) else {"text": value})


def _line_values(path: Path, encoding: str) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(record_lines(path, encoding), 1):
        if line.strip():
            yield number, _parse(line.rstrip(), path, number)


def _whole(path: Path, encoding: str) -> Any:
    lines = []
    characters = 0
    for line in record_lines(path, encoding):
        lines.append(line)
        characters += len(line)
        if characters > MAX_RECORD:
            raise too_large(f"{path} is a single JSON value, not JSON Lines")
    return _parse("".join(lines), path, 1)


def _parse(text: str, path: Path, line: int) -> Any:
    try:
        return json.loads(text, strict=False)
    except RecursionError:
        raise _too_deep(f"{path}, line {line}") from None
    except ValueError as error:
        place = f"{path}, line {line + getattr(error, 'lineno', 1) - 1}"
        fix = "Mend or remove that line. To pretrain on a file that is not JSON, pass --file-format text."
        raise InputError("bad-record", f"{place} is not valid JSON: {getattr(error, 'msg', error)}.", fix) from None


def _flattened(value: dict[str, Any], place: str, prefix: str = "", depth: int = 1) -> dict[str, Any]:
    """Flatten nested objects into one, joining names with dots."""
    if depth > MAX_NESTING:
        raise _too_deep(place)
    flat: dict[str, Any] = {}
    for name, item in value.items():
        if isinstance(item, dict):
            flat |= _flattened(item, place, f"{prefix}{name}.", depth + 1)
        else:
            flat[prefix + name] = item
    return flat


def _too_deep(place: str) -> InputError:
    return InputError("record-too-large", f"{place} nests deeper than {MAX_NESTING} levels.", "Flatten that record.")
