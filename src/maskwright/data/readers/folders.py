"""Reads a folder of examples: brat's files, or a subfolder of documents for each class."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from maskwright import units
from maskwright.data.readers import brat, documents
from maskwright.data.readers.input_file import InputFile, Record, Split, named_split
from maskwright.data.readers.open import COMPRESSED, whole_text
from maskwright.data.readers.sources import NOT_TEXT, files_under
from maskwright.data.readers.tables import note_oddity
from maskwright.errors import InputError

_ABOUT_THE_FOLDER = re.compile(r"(readme|licen[cs]e)(\.\w+)?", re.IGNORECASE)
_NO_CLASS = re.compile(r"unsup|unlabell?ed", re.IGNORECASE)
_TABLES = (".csv", ".tsv", ".json", ".jsonl", ".parquet", ".arrow", ".conll", ".conllu", ".spacy", ".xlsx")
_DOCUMENTS = {".html": "html", ".htm": "html", ".pdf": "pdf", ".docx": "docx"}


def inspect(folder: Path, split: Split, encoding: str | None, is_labelled: bool) -> InputFile:
    """Return a folder as records with `text`, `file`, and `entities` or `label`."""
    files = [path for path in files_under(folder) if not _ABOUT_THE_FOLDER.fullmatch(path.name)]
    file = InputFile(folder, "folder")
    depth = 0
    subfolders = _subfolders(folder, files)
    is_wrapper = len(subfolders) == 1 and all(path.parent != folder for path in files)  # as an unpacked archive is
    if is_wrapper and len(_subfolders(folder / subfolders[0], files)) > 1:
        return inspect(folder / subfolders[0], split, encoding, is_labelled)
    if chosen := named_split(subfolders, split):
        files = [path for path in files if path.relative_to(folder).parts[0] == chosen]
        file, depth = file.with_remark(f"the split {chosen}"), 1
    if brat.is_among(files):
        return of_brat(file, files, encoding, is_labelled)
    classes = {path: "".join(path.relative_to(folder).parts[depth:-1][:1]) for path in files}
    tables = [
        path for path in files if Path(path.stem if path.suffix in COMPRESSED else path).suffix.lower() in _TABLES
    ]
    others = {*tables, *(path for path in files if path.suffix.lower() in NOT_TEXT)}
    others |= {path for path in files if is_labelled and not classes[path]}
    if len(others) == len(files) or (tables and len(tables) >= len(files) - len(others)):
        holds = "a subfolder of texts for each class, nor brat's .ann files" if is_labelled else "texts, nor a data set"
        fix = f"Name one file, such as {tables[0]}." if tables else "Name a file, or a folder that does."
        raise InputError("bad-input", f"{folder} is a folder that holds neither {holds}.", fix)
    if others:
        message = f"Left out what is no text{' of a class' * is_labelled}: {units.plural(len(others), 'file')}"
        note_oddity(file, "others", f"{message}, such as {min(others)}.", "Move or convert any that should be read.")
    classes = {path: name for path, name in classes.items() if path not in others}
    file = replace(file, parts=tuple(classes))
    file = replace(file, converted=partial(_records, file, classes, encoding, {}))
    return file.with_remark("each file is a text" + ", and its subfolder is its class" * is_labelled)


def _subfolders(folder: Path, files: list[Path]) -> list[str]:
    below = (path.relative_to(folder).parts for path in files if path.is_relative_to(folder))
    return sorted({names[0] for names in below if len(names) > 1})


def of_brat(file: InputFile, files: list[Path], encoding: str | None, is_labelled: bool) -> InputFile:
    file = replace(file, format="brat", parts=tuple(brat.texts_among(files)))
    file = replace(file, converted=partial(brat.records, file, encoding, is_labelled))
    return file.with_remark("texts with brat's annotations")


def _records(
    file: InputFile, classes: dict[Path, str], encoding: str | None, extracted: dict[Path, documents.Extracted]
) -> Iterator[Record]:
    """`extracted` keeps the documents between readings, since that is slow."""
    for path, name in classes.items():
        if (kind := _DOCUMENTS.get(path.suffix.lower())) and path not in extracted:
            extracted[path] = documents.extract(InputFile(path, kind), encoding)
        if kind and extracted[path].problem:
            raise InputError("bad-input", f"{path} gives no text: {extracted[path].problem}.", "Mend or remove it.")
        text = extracted[path].text if kind else whole_text(path, encoding).replace("\r\n", "\n")
        label = [name] if name and not _NO_CLASS.fullmatch(name) else None
        yield Record(str(path), None, {"text": text, "label": label, "file": path.relative_to(file.path).as_posix()})
