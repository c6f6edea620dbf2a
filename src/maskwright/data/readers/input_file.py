"""What is known about an input file once it has been inspected, and which of a data set's splits to read."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any, Literal, NamedTuple

from maskwright.errors import InputError
from maskwright.telemetry.events import Finding

Split = Literal["train", "valid"]
# What the file is wanted for, which decides how much evidence it takes to see more in it than plain text:
# pretraining text, labelled examples of any kind or of one, or inputs to predict for.
Use = Literal["text", "examples", "table", "conll", "trees", "table inputs", "conll inputs"]
LABELLED = ("examples", "table", "conll")
# The formats whose records have named fields.
TABLES = ("jsonl", "csv", "tsv", "parquet", "arrow", "fasta", "xlsx", "brat", "folder")
_TRAIN = re.compile(r"(^|[\W_])train(ing)?([\W_\d]|$)", re.IGNORECASE)
_VALID = re.compile(r"(^|[\W_])(val|valid|validation|dev|eval)([\W_\d]|$)", re.IGNORECASE)
_TEST = re.compile(r"(^|[\W_])(test|holdout)([\W_\d]|$)", re.IGNORECASE)


@dataclass(frozen=True)
class TableLayout:
    """How a delimited file's lines become rows."""

    # Arguments of `csv.reader`. A space as the delimiter separates only a line's first word from the rest.
    dialect: dict[str, Any]
    skipped_lines: int
    width: int
    header: list[str] | None = None
    # By index, for columns of labels their values, and for columns of numbers None: what tells a row from prose.
    markers: dict[int, frozenset[str] | None] = field(default_factory=dict)

    @property
    def names(self) -> list[str]:
        """The header's names. Columns without one of their own are named 1, 2, 3."""
        names: dict[str, None] = {}
        for number, name in zip_longest(range(1, self.width + 1), map(str.strip, (self.header or [])[: self.width])):
            names[name if name and name not in names else str(number)] = None
        return list(names)


@dataclass(frozen=True)
class JsonLayout:
    """Where a JSON file's records are."""

    # Whether the file is one value, rather than one a line; and if that is an object, the key of its records.
    is_one_value: bool = False
    key: str | None = None
    # Whether each record is a list of cells, such as [text, label].
    has_rows: bool = False


@dataclass(frozen=True)
class ConllLayout:
    """The columns of a file with one word a line, counted from 1."""

    width: int = 1
    has_tabs: bool = False
    # Whether the first column numbers the words, as in CoNLL-U.
    is_numbered: bool = False
    has_entity_tags: bool = False
    # None for the last.
    tag_column: int | None = None


@dataclass(frozen=True)
class InputFile:
    path: Path
    format: str
    encoding: str = "utf-8"
    table: TableLayout | None = None
    json: JsonLayout = JsonLayout()
    conll: ConllLayout = ConllLayout()
    sheet: str = ""
    # The files to read, if `path` is a folder.
    parts: tuple[Path, ...] = ()
    # Yields the records, where they are not the rows that are stored. A label that is None was never given.
    converted: Callable[[], Iterator["Record"]] | None = None
    columns: tuple[str, ...] = ()
    # As pretraining text: the column to read, or what ends a document in plain text.
    text_column: str = ""
    documents: str = "blank-line"
    # Returns the text of a web page, a PDF or a Word document, while a corpus is built.
    extracted: Callable[[], str] | None = None
    # For each document in turn, 1 if it is left out as a duplicate.
    dropped: bytes = b""
    # What was inferred, in words for the user.
    remarks: tuple[str, ...] = ()
    # What a reader has met in the file that the user should know, by subject.
    findings: dict[str, Finding] = field(default_factory=dict)

    def with_remark(self, remark: str) -> "InputFile":
        return replace(self, remarks=(*self.remarks, remark))


class Record(NamedTuple):
    """One row of a table. Nested fields' names are joined with dots."""

    # For messages, such as "a.csv, line 7".
    place: str
    # None unless the file is made of lines.
    line: int | None
    fields: dict[str, Any]


class ClassName(str):
    """A label that the file stores as a `number`, beside a list of names."""

    number: int

    @classmethod
    def of(cls, name: str, number: int) -> "ClassName":
        label = cls(name)
        label.number = number
        return label


def are_splits(names: Sequence[str]) -> bool:
    return "train" in map(str.lower, names)


def named_split(names: Sequence[str], split: Split) -> str | None:
    """Return the folder or the sheet of a split, if they are splits. Among classes, one may well be named `train`."""
    held_out = [name for name in names if _VALID.search(name) or name.lower() in ("devel", "development")]
    held_out += [name for name in names if _TEST.search(name) or name.lower() == "testing"]
    train = [name for name in names if _TRAIN.search(name) and name not in held_out]
    if len(train) != 1 or not (held_out or len(names) == 1):
        return None
    return (train if split == "train" else held_out or train)[0]


def choose_splits(names: Sequence[str], split: Split, path: Path | str) -> list[str]:
    """Return the splits to read, best first: all that are not held out; or, for validation, one that is."""
    chosen = choose_split_files(names, split, path)
    return chosen if split == "train" else chosen[:1]


def choose_split_files(names: Sequence[str], split: Split, path: Path | str) -> list[str]:
    """Choose in the same way among files, several of which may make up one split."""
    if len(names) == 1:
        return list(names)
    valid = [name for name in names if _VALID.search(name)]
    test = [name for name in names if _TEST.search(name)]
    others = sorted({*names} - {*valid, *test}, key=lambda name: (name.lower() != "train", name))
    chosen = others if split == "train" else valid or test
    if not chosen:
        purpose = "training" if split == "train" else "validation"
        message = f"{path} has no split for {purpose}, only {', '.join(names[:20])}."
        raise InputError("bad-input", message, "Name the file or the subfolder to use.")
    return chosen


def saved_splits(folder: Path) -> list[str]:
    """Return the splits of a `DatasetDict` that was saved in this folder, and nothing for any other folder."""
    if not (folder / "dataset_dict.json").is_file():
        return []
    return sorted(path.parent.name for path in folder.glob("*/state.json"))
