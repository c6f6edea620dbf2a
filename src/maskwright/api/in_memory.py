"""Saves data from memory as Arrow files, so that workers, ranks and resuming treat it as any other file."""

import hashlib
import os
from collections.abc import Collection, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeAlias

from maskwright import files
from maskwright.api.inputs import are_paths
from maskwright.data.readers import splits
from maskwright.data.readers.input_file import Split
from maskwright.errors import InputError, first_line
from maskwright.run import output_folder
from maskwright.texts import Texts

# `Texts`, a list, a dict, a `datasets` data set, or a pandas, Arrow or Polars table. None of those libraries is
# imported for its type.
InMemory: TypeAlias = Any
_FOLDER = ".data"
_BATCH_ROWS = 1000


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
    is_dataset = type(data).__module__.partition(".")[0] == "datasets"
    is_table = hasattr(data, "__arrow_c_stream__") or hasattr(data, "tolist")
    return isinstance(data, Texts | Mapping) or is_dataset or is_table


def chosen_splits(data: Any, split: Split) -> list[str]:
    """Return the splits that are read, if the data has such."""
    if isinstance(data, Mapping) and (
        type(data).__name__.endswith("DatasetDict") or splits.are_splits([*map(str, data)])
    ):
        return splits.choose(list(data), split, f"The {type(data).__name__}")
    return []


def _save(data: Any, split: Split, folder: Path) -> Path:
    import pyarrow

    draft = folder / f".{os.getpid()}.partial"
    try:
        tables = _tables(data, split)
        first = next(tables, None)
        if first is None or not len(first):
            raise InputError("empty-input", f"The {type(data).__name__} has no rows.", "Give data that has.")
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
        raise InputError("bad-input", message, "Give text as strings, and one type of value in each column.") from None
    finally:
        draft.unlink(missing_ok=True)


def _tables(data: Any, split: Split) -> Iterator[Any]:
    """Yield the data as Arrow tables or batches."""
    import pyarrow

    if isinstance(data, Texts):
        documents = iter([data.documents] if isinstance(data.documents, str) else data.documents)
        while batch := list(islice(documents, _BATCH_ROWS)):
            yield pyarrow.table({"text": pyarrow.array(batch, pyarrow.large_string())})
    elif names := chosen_splits(data, split):
        for name in names:
            yield from _tables(data[name], split)
    elif isinstance(data, Mapping):
        is_one_row = any(isinstance(cells, str) for cells in data.values())
        yield _table({name: [cells] if is_one_row else cells for name, cells in data.items()})
    elif hasattr(data, "with_format"):
        # The features hold the names of classes.
        metadata = data.features.arrow_schema.metadata if data.features else None
        yield from (table.replace_schema_metadata(metadata) for table in data.with_format("arrow").iter(_BATCH_ROWS))
    elif not hasattr(data, "columns"):  # rows, or a single column
        is_arrow = hasattr(data, "__arrow_c_stream__")
        yield pyarrow.table({"text": pyarrow.chunked_array(data)}) if is_arrow else _table(_columns([*data]))
    elif hasattr(data, "reset_index"):  # pandas would make its index a column
        yield pyarrow.Table.from_pandas(data, preserve_index=False)
    else:
        yield pyarrow.table(data)


def _columns(rows: list[Any]) -> dict[str, list[Any]]:
    """Return the columns of rows that are all dicts, all tuples or all texts."""
    if all(isinstance(row, Mapping) for row in rows):
        return {name: [row.get(name) for row in rows] for name in dict.fromkeys(chain.from_iterable(rows))}
    if any(isinstance(row, str | Mapping) or not isinstance(row, Collection) for row in rows):
        if not all(isinstance(row, str) for row in rows):
            raise TypeError("its rows must be all strings, all tuples or all dicts")
        return {"text": rows}
    if len(set(map(len, rows))) > 1:
        raise TypeError("its rows differ in length")
    return {str(number): list(cells) for number, cells in enumerate(zip(*rows, strict=True), 1)}


def _table(columns: Mapping[Any, Any]) -> Any:
    import pyarrow

    # `from_pandas` takes NaN among strings for a missing value.
    return pyarrow.table({str(name): pyarrow.array(cells, from_pandas=True) for name, cells in columns.items()})
