"""Stateless random numbers: every draw is a hash of what it is for, so any row can be built at any time.

The hash, the permutation and the string keys given to `hashed` ("order", "choose", ...) are a stored format. A
checkpoint records how far the data has been read, not the data, so changing any of them changes what a resumed run
trains on. NumPy's generators are avoided because their streams may change between releases.
"""

import zlib
from collections.abc import Sequence

import numpy as np

Key = int | str | np.ndarray


def hashed(*keys: Key) -> np.ndarray:
    """64 random bits for each combination of the keys, which broadcast like arrays. SplitMix64's mixer."""
    state = np.zeros(1, np.uint64)
    for key in keys:
        value = np.asarray(zlib.crc32(key.encode()) if isinstance(key, str) else key).astype(np.uint64)
        state = state + (value.reshape(value.shape or 1) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ state >> np.uint64(30)) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ state >> np.uint64(27)) * np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return state


def uniform(*keys: Key) -> np.ndarray:
    """Strictly between 0 and 1."""
    return np.asarray(((hashed(*keys) >> np.uint64(12)) + 0.5) / 2**52)


def shuffled(indices: np.ndarray, size: int, *keys: Key) -> np.ndarray:
    """Where each index lands in an endless series of permutations of range(size), one for each pass.

    A Feistel network permutes the next power of four; results past the end go through it again.
    """
    half = np.uint64(max(1, ((size - 1).bit_length() + 1) // 2))
    low = (np.uint64(1) << half) - np.uint64(1)
    round_keys = hashed(*keys, indices // size, np.arange(4)[:, None])
    values = (indices % size).astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        left, right = values[pending] >> half, values[pending] & low
        for key in round_keys[:, pending]:
            mixed = (right + key) * np.uint64(0xBF58476D1CE4E5B9)
            mixed = (mixed ^ mixed >> np.uint64(29)) * np.uint64(0x94D049BB133111EB)
            left, right = right, left ^ (mixed >> np.uint64(32) & low)
        values[pending] = left << half | right
        pending = pending[values[pending] >= size]
    return np.asarray(values, np.int64)


class Mixture:
    """Deals rows to streams in proportion to their weights, evenly, and numbers each stream's rows from zero."""

    def __init__(self, weights: Sequence[float]) -> None:
        shares = np.array(weights, float) / sum(weights)
        period = min(max(4096, int(4 / shares.min())), 1 << 20) if len(shares) > 1 else 1
        self._slots = np.maximum(1, np.round(shares * period)).astype(np.int64)
        streams = np.repeat(np.arange(len(shares)), self._slots)
        turns = np.concatenate([np.arange(slots) for slots in self._slots])
        order = np.argsort((turns + 0.5) / self._slots[streams], kind="stable")
        self._streams, self._turns = streams[order], turns[order]

    def __call__(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        cycle, slot = np.divmod(rows, len(self._streams))
        streams = self._streams[slot]
        return streams, cycle * self._slots[streams] + self._turns[slot]
