"""Checksums of a corpus's files, block by block, and memory maps that verify each block when it is first read."""

import mmap
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from maskwright.errors import InputError

# A stored format. Reading one sequence verifies a whole block, so blocks are small.
BLOCK_BYTES = 1 << 16
CHECKSUM = np.dtype("<u4")
# A file up to this size is verified when it is opened, which takes hundredths of a second.
EAGER_BYTES = 64 << 20


def of_file(path: Path, beat: Callable[[], None]) -> np.ndarray:
    """Return the CRC-32 of each of a file's blocks, calling `beat` after each."""
    values = []
    with path.open("rb") as file:
        while block := file.read(BLOCK_BYTES):
            values.append(zlib.crc32(block))
            beat()
    return np.array(values, CHECKSUM)


def damaged(folder: Path, cause: str) -> InputError:
    message = f"The corpus in {folder} is damaged: {cause}."
    return InputError("damaged-corpus", message, "Copy it again, or delete it and prepare it anew.")


class MappedFile:
    """A read-only memory map of a file, which remembers the blocks that it has yet to verify."""

    def __init__(self, path: Path, checksums: np.ndarray | None) -> None:
        """Without `checksums`, as in corpora from before there were any, nothing is verified."""
        self.path = path
        self._checksums = np.zeros(0, CHECKSUM) if checksums is None else checksums
        self._unverified = np.ones(len(self._checksums), bool)
        self.content: mmap.mmap | bytes = b""
        if path.stat().st_size:
            with path.open("rb") as file:
                self.content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            self._advise("MADV_RANDOM", 0, len(self.content))  # rows are scattered, so reading ahead only fills memory
        if checksums is not None and len(checksums) != len(range(0, len(self.content), BLOCK_BYTES)):
            raise damaged(path.parent, f"{path.name} has the wrong length")
        if len(self.content) <= EAGER_BYTES:
            self.verify(np.arange(len(self._checksums)))

    def array(self, dtype: np.dtype[Any], window: slice = slice(None)) -> np.ndarray:
        """Return the file, or a window of its items, as an array."""
        whole = np.frombuffer(self.content, dtype)
        if not self._unverified.any():
            return whole[window]
        lazy = whole[window].view(_VerifyingArray)
        lazy.source = (self, window.start or 0)
        return lazy

    def verify(self, blocks: np.ndarray) -> None:
        """Raise an error if any of these blocks fails its checksum."""
        for block in np.unique(blocks[self._unverified[blocks]]).tolist():
            start = block * BLOCK_BYTES
            self._advise("MADV_WILLNEED", start, BLOCK_BYTES)
            if zlib.crc32(self.content[start : start + BLOCK_BYTES]) != self._checksums[block]:
                raise damaged(self.path.parent, f"{self.path.name} fails its checksum after byte {start:,}")
            self._unverified[block] = False

    def _advise(self, advice: str, start: int, length: int) -> None:
        if isinstance(self.content, mmap.mmap) and hasattr(mmap, advice):  # Windows takes no advice
            self.content.madvise(getattr(mmap, advice), start, length)


class _VerifyingArray(np.ndarray):
    """An array over a `MappedFile`. Indexing and searching verify what they read, and return plain arrays."""

    # The file, and the index there of this array's first item. NumPy's own copies have none.
    source: tuple[MappedFile, int] | None = None

    def __getitem__(self, index: Any) -> Any:
        values = np.asarray(self)[index]
        if self.source and np.size(values):
            file, first = self.source
            per_block = BLOCK_BYTES // self.itemsize
            if isinstance(index, slice):
                items = range(len(self))[index]
                low, high = sorted((items[0], items[-1]))
                file.verify(np.arange((first + low) // per_block, (first + high) // per_block + 1))
            else:
                file.verify((first + np.ravel(index) % len(self)) // per_block)
        return values

    def searchsorted(self, *arguments: Any, **options: Any) -> Any:
        """Search, and verify the two items around each result: if they are sound, so is the result."""
        found = np.asarray(self).searchsorted(*arguments, **options)
        self[np.clip([found - 1, found], 0, len(self) - 1)]
        return found
