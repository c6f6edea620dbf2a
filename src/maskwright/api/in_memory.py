"""Saves data from memory as Arrow files, so that workers, ranks and resuming treat it as any other file."""

import hashlib
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import chain, islice
from pathlib import Path
from typing import Any, TypeAlias

from maskwright import files
from maskwright.data.readers import splits
from maskwright.data.readers.input_file import Split
from maskwright.errors import InputError, first_line
from maskwright.run import output_folder
from maskwright.texts import Texts

# `Texts`, a `datasets` data set, or a pandas, Arrow or Polars table. None of those libraries is imported for its type.
InMemory: TypeAlias = Any
_FOLDER = ".data"
_BATCH_ROWS = 1000


@contextmanager
def as_files(train: Any, valid: Any, out: Path, keep: bool = False) -> Iterator[tuple[Any, Any]]:
    """Yield the two inputs, with the path of a file under `out` in place of each that is in memory.

    The files are named by their content. They go when the block ends, unless they are to be kept and it is not refused.
    """
    if not (_is_in_memory(train) or _is_in_memory(valid)):
        yield train, valid
        return
    folder = out / _FOLDER
    with output_folder.created(folder), ExitStack() as removal:
        earlier = set(folder.iterdir())

        def saved(data: Any, split: Split) -> Any:
            if not _is_in_memory(data):
                return data
            path = _save(data, split, folder)
            if path not in earlier:
                removal.callback(path.unlink, missing_ok=True)
            return path

        try:
            yield saved(train, "train"), saved(valid, "valid")
        except InputError:
            keep = False
            raise
        finally:
            if keep:
                removal.pop_all()


def _is_in_memory(data: Any) -> bool:
    is_dataset = type(data).__module__.partition(".")[0] == "datasets"
    return isinstance(data, Texts) or is_dataset or hasattr(data, "__arrow_c_stream__")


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
            path = folder / f"{hashlib.file_digest(file, 'sha256').hexdigest()[:16]}.arrow"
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
    elif isinstance(data, dict):  # a DatasetDict
        for name in splits.choose(list(data), split, f"The {type(data).__name__}"):
            yield from _tables(data[name], split)
    elif hasattr(data, "with_format"):
        # The features hold the names of classes.
        metadata = data.features.arrow_schema.metadata if data.features else None
        yield from (table.replace_schema_metadata(metadata) for table in data.with_format("arrow").iter(_BATCH_ROWS))
    elif not hasattr(data, "columns"):  # a single column
        yield pyarrow.table({"text": pyarrow.chunked_array(data)})
    elif hasattr(data, "reset_index"):  # pandas would make its index a column
        yield pyarrow.Table.from_pandas(data, preserve_index=False)
    else:
        yield pyarrow.table(data)
