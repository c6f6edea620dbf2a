"""Encoded examples, kept in a few flat arrays however many there are."""

import math
from array import array
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, TypeVar, overload

import numpy as np

from maskwright.data.sampling.packing import IGNORE

# One row: `ids`, `labels`, and any other arrays, whose first axis is padded to the batch's longest.
Example = dict[str, np.ndarray]
# Items are encoded this many at a time, or fewer if they are long, which bounds the tokenizer's memory.
CHUNK_ITEMS = 1024
_CHUNK_CHARACTERS = 500_000
_T = TypeVar("_T")


class _Column:
    """The arrays that rows have under one name, end to end, with integers in 32 bits."""

    def __init__(self, first: np.ndarray) -> None:
        self._dtype = first.dtype
        self._shape = (-1, *first.shape[1:])
        self._stored = np.dtype(np.int32) if first.dtype.kind == "i" else first.dtype
        self._content = bytearray()
        self.ends = array("q", [0])

    def append(self, values: np.ndarray) -> None:
        self._content += values.astype(self._stored).tobytes()
        self.ends.append(self.ends[-1] + values.size)

    @property
    def values(self) -> np.ndarray:
        """All of them as they are stored, without a copy."""
        return np.frombuffer(self._content, self._stored)

    def between(self, first_row: int, end_row: int) -> np.ndarray:
        start = self.ends[first_row]
        values = np.frombuffer(self._content, self._stored, self.ends[end_row] - start, start * self._stored.itemsize)
        return values.astype(self._dtype).reshape(self._shape)


class PackedRows(Sequence[Example]):
    """A list of rows that can only grow. Indexing gives copies."""

    def __init__(self) -> None:
        self.columns: dict[str, _Column] = {}

    def append(self, row: Example) -> None:
        if not self.columns:
            self.columns = {name: _Column(values) for name, values in row.items()}
        for name, values in row.items():
            self.columns[name].append(values)

    def extend(self, rows: Iterable[Example]) -> None:
        for row in rows:
            self.append(row)

    def __len__(self) -> int:
        return len(self.columns["ids"].ends) - 1 if self.columns else 0

    @overload
    def __getitem__(self, index: int) -> Example: ...

    @overload
    def __getitem__(self, index: slice) -> list[Example]: ...

    def __getitem__(self, index: int | slice) -> Example | list[Example]:
        if isinstance(index, slice):
            return [self[row] for row in range(len(self))[index]]
        row = range(len(self))[index]
        return {name: column.between(row, row + 1) for name, column in self.columns.items()}

    def select(self, rows: np.ndarray, names: Collection[str]) -> list[Example]:
        """Return these rows, with those of the named arrays that they have."""
        columns = [(name, column) for name, column in self.columns.items() if name in names]
        return [{name: column.between(row, row + 1) for name, column in columns} for row in rows.tolist()]


@dataclass
class Dataset:
    """A file's examples: `items` as they were read, and the `rows` that encode them. A long item may have several."""

    items: list[Any]
    rows: PackedRows = field(default_factory=PackedRows)
    truncated: int = 0
    # How many rows each item has.
    row_counts: "array[int]" = field(default_factory=lambda: array("i"))
    # Where an item's rows have one label and their outputs are averaged: each row's share. Otherwise empty.
    weights: "array[float]" = field(default_factory=lambda: array("f"))

    def add(self, rows: Iterable[Example], is_truncated: bool = False, weights: Iterable[float] = ()) -> None:
        """Append the next item's rows."""
        before = len(self.rows)
        self.rows.extend(rows)
        self.row_counts.append(len(self.rows) - before)
        self.truncated += is_truncated
        self.weights.extend(weights)

    def extend(self, other: "Dataset") -> None:
        """Append the rows of the next items."""
        self.rows.extend(other.rows)
        self.row_counts.extend(other.row_counts)
        self.truncated += other.truncated
        self.weights.extend(other.weights)

    def by_item(self, values: Iterable[_T]) -> Iterator[list[_T]]:
        """Group values, of which each row has one, by their item."""
        remaining = iter(values)
        return (list(islice(remaining, count)) for count in self.row_counts)

    @property
    def all_fit(self) -> bool:
        """Whether each item is one whole row."""
        return not self.truncated and len(self.rows) == len(self.row_counts)

    @property
    def is_averaged(self) -> bool:
        """Whether any item has several rows with one label."""
        return len(self.weights) > len(self.row_counts)

    @property
    def targets(self) -> np.ndarray:
        labels = self.rows.columns["labels"].between(0, len(self.rows))
        return labels[self.example_edges[:-1]] if self.is_averaged else labels

    @property
    def example_edges(self) -> np.ndarray:
        """The first row of each example that has a loss of its own, and then the end. Averaged rows make one."""
        return np.cumsum([0, *self.row_counts]) if self.is_averaged else np.arange(len(self.rows) + 1)

    @property
    def example_lengths(self) -> np.ndarray:
        return np.add.reduceat(self.lengths, self.example_edges[:-1]) if self.is_averaged else self.lengths

    def means(self, outputs: Sequence[np.ndarray]) -> np.ndarray:
        """Return the rows' outputs [targets, labels] as one array, with the mean of those that are averaged."""
        joined = np.concatenate(outputs)
        if not self.is_averaged:
            return joined
        return np.add.reduceat(joined * np.array(self.weights)[:, None], self.example_edges[:-1])

    @property
    def lengths(self) -> np.ndarray:
        """Each row's number of tokens."""
        ends = np.array(self.rows.columns["ids"].ends if self.rows.columns else [0])
        return np.asarray(ends[1:] - ends[:-1])

    @property
    def longest(self) -> int:
        """The `seq_len` that every row needs. The labels of a tree's phrases may outnumber its tokens."""
        labels = self.rows.columns["labels"]
        most_labels = np.diff(labels.ends).max() // math.prod(self.rows[0]["labels"].shape[1:])
        return int(max(self.lengths.max(), most_labels + 2))

    def scored(self, logits: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """Return, of each row's logits, those of the targets that have a label; and those labels."""
        labels = self.targets
        joined = self.means([each[: len(row["labels"])] for row, each in zip(self.rows, logits, strict=True)])
        has_label = (labels != IGNORE).reshape(len(labels), -1).all(1)
        return joined[has_label], labels[has_label]


def chunks(items: Iterable[_T], characters: Callable[[_T], int] = lambda _: 0) -> Iterator[list[_T]]:
    chunk: list[_T] = []
    size = 0
    for item in items:
        chunk.append(item)
        size += characters(item)
        if len(chunk) == CHUNK_ITEMS or size >= _CHUNK_CHARACTERS:
            yield chunk
            chunk, size = [], 0
    if chunk:
        yield chunk
