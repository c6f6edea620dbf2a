"""Turns data in memory into Arrow tables. No library is imported for its type."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import chain, islice
from typing import Any

from maskwright.data.readers import splits
from maskwright.data.readers.input_file import Split
from maskwright.texts import Texts

_BATCH_ROWS = 1000
# A text, its pair and a label.
_MOST_UNNAMED_COLUMNS = 3


def chosen_splits(data: Any, split: Split) -> list[str]:
    """Return the splits that are read, if the data has such."""
    is_dataset_dict = type(data).__name__.endswith("DatasetDict")
    if is_dataset_dict or (isinstance(data, Mapping) and splits.are_splits([*map(str, data)])):
        return splits.choose(list(data), split, f"The {type(data).__name__}")
    return []


def tables(data: Any, split: Split) -> Iterator[Any]:
    """Yield the data as Arrow tables or batches."""
    import pyarrow

    if isinstance(data, Texts):
        documents = iter([data.documents] if isinstance(data.documents, str) else data.documents)
        while batch := list(islice(documents, _BATCH_ROWS)):
            yield pyarrow.table({"text": pyarrow.array(batch, pyarrow.large_string())})
    elif names := chosen_splits(data, split):
        for name in names:
            yield from tables(data[name], split)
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
