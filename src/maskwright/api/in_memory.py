"""Saves data from memory as Arrow files, so that workers, ranks and resuming treat it as any other file."""

import hashlib
import os
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeAlias

from maskwright.api.inputs import are_paths
from maskwright.data.readers.input_file import Split, are_splits, choose_splits
from maskwright.errors import InputError, first_line
from maskwright.storage import files, output_folder

# `Texts`, rows, a dict of columns or of splits, a `datasets` data set, or a pandas, Arrow or Polars table.
InMemory: TypeAlias = Any
_FOLDER = ".data"
_BATCH_ROWS = 1000
# A text, its pair and a label.
_MOST_UNNAMED_COLUMNS = 3


@dataclass(frozen=True)
class Texts:
    """Marks strings as documents, which might be taken for paths. Any iterable will do, and is read once."""

    documents: Iterable[str]


@contextmanager
def as_files(train: Any, valid: Any, out: Path, keep: bool = False) -> Iterator[tuple[Any, Any]]:
    """Yield the two inputs, with the path of a file under `out` in place of each that is in memory.

    The files are named by their content. They go when the block ends, unless they are to be kept and it is not refused.
    """
    if not (is_in_memory(train) or is_in_memory(valid)):
        yield train, valid
        return
    folder = out / _FOLDER
    with output_folder.created(folder), ExitStack() as removal:
        earlier = set(folder.iterdir())
        names: dict[Path, str] = {}

        def saved(data: Any, split: Split) -> Any:
            if not is_in_memory(data):
                return data
            path = _save(data, split, folder)
            names[path] = f"the {type(data).__name__}{' for validation' * (train is not None and split == 'valid')}"
            if path not in earlier:
                removal.callback(path.unlink, missing_ok=True)
            return path

        try:
            yield saved(train, "train"), saved(valid, "valid")
        except InputError as error:
            keep = False
            message = error.message
            for path, name in names.items():  # the user has never seen the file
                message = message.replace(str(path), name)
            raise InputError(error.code, message.replace("the", "The", message.startswith("the")), error.fix) from None
        finally:
            if keep:
                removal.pop_all()


def is_in_memory(data: Any) -> bool:
    if isinstance(data, list | tuple):
        return not are_paths(data)
    # A set has no order that another process would repeat.
    is_rows = isinstance(data, Iterable) and not isinstance(data, str | bytes | set | frozenset)
    return is_rows or isinstance(data, Texts) or hasattr(data, "__arrow_c_stream__")


def _save(data: Any, split: Split, folder: Path) -> Path:
    import pyarrow

    draft = folder / f".{os.getpid()}.partial"
    try:
        tables = _tables(data, split)
        first = next(tables, None)
        if first is None or not len(first):
            raise InputError("empty-input", f"The {type(data).__name__} has no rows.", "Give data that has.")
        if not isinstance(data, Texts) and first.num_columns == 1 and _name_files(first.column(0)[:100].to_pylist()):
            message = f"The {type(data).__name__} holds the names of files, which would be read as the text itself."
            raise InputError("bad-input", message, "Pass one path as it is, or several as a list.")
        with pyarrow.ipc.new_stream(str(draft), first.schema) as writer:
            for table in chain([first], tables):
                writer.write(table)
        with draft.open("rb") as file:
            path = folder / f"{type(data).__name__}-{hashlib.file_digest(file, 'sha256').hexdigest()[:16]}.arrow"
        if not path.exists():  # its time is part of a corpus's stamp
            files.sync(draft)
            draft.replace(path)
        return path
    except OSError as error:
        raise files.unwritable(folder, error) from None
    except (pyarrow.ArrowException, TypeError, ValueError) as error:
        message = f"The {type(data).__name__} cannot be read as a table: {first_line(error)}."
        raise InputError(
            "bad-input", message, "Give a list of strings, tuples or dicts, or a dict of columns."
        ) from None
    finally:
        draft.unlink(missing_ok=True)


def _name_files(cells: list[Any]) -> bool:
    return all(isinstance(cell, str) and os.path.isfile(cell) for cell in cells)  # noqa: PTH113 - takes any string


def chosen_splits(data: Any, split: Split) -> list[str]:
    """Return the splits that are read, if the data has such."""
    is_dataset_dict = type(data).__name__.endswith("DatasetDict")
    if is_dataset_dict or (isinstance(data, Mapping) and are_splits([*map(str, data)])):
        return choose_splits(list(data), split, f"The {type(data).__name__}")
    return []


def _tables(data: Any, split: Split) -> Iterator[Any]:
    """Yield the data as Arrow tables or batches. No library is imported for its type."""
    import pyarrow

    if isinstance(data, Texts):
        documents = iter([data.documents] if isinstance(data.documents, str) else data.documents)
        while batch := list(islice(documents, _BATCH_ROWS)):
            yield pyarrow.table({"text": pyarrow.array(batch, pyarrow.large_string())})
    elif names := chosen_splits(data, split):
        for name in names:
            yield from _tables(data[name], split)
    elif hasattr(data, "with_format"):
        # The features hold the names of classes.
        metadata = data.features.arrow_schema.metadata if data.features else None
        yield from (table.replace_schema_metadata(metadata) for table in data.with_format("arrow").iter(_BATCH_ROWS))
    elif isinstance(data, Mapping):
        yield _table(_columns([data]) if not any(map(_is_collection, data.values())) else data.items())
    elif hasattr(data, "reset_index"):  # pandas, whose index is no column
        yield _table(data.items() if data.ndim == 2 else [("text", data)])
    elif hasattr(data, "__arrow_c_stream__"):
        yield pyarrow.table(data if hasattr(data, "columns") else {"text": pyarrow.chunked_array(data)})
    else:
        yield _table(_columns([row._asdict() if hasattr(row, "_asdict") else row for row in data]))


def _is_collection(value: Any) -> bool:
    return isinstance(value, Collection) and not isinstance(value, str | bytes)


def _columns(rows: list[Any]) -> Iterable[tuple[Any, Any]]:
    """Return the names and cells of the columns, given rows that are all texts, all dicts or all tuples."""
    if not any(map(_is_collection, rows)):
        return [("text", rows)]
    if all(isinstance(row, Mapping) for row in rows):
        return [(name, [row.get(name) for row in rows]) for name in dict.fromkeys(chain.from_iterable(rows))]
    if any(isinstance(row, Mapping) or not _is_collection(row) for row in rows):
        raise TypeError("its rows must be all strings, all tuples or all dicts")
    if len(set(map(len, rows))) > 1:
        raise TypeError("its rows differ in length")
    are_columns = len(rows) <= _MOST_UNNAMED_COLUMNS < len(rows[0])  # as in (texts, labels)
    return enumerate(rows if are_columns else zip(*rows, strict=True), 1)


def _table(columns: Iterable[tuple[Any, Any]]) -> Any:
    import pyarrow

    arrays = {}
    for name, cells in columns:
        if str(name) in arrays or not _is_collection(cells):
            raise TypeError(f"{name!r} is not the name of one whole column")
        # As `DataFrame.to_dict` writes a column.
        values = list(cells.values()) if isinstance(cells, Mapping) else cells
        try:
            arrays[str(name)] = pyarrow.array(values, from_pandas=True)  # which takes NaN for a missing value
        except pyarrow.ArrowException:  # of several types, so read as a CSV file would hold them
            arrays[str(name)] = pyarrow.array([None if _is_missing(value) else str(value) for value in values])
    return pyarrow.table(arrays)


def _is_missing(value: Any) -> bool:
    return value is None or (not isinstance(value, str) and str(value) in ("nan", "<NA>", "NaT"))
