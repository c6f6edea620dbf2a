"""Packs several examples into each row of a batch, so that little of it is padding."""

import math
from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from maskwright.data.sampling.packing import IGNORE, Rows
from maskwright.tasks.dataset import Example

# Attention over a row of this many tokens for each unit of the model's width takes as long as all else. Found by trial.
_TOKENS_THAT_DOUBLE_THE_COST = 3
_WORTH_A_SHAPE = 0.97


class Arrangement(NamedTuple):
    """Which examples each row holds, in order. Rows may be empty."""

    members: list[list[int]]
    length: int
    # The most examples that a row has room for.
    slots: int


def first_fit(sizes: Sequence[int], length: int, slots: int | None = None) -> Arrangement:
    """Put each example, longest first, in the first row that has room for it."""
    members: list[list[int]] = []
    room: list[int] = []
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        size = sizes[index]
        row = next((row for row, left in enumerate(room) if left >= size), len(room))
        if row == len(room):
            members.append([])
            room.append(length)
        members[row].append(index)
        room[row] = 0 if len(members[row]) == slots else room[row] - size
    return Arrangement(members, length, slots or max(map(len, members)))


def cheapest(sizes: Sequence[int], longest_row: int, width: int) -> Arrangement:
    """Weigh padding against the attention that longer rows take.

    Shapes are rounded to a few, since oneDNN compiles kernels for each, and so that threads get equal shares.
    """

    def cost(rows: int, length: int) -> float:
        return rows * length * (1 + length / (_TOKENS_THAT_DOUBLE_THE_COST * width))

    best = Arrangement([[index] for index in range(len(sizes))], min(_round_up(max(sizes)), longest_row), 1)
    best = _with_rows(best, _round_up(len(sizes)))
    longest, total = max(sizes), sum(sizes)
    for rows in sorted({_round_up(even, digits=3) for even in range(2, len(sizes), 2)}, reverse=True):
        length = _round_up(max(longest, math.ceil(total / rows)))
        while length <= longest_row and cost(rows, length) < _WORTH_A_SHAPE * cost(len(best.members), best.length):
            if len((tried := first_fit(sizes, length, 2 * math.ceil(len(sizes) / rows))).members) <= rows:
                best = _with_rows(tried, rows)
            length = _round_up(length + 1)
    return best


def _round_up(number: int, digits: int = 4) -> int:
    """Keep so many binary digits. Four add a twentieth on average."""
    step = 1 << max(0, number.bit_length() - digits)
    return step * math.ceil(number / step)


def fixed(sizes: Sequence[int], length: int, most_examples: int) -> Arrangement:
    """Return one of a few shapes, as a graph or a compiler needs: a power of two of rows, each of this length."""
    rows = 1
    while True:
        slots = min(most_examples, 2 * math.ceil(most_examples / rows))
        if rows * length >= sum(sizes) and len((tried := first_fit(sizes, length, slots)).members) <= rows:
            return _with_rows(tried, rows)
        rows = 2 * rows if 2 * rows < most_examples else most_examples


def _with_rows(arrangement: Arrangement, rows: int) -> Arrangement:
    return arrangement._replace(members=arrangement.members + [[]] * (rows - len(arrangement.members)))


def pack(examples: Sequence[Example], arrangement: Arrangement, pad_id: int, by_slot: Collection[str] = ()) -> Rows:
    """Write each example's arrays from the place where it starts in its row; those named in `by_slot`, in its slot.

    Adds `documents` and `positions` [rows, length], and `starts` [rows, slots]. Documents count a row's slots from 1.
    """
    members, length, slots = arrangement
    order = [index for row in members for index in row]
    sizes = np.array([size_of(examples[index], by_slot) for index in order])
    counts = np.array([len(row) for row in members])
    row_of = np.repeat(np.arange(len(members)), counts)
    first_in_row = (counts.cumsum() - counts)[row_of]
    slot_of = np.arange(len(order)) - first_in_row
    laid_end_to_end = sizes.cumsum() - sizes
    starts = laid_end_to_end - laid_end_to_end[first_in_row]

    def by_place(parts: Sequence[np.ndarray], filler: int) -> np.ndarray:
        values = np.concatenate(parts)
        lengths = np.array([len(part) for part in parts])
        places = np.arange(len(values)) + np.repeat(row_of * length + starts - (lengths.cumsum() - lengths), lengths)
        packed = np.full((len(members) * length, *values.shape[1:]), filler, values.dtype)
        packed[places] = values
        return packed.reshape(len(members), length, *values.shape[1:])

    def in_slots(values: np.ndarray, filler: int) -> np.ndarray:
        packed = np.full((len(members), slots, *values.shape[1:]), filler, values.dtype)
        packed[row_of, slot_of] = values
        return packed

    fillers = {"ids": pad_id, "labels": IGNORE, "texts": -1}
    rows = {"starts": in_slots(starts, 0), "positions": by_place([np.arange(size) for size in sizes], 0)}
    rows["documents"] = by_place(
        [np.full(len(examples[at]["ids"]), 1 + slot) for at, slot in zip(order, slot_of, strict=True)], 0
    )
    for name in examples[0]:
        parts = [examples[index][name] for index in order]
        filler = fillers.get(name, 0)
        rows[name] = in_slots(np.array(parts), filler) if name in by_slot else by_place(parts, filler)
    return rows


def size_of(example: Example, by_slot: Collection[str] = ()) -> int:
    """Return the places that an example takes. A tree's phrases may outnumber its tokens."""
    return max(len(values) for name, values in example.items() if name not in by_slot)
