"""Inspects a file, once, for its format, encoding, layout and columns. The thresholds here are guesses."""

import json
import re
from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from maskwright.config.catalogue import refuse_idle
from maskwright.config.schema import ReadingSettings
from maskwright.data.readers import binarised, columns, layouts, records, splits, table_layout, trees
from maskwright.data.readers.input_file import TABLES, InputFile, Split
from maskwright.data.readers.open import COMPRESSED, encoding_of, head_bytes, head_text
from maskwright.errors import InputError, nearest

# What the file is wanted for, which decides how much evidence it takes to see more in it than plain text:
# pretraining text, labelled examples of any kind or of one, or inputs to predict for.
Use = Literal["text", "examples", "table", "conll", "trees", "table inputs", "conll inputs"]
TABLE_OPTIONS = ("delimiter", "header", "skip_rows", "quotes")
_BINARY = ("parquet", "arrow", "tfrecord", "xlm")
_FORMATS = ("text", "wikiextractor", "trees", "conll", "jsonl", "csv", "tsv", *_BINARY)
_DOCUMENTS = ("html", "pdf", "docx")
_EXTENSIONS = {
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    **dict.fromkeys((".csv", ".psv"), "csv"),
    **dict.fromkeys((".tsv", ".tab"), "tsv"),
    **dict.fromkeys((".conll", ".conllu", ".iob", ".iob2", ".bio"), "conll"),
    **dict.fromkeys((".parquet", ".pq"), "parquet"),
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    ".pth": "xlm",
}
_DOCUMENT_EXTENSIONS = {**dict.fromkeys((".html", ".htm", ".xhtml"), "html"), ".pdf": "pdf", ".docx": "docx"}


def inspect(
    path: Path, options: ReadingSettings, use: Use, split: Split = "train", names: Collection[str] = ()
) -> InputFile:
    """Return what is to be known about a file. `names` are the columns that will be asked for."""
    return inspect_with_evidence(path, options, use, split, names)[0]


def inspect_with_evidence(
    path: Path, options: ReadingSettings, use: Use, split: Split, names: Collection[str]
) -> tuple[InputFile, str, list[dict[str, Any]]]:
    """Inspect a file, and also return the start of its text and its first records, if it has such."""
    if options.file_format and options.file_format not in _FORMATS:
        message = f"There is no file format {options.file_format!r}."
        raise InputError("bad-setting", message, nearest(options.file_format, _FORMATS + _DOCUMENTS * (use == "text")))
    head = ""
    if path.is_dir():
        file = _saved_dataset(path, split)
    elif path.exists() and not path.is_file():
        raise InputError(
            "bad-input", f"{path} is a pipe or a device, and is read more than once.", "Save it to a file."
        )
    else:
        start = head_bytes(path)
        stated = options.file_format or _by_extension(path) or _binary_format(path, start)
        file = InputFile(path, stated or "text")
        if stated not in _BINARY:
            file = replace(file, encoding=encoding_of(path, options.encoding))
            if file.encoding == options.encoding:
                file = file.with_remark(f"the encoding {file.encoding} (--encoding)")
            head = head_text(path, file.encoding, table_layout.HEAD_CHARACTERS)
            file = _with_layout(file, head, stated, options, use, split, names)
    sample = records.first_records(file) if file.format in TABLES else []
    return replace(file, columns=tuple(columns.columns_of(sample))), head, sample


def document_format(path: Path, options: ReadingSettings) -> str | None:
    """Return the format of a web page, a PDF or a Word document, and None for any other file."""
    if options.file_format:
        return options.file_format if options.file_format in _DOCUMENTS else None
    if kind := _DOCUMENT_EXTENSIONS.get(_extension(path)):
        return kind
    start = head_bytes(path, 1024) if path.is_file() and not _by_extension(path) else b""
    if start.startswith(b"%PDF-"):
        return "pdf"
    is_page = re.match(rb"\W*<(!doctype html|html)\b", start, re.IGNORECASE)
    return "html" if is_page and _extension(path) != ".txt" else None


def refuse_idle_options(files: Sequence[InputFile], options: ReadingSettings) -> None:
    """Refuse options about files' layout that apply to none of these."""
    which = f"{files[0].path} is not" if len(files) == 1 else "none of the files is"
    if not any(file.table for file in files):
        refuse_idle(options, TABLE_OPTIONS, f"{which} a delimited table")
    if all(file.format in (*_BINARY, "pdf", "docx") for file in files):
        refuse_idle(options, ["encoding"], f"{which} stored as text")


def _saved_dataset(folder: Path, split: Split) -> InputFile:
    """Return the Arrow files of a folder that `datasets` saved: all of a `Dataset`, or one split of a `DatasetDict`."""
    saved = splits.of_saved_dataset(folder)
    chosen = folder / splits.choose(saved, split, folder)[0] if saved else folder
    parts = tuple(path for path in sorted(chosen.glob("*.arrow")) if not path.name.startswith("cache-"))
    if not parts:
        raise InputError("bad-input", f"{folder} is a folder, and not one that `datasets` saved.", "Name a file.")
    return InputFile(folder, "arrow", parts=parts, remarks=(f"the split {chosen.name}",) if saved else ())


def _by_extension(path: Path) -> str | None:
    return _EXTENSIONS.get(_extension(path))


def _extension(path: Path) -> str:
    name = Path(path.name.lower())
    return Path(name.stem).suffix if name.suffix in COMPRESSED else name.suffix


def _binary_format(path: Path, start: bytes) -> str | None:
    if start.startswith(b"PAR1\x15"):
        return "parquet"
    if start.startswith((b"ARROW1\0", b"\xff\xff\xff\xff")):
        return "arrow"
    if start.startswith((b"PK\x03\x04", b"%PDF-")):
        kind = "PDF" if start.startswith(b"%PDF-") else "zip archive or an office document"
        raise InputError("bad-input", f"{path} is a {kind}, not text.", "Unpack it, or save it as text or CSV.")
    return "tfrecord" if binarised.is_tfrecord(start) else None


def _with_layout(
    file: InputFile,
    head: str,
    stated: str | None,
    options: ReadingSettings,
    use: Use,
    split: Split,
    names: Collection[str],
) -> InputFile:
    """Return a file that is stored as text, with its format and that format's layout."""
    lines = head[:100_000].strip("\n").split("\n")
    lines = lines[:-1] if len(head) > 100_000 and len(lines) > 1 else lines
    if use == "table inputs" and (file.path.suffix.lower() not in (".txt", "") or _has_names(lines[0], names)):
        use = "table"
    kind = stated
    if not options.file_format:
        kind = _text_format(head.lstrip().partition("\n")[0].strip(), lines, stated, options, use)
    file = replace(file, format=kind or "text")
    if kind == "jsonl":
        layout = layouts.of_json(file.path, file.encoding, split)
        file = replace(file, json=layout)
        return file.with_remark(f"the records under {layout.key!r}") if layout.key else file
    if kind == "conll":
        file = replace(file, conll=layouts.of_conll(lines))
        return file.with_remark(f"one word a line, in column {2 if file.conll.is_numbered else 1} (--file-format)")
    if kind in ("csv", "tsv"):
        if not stated and not options.delimiter and _starts_with_labels(lines, use):
            options = options.model_copy(update={"delimiter": " ", "header": bool(options.header)})
        table = table_layout.infer(file.path, head, "," if kind == "csv" else "\t", options, names)
        if stated or table.width > 1 or options.header:
            return replace(file, table=table).with_remark(table_layout.describe(table))
        return replace(file, format="text")
    return file


def _text_format(first: str, lines: list[str], by_extension: str | None, options: ReadingSettings, use: Use) -> str:
    """Return the format of a file that is stored as text, by its extension, its first lines and its use."""
    is_json = _is_json_object(first) or (use != "text" and first in ("{", "["))
    if by_extension == "jsonl" or (not by_extension and is_json):
        return "jsonl"
    if options.delimiter:
        return "tsv" if by_extension in (None, "conll") else by_extension
    if use == "trees" or (not by_extension and trees.recognises(first)):
        return "trees"
    may_be_conll = use in ("text", "examples") and by_extension != "csv"
    if may_be_conll and (by_extension == "conll" or layouts.is_conll(lines, by_shape=use == "examples")):
        return "conll"
    if use == "conll inputs":
        has_sentences = any(" " in line.strip() for line in lines) and not layouts.is_conll(lines, by_shape=True)
        return "text" if has_sentences and not by_extension else "conll"
    if use == "conll" and (by_extension != "csv" or layouts.is_conll(lines, by_shape=True)):
        return "conll"
    if by_extension in ("csv", "tsv"):
        return by_extension
    if re.fullmatch(r"<doc( [^>]*)?>", first):
        return "wikiextractor"
    filled = [line for line in lines if line.strip()]
    if use == "text":
        is_table = _is_text_beside_labels(filled) and len(filled) > 0.9 * len(lines)
    elif use == "table inputs":
        is_table = sum("\t" in line.strip() for line in filled) > len(filled) / 2
    else:
        is_table = True
    return "tsv" if is_table or _starts_with_labels(lines, use) else "text"


def _has_names(line: str, names: Collection[str]) -> bool:
    """Say whether a line is a header that has one of these columns."""
    cells = {cell.strip(' "').casefold() for cell in re.split("[,;|]", line)}
    return any(name.casefold() in cells for name in names if not name.isdigit())


def _is_json_object(line: str) -> bool:
    try:
        return line.startswith("{") and isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False


def _is_text_beside_labels(lines: list[str]) -> bool:
    """Say whether tabs divide every line alike, into one text and some labels or numbers."""
    rows = [line.split("\t") for line in lines[1:]]
    if len(rows) < 5 or any(len(row) != len(rows[0]) for row in rows) or len(rows[0]) < 2:
        return False
    others = [cells for cells in zip(*rows, strict=True) if not _are_labels_or_ids(cells)]
    return len(others) == 1 and any(map(str.strip, others[0]))


def _are_labels_or_ids(cells: Sequence[str]) -> bool:
    are_few = len(set(cells)) <= len(cells) / 4 and max(map(len, cells)) <= 40
    return all(map(str.strip, cells)) and (are_few or all(cell.isascii() and " " not in cell for cell in cells))


def _starts_with_labels(lines: Iterable[str], use: Use) -> bool:
    """Say whether each line is a label, a space and a text, with labels that no one would take for words."""
    rows = [line.split(maxsplit=1) for line in lines if line.strip()]
    if not rows or any(len(row) < 2 or "\t" in line for row, line in zip(rows, filter(str.strip, lines), strict=True)):
        return False
    labels = Counter(label for label, _ in rows)
    if all(label.startswith("__label__") for label in labels):
        return True
    if not all(re.fullmatch(r"[-+]?\d{1,3}|[A-Z]+:[a-z]+", label) for label in labels):
        return False
    # Plain text may well have numbered lines.
    most_labels = min(5, len(rows) / 10) if use in ("text", "table inputs") else len(rows) / 2
    return len(labels) <= most_labels
