"""Stateless random numbers: every draw is a hash of what it is for, so any row can be built at any time.

The hash, the permutation and the string keys given to `hashed` ("order", "choose", ...) are a stored format. A
checkpoint records how far the data has been read, not the data, so changing any of them changes what a resumed run
trains on. NumPy's generators are avoided because their streams may change between releases.
"""

import zlib
from collections.abc import Sequence

import numpy as np

Key = int | str | np.ndarray
_FEISTEL_ROUNDS = 4


def hashed(*keys: Key) -> np.ndarray:
    """Return 64 random bits for each combination of the keys, which broadcast like arrays.

    Each key is mixed in with SplitMix64's increment and finaliser, whose constants these are.
    """
    state = np.zeros(1, np.uint64)
    for key in keys:
        number = zlib.crc32(key.encode()) if isinstance(key, str) else key
        # NumPy warns when scalars overflow, but lets arrays wrap around.
        value = np.atleast_1d(number).astype(np.uint64)
        state = state + (value + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15)
        state = (state ^ (state >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
        state = (state ^ (state >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
        state ^= state >> np.uint64(31)
    return state


def uniform(*keys: Key) -> np.ndarray:
    """Return a uniform random number, strictly between 0 and 1, for each combination of the keys."""
    top_52_bits = hashed(*keys) >> np.uint64(12)
    return np.asarray((top_52_bits + 0.5) / 2**52)


def shuffled(indices: np.ndarray, size: int, *keys: Key) -> np.ndarray:
    """Return where each index lands in an endless series of permutations of range(size), one for each epoch.

    A Feistel network permutes the next power of four; results past the end go through it again (cycle walking).
    """
    half_bits = np.uint64(max(1, ((size - 1).bit_length() + 1) // 2))
    epochs = indices // size
    round_keys = hashed(*keys, epochs, np.arange(_FEISTEL_ROUNDS)[:, None])
    values = (indices % size).astype(np.uint64)
    pending = np.arange(len(values))
    while len(pending):
        values[pending] = _feistel(values[pending], round_keys[:, pending], half_bits)
        pending = pending[values[pending] >= size]
    return np.asarray(values, np.int64)


def _feistel(values: np.ndarray, round_keys: np.ndarray, half_bits: np.uint64) -> np.ndarray:
    """Permute numbers of `2 * half_bits` bits. `round_keys` is [rounds, values]."""
    half_mask = (np.uint64(1) << half_bits) - np.uint64(1)
    left = values >> half_bits
    right = values & half_mask
    for key in round_keys:
        mixed = (right + key) * np.uint64(0xBF58476D1CE4E5B9)
        mixed = (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0x94D049BB133111EB)
        left, right = right, left ^ ((mixed >> np.uint64(32)) & half_mask)
    return np.asarray((left << half_bits) | right)


class Mixture:
    """Assigns rows to streams in proportion to their weights, and numbers each stream's rows from zero.

    The assignment is a repeating cycle of slots, in which each stream's slots are evenly spaced.
    """

    def __init__(self, weights: Sequence[float]) -> None:
        shares = np.array(weights, float) / sum(weights)
        period = 1
        if len(shares) > 1:
            # Long enough to give the rarest stream four slots. That number and both bounds are guesses.
            period = min(max(4096, int(4 / shares.min())), 1 << 20)
        self._slots = np.maximum(1, np.round(shares * period)).astype(np.int64)
        streams = np.repeat(np.arange(len(shares)), self._slots)
        turns = np.concatenate([np.arange(slots) for slots in self._slots])
        place_in_cycle = (turns + 0.5) / self._slots[streams]
        order = np.argsort(place_in_cycle, kind="stable")
        self._streams = streams[order]
        self._turns = turns[order]

    def __call__(self, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each row's stream, and its number within that stream."""
        cycle, slot = np.divmod(rows, len(self._streams))
        streams = self._streams[slot]
        return streams, cycle * self._slots[streams] + self._turns[slot]
