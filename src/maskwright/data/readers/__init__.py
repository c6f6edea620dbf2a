"""Maps file formats to their readers. To add one, write a function like `plain.read` and list it in `READERS`."""

import json
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from maskwright.data.readers import plain, records, tfrecord, trees, xlm
from maskwright.data.readers.open import COMPRESSED, head_bytes, head_text
from maskwright.data.readers.stream import Item, ReaderContext
from maskwright.errors import InputError, nearest

READERS: dict[str, Callable[[Path, ReaderContext], Iterator[Item]]] = {
    "text": plain.read,
    "wikiextractor": plain.read_wikiextractor,
    "trees": trees.read,
    "tfrecord": tfrecord.read,
    "xlm": xlm.read,
    **{name: records.reader(name) for name in records.TABLES},
}
_EXTENSIONS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".csv", ".psv"), "csv"),
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    ".pth": "xlm",
}


def format_of(path: Path, requested: str | None, encoding: str | None) -> str:
    """Return a file's format, as a key of `READERS`: the requested one, or else by its extension or its content."""
    if requested:
        if requested not in READERS:
            raise InputError("bad-setting", f"There is no file format {requested!r}.", nearest(requested, READERS))
        return requested
    name = Path(path.name.lower())
    extension = Path(name.stem).suffix if name.suffix in COMPRESSED else name.suffix
    if extension in _EXTENSIONS:
        return _EXTENSIONS[extension]
    return _format_by_content(path, encoding)


def _format_by_content(path: Path, encoding: str | None) -> str:
    start = head_bytes(path, 64)
    if start.startswith(b"PAR1\x15"):
        return "parquet"
    if start.startswith((b"ARROW1\0", b"\xff\xff\xff\xff")):
        return "arrow"
    if tfrecord.recognises(start):
        return "tfrecord"
    if start.startswith((b"PK\x03\x04", b"%PDF-")):
        kind = "PDF" if start.startswith(b"%PDF-") else "zip archive or an office document"
        raise InputError("bad-input", f"{path} is a {kind}, not text.", "Unpack it or save it as text first.")
    line = head_text(path, encoding).lstrip().partition("\n")[0]
    if re.match(r"<doc( [^>]*)?>\s*$", line):
        return "wikiextractor"
    if trees.recognises(line):
        return "trees"
    return "jsonl" if _is_json_object(line) else "text"


def _is_json_object(line: str) -> bool:
    try:
        return line.startswith("{") and isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False
