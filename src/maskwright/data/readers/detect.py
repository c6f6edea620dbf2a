"""Inspects a file, once, for its format, encoding, layout and columns. The thresholds here are guesses.

The readers follow what is found here, and guess nothing.
"""

import json
import re
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from maskwright.config.catalogue import refuse_idle
from maskwright.config.schema import ReadingSettings
from maskwright.data.readers import (
    binarised,
    brat,
    columns,
    fasta,
    layouts,
    records,
    subtitles,
    table_layout,
    word_rows,
    workbook,
)
from maskwright.data.readers.exports import conversion, spacy
from maskwright.data.readers.input_file import (
    LABELLED,
    TABLES,
    InputFile,
    Split,
    Use,
    choose_splits,
    saved_splits,
)
from maskwright.data.readers.open import COMPRESSED, encoding_of, head_bytes, head_text
from maskwright.errors import InputError, nearest

TABLE_OPTIONS = ("delimiter", "header", "skip_rows", "quotes")
# All that says how one file is laid out.
FILE_OPTIONS = ("encoding", "file_format", "sheet", *TABLE_OPTIONS)
_BINARY = ("parquet", "arrow", "tfrecord", "xlm")
_FORMATS = ("text", "wikiextractor", "trees", "conll", "jsonl", "csv", "tsv", "fasta", "xlsx", "brat", *_BINARY)
# These are read only as pretraining text.
_DOCUMENTS = ("html", "pdf", "docx")
_EXTENSIONS = {
    "jsonl": (".jsonl", ".ndjson", ".json"),
    "csv": (".csv", ".psv"),
    "tsv": (".tsv", ".tab"),
    "conll": (".conll", ".conllu", ".iob", ".iob2", ".bio"),
    # Not ".fa", which Persian text has too. Such a file is known by its content.
    "fasta": (".fasta", ".faa", ".fna", ".ffn"),
    "parquet": (".parquet", ".pq"),
    "arrow": (".arrow", ".feather"),
    "xlm": (".pth",),
    "xlsx": (".xlsx", ".xlsm"),
    "brat": (".ann",),
    "subtitles": (".srt", ".vtt"),
    "html": (".html", ".htm", ".xhtml"),
    "pdf": (".pdf",),
    "docx": (".docx",),
}
_FIRST_BYTES = {
    "parquet": rb"PAR1\x15",
    "arrow": rb"ARROW1\0|\xff{4}",
    "pdf": rb"%PDF-",
    "zip": rb"PK\x03\x04",
    "office": rb"\xd0\xcf\x11\xe0",
    "html": rb"(?i)\W*<(!doctype html|html)\b",
}
_NOT_TEXT = {"pdf": "a PDF", "zip": "a zip archive or an office document", "office": "an old or locked Office file"}


def inspect(
    path: Path,
    options: ReadingSettings,
    use: Use,
    split: Split = "train",
    names: Collection[str] = (),
    among_many: bool = False,
) -> InputFile:
    """Return what is to be known about a file. `names` are the columns that will be asked for.

    `among_many` says that it is one of several files of text, in which case a short one is probably one document.
    """
    from maskwright.data.readers import folders  # needs packages that serving does without

    formats = _FORMATS + (*_DOCUMENTS, "subtitles") * (use == "text")
    if options.file_format and options.file_format not in formats:
        message = f"There is no file format {options.file_format!r}."
        raise InputError("bad-setting", message, nearest(options.file_format, formats))
    if path.is_dir():
        file = _saved_dataset(path, split) or folders.inspect(path, split, options.encoding, use in LABELLED)
        return _with_columns(file, options, use, names)
    if path.exists() and not path.is_file():
        message = f"{path} is a pipe or a device, and is read more than once."
        raise InputError("bad-input", message, "Save it to a file.")
    stated = options.file_format or _evident_format(path, formats)
    if stated == "brat" or (not stated and use in ("examples", "conll") and _is_annotated(path)):
        file = folders.of_brat(InputFile(path, "brat"), [path.with_suffix(".ann")], options.encoding, use in LABELLED)
        return _with_columns(file, options, use, names)
    if stated == "xlsx":
        return _with_columns(_sheet(path, options, split, names), options, use, names)
    if stated in _DOCUMENTS:
        remark = (
            "the main text of a web page (--file-format)" if stated == "html" else f"the text of a {stated.upper()}"
        )
        return InputFile(path, stated, remarks=(remark,))
    if stated in _BINARY:
        return _with_columns(InputFile(path, stated), options, use, names)

    file = InputFile(path, stated or "text", encoding_of(path, options.encoding))
    if file.encoding == options.encoding:
        file = file.with_remark(f"the encoding {file.encoding} (--encoding)")
    head = head_text(path, file.encoding)
    file = _with_layout(file, head, stated, options, use, split, names)
    if file.format == "fasta" and use == "text":
        return file.with_remark("FASTA, where each sequence is a document (--file-format)")
    if file.format == "subtitles":
        return file.with_remark("subtitles, without their numbers, times and markup (--file-format)")
    if file.format != "text" or use != "text":
        return _with_columns(file, options, use, names)
    if options.documents != "auto":
        return replace(file, documents=options.documents)
    layout = layouts.of_text(head, among_many)
    return replace(file, documents=layout).with_remark(f"{layouts.DOCUMENT_ENDS[layout]} (--documents)")


def refuse_idle_options(files: Sequence[InputFile], options: ReadingSettings) -> None:
    """Refuse options about files' layout that apply to none of these."""
    which = f"{files[0].path} is not" if len(files) == 1 else "none of the files is"
    has_sheets = any(file.sheet for file in files)
    if not any(file.format in ("csv", "tsv") for file in files):
        refuse_idle(options, ["delimiter", "quotes"] if has_sheets else TABLE_OPTIONS, f"{which} a delimited table")
    if not has_sheets:
        refuse_idle(options, ["sheet"], f"{which} a workbook")
    if all(file.format in (*_BINARY, "pdf", "docx", "xlsx") for file in files):
        refuse_idle(options, ["encoding"], f"{which} stored as text")


def _is_annotated(path: Path) -> bool:
    return path.suffix.lower() == ".txt" and bool(brat.beside(path, ".ann"))


def _sheet(path: Path, options: ReadingSettings, split: Split, names: Collection[str]) -> InputFile:
    sheet = workbook.choose_sheet(path, options.sheet, split, names)
    as_csv = options.model_copy(update={"delimiter": ",", "quotes": True})
    table = table_layout.infer(path, workbook.head(path, sheet), ",", as_csv, names)
    remarks = (f"the sheet {sheet!r} (--sheet)", table_layout.describe(table, is_delimited=False))
    return InputFile(path, "xlsx", table=table, sheet=sheet, remarks=remarks)


def _saved_dataset(folder: Path, split: Split) -> InputFile | None:
    """Return the Arrow files of a folder that `datasets` saved: all of a `Dataset`, or one split of a `DatasetDict`."""
    saved = saved_splits(folder)
    chosen = folder / choose_splits(saved, split, folder)[0] if saved else folder
    parts = tuple(path for path in sorted(chosen.glob("*.arrow")) if not path.name.startswith("cache-"))
    if not parts:
        return None
    return InputFile(folder, "arrow", parts=parts, remarks=(f"the split {chosen.name}",) if saved else ())


def _evident_format(path: Path, formats: Collection[str]) -> str | None:
    """Return the format among these that a file's extension, or else its first bytes, show."""
    name = Path(path.name.lower())
    extension = Path(name.stem).suffix if name.suffix in COMPRESSED else name.suffix
    if kind := next((kind for kind in formats if extension in _EXTENSIONS.get(kind, ())), None):
        return kind
    if extension == ".spacy":
        raise InputError("bad-input", f"{path} is in spaCy's binary format, which only spaCy reads.", spacy.BINARY_FIX)
    start = head_bytes(path, 1024)
    kind = next((kind for kind, sign in _FIRST_BYTES.items() if re.match(sign, start)), None)
    if kind in _NOT_TEXT and kind not in formats:
        raise InputError(
            "bad-input", f"{path} is {_NOT_TEXT[kind]}, not text.", "Unpack it, or save it as text or CSV."
        )
    if kind in formats and (kind, extension) != ("html", ".txt"):
        return kind
    return "tfrecord" if binarised.is_tfrecord(start) else None


def _with_columns(file: InputFile, options: ReadingSettings, use: Use, names: Collection[str]) -> InputFile:
    """Return the file with its columns, if it has any; and as pretraining text, with the one to read."""
    sample = records.first_records(file) if file.format in TABLES else []
    file = replace(file, columns=tuple(columns.columns_of(sample)))
    for convert in (conversion.converted, word_rows.converted):
        if (
            options.convert_annotations
            and sample
            and not file.converted
            and (found := convert(file, sample, use, names))
        ):
            return _with_columns(found, options, use, names)
    if use != "text" or not sample:
        return file
    if named := next(iter(names), None):
        return replace(file, text_column=columns.named_column(named, file.columns, file.path, "--text-column"))
    column = columns.evident_text_column(sample, file.path)
    return replace(file, text_column=column).with_remark(f"text from the field {column!r} (--text-column)")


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
    first = head.lstrip().partition("\n")[0].strip()
    file = replace(file, format=options.file_format or _text_format(first, lines, stated, options, use))
    if file.format == "jsonl":
        file = replace(file, json=layouts.of_json(file.path, file.encoding, split))
        return file.with_remark(f"the records under {file.json.key!r}") if file.json.key else file
    if file.format == "conll":
        file = replace(file, conll=layouts.of_conll(lines))
        return file.with_remark(f"one word a line, in column {2 if file.conll.is_numbered else 1} (--file-format)")
    if file.format in ("csv", "tsv"):
        if not stated and not options.delimiter and _starts_with_labels(lines, use):
            options = options.model_copy(update={"delimiter": " ", "header": bool(options.header)})
        if options.quotes is None and options.convert_annotations and word_rows.has_bare_quotes(lines):
            options = options.model_copy(update={"quotes": False})
        table = table_layout.infer(file.path, head, "," if file.format == "csv" else "\t", options, names)
        if stated or table.width > 1 or options.header:
            return replace(file, table=table).with_remark(table_layout.describe(table))
        return replace(file, format="text")
    return file


def _text_format(first: str, lines: list[str], by_extension: str | None, options: ReadingSettings, use: Use) -> str:
    """Return the format of a file that is stored as text, by its extension, its first lines and its use."""
    is_json = _is_json_object(first) or (use != "text" and first in ("{", "["))
    if by_extension == "jsonl" or (not by_extension and is_json):
        return "jsonl"
    if by_extension == "fasta" or (not by_extension and fasta.is_fasta(lines)):
        return "fasta"
    if use == "text" and (by_extension == "subtitles" or (not by_extension and subtitles.are_subtitles(lines))):
        return "subtitles"
    if options.delimiter:
        return "csv" if by_extension == "csv" else "tsv"
    if use == "trees" or (not by_extension and re.fullmatch(r"\([\w-]* ?\(.*\)\s*\)", first)):
        return "trees"
    may_be_word_rows = options.convert_annotations and use not in ("table", "table inputs")
    if may_be_word_rows and word_rows.is_table(lines, by_extension == "csv"):
        return "csv" if by_extension == "csv" else "tsv"
    if use == "conll inputs":
        # A file of words may have a few spaces, in its comments or its names.
        most_spaced = len(lines) / 3 if by_extension else 0
        has_sentences = sum(" " in line.strip() for line in lines) > most_spaced or layouts.are_unspaced_texts(lines)
        return (by_extension or "text") if has_sentences and not layouts.is_conll(lines, by_shape=True) else "conll"
    may_be_conll = use in ("text", "examples") and by_extension != "csv"
    if may_be_conll and (by_extension == "conll" or layouts.is_conll(lines, by_shape=use == "examples")):
        return "conll"
    if use == "conll" and (by_extension != "csv" or layouts.is_conll(lines, by_shape=True)):
        return "conll"
    if by_extension in ("csv", "tsv"):
        return by_extension
    if re.fullmatch(r"<doc( [^>]*)?>", first):
        return "wikiextractor"
    return "tsv" if _is_table(lines, use) or _starts_with_labels(lines, use) else "text"


def _has_names(line: str, names: Collection[str]) -> bool:
    """Say whether a line is a header that has one of these columns."""
    cells = {cell.strip(' "').casefold() for cell in re.split("[,;|]", line)}
    return any(name.casefold() in cells for name in names if not name.isdigit())


def _is_json_object(line: str) -> bool:
    with suppress(ValueError, RecursionError):
        return line.startswith("{") and isinstance(json.loads(line), dict)
    return False


def _is_table(lines: list[str], use: Use) -> bool:
    """Say whether lines may be rows. In pretraining text, tabs must divide each alike, into a text and some labels."""
    filled = [line for line in lines if line.strip()]
    if use != "text":
        return use != "table inputs" or sum("\t" in line.strip() for line in filled) > len(filled) / 2
    rows = [line.split("\t") for line in filled[1:]]
    if len(rows) < 5 or len(filled) <= 0.9 * len(lines) or any(not len(row) == len(rows[0]) > 1 for row in rows):
        return False
    others = [cells for cells in zip(*rows, strict=True) if not _are_labels_or_ids(cells)]
    return len(others) == 1 and any(map(str.strip, others[0]))


def _are_labels_or_ids(cells: Sequence[str]) -> bool:
    are_few = len(set(cells)) <= len(cells) / 4 and max(map(len, cells)) <= 40
    return all(map(str.strip, cells)) and (are_few or all(cell.isascii() and " " not in cell for cell in cells))


def _starts_with_labels(lines: list[str], use: Use) -> bool:
    """Say whether each line is a label, a space and a text, with labels that no one would take for words."""
    filled = [line for line in lines if line.strip()]
    if not filled or any("\t" in line or len(line.split(maxsplit=1)) < 2 for line in filled):
        return False
    labels = {line.split(maxsplit=1)[0] for line in filled}
    if all(label.startswith("__label__") for label in labels):
        return True
    # Plain text may well have numbered lines.
    most = min(5, len(filled) / 10) if use in ("text", "table inputs") else len(filled) / 2
    return len(labels) <= most and all(re.fullmatch(r"[-+]?\d{1,3}|[A-Z]+:[a-z]+", label) for label in labels)
