"""Saves data from memory as Arrow files, so that workers, ranks and resuming treat it as any other file."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain
from pathlib import Path
from typing import Any, TypeAlias

from maskwright.api import arrow_tables
from maskwright.api.inputs import are_paths
from maskwright.data.readers.input_file import Split
from maskwright.errors import InputError, first_line
from maskwright.storage import files, output_folder
from maskwright.texts import Texts

# `Texts`, rows, a dict of columns or of splits, a `datasets` data set, or a pandas, Arrow or Polars table.
InMemory: TypeAlias = Any
_FOLDER = ".data"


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
        tables = arrow_tables.tables(data, split)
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
