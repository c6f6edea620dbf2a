"""Rows of tokens with a teacher's outputs for them, kept on disk so that memory does not grow with them.

    NAME.tokens    `TOKEN` records, row after row
    NAME.outputs   for each target, what the teacher's output layer read and what it gave
    NAME.ends      for each row, the number of tokens and of targets up to its end
    NAME.json      what the rows are, how many of them have outputs, and the files' checksums

A target is a row, or for a tagger each of its marked tokens. Outputs are appended, so a stopped teacher goes on.
"""

import json
import os
import zlib
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from maskwright.storage import files, output_folder
from maskwright.tasks.dataset import Example

# Marked are the tokens that a tagger labels, or that an embedding model pools.
TOKEN = np.dtype([("ids", "<i4"), ("segments", "u1"), ("is_marked", "?")])
_FORMAT_KEY = "maskwright_transfer_set"
_PARTS = ("tokens", "ends", "outputs")


def as_tokens(row: Example) -> np.ndarray:
    tokens = np.zeros(len(row["ids"]), TOKEN)
    tokens["ids"] = row["ids"]
    tokens["segments"] = row.get("segments", 0)
    pooled = slice(row["unpooled"][0] if "unpooled" in row else 0, None)
    tokens["is_marked"][row.get("firsts", pooled)] = True
    return tokens


class TransferSet:
    """It has no rows until `open` has found them or `write` has written them."""

    def __init__(self, stem: Path, width: int, num_labels: int, by_token: bool) -> None:
        self.by_token = by_token
        self.dtype = np.dtype([("features", "<f2", (width,)), ("logits", "<f4", (num_labels,))])
        self._paths = {part: stem.with_suffix(f".{part}") for part in (*_PARTS, "json")}
        self._index: dict[str, Any] = {}
        self._ends = np.zeros((1, 2), "<i8")

    def __len__(self) -> int:
        return len(self._ends) - 1

    @property
    def lengths(self) -> np.ndarray:
        return np.diff(self._ends[:, 0])

    @property
    def rows_done(self) -> int:
        """How many of the first rows have their outputs."""
        return int(self._index["rows_done"])

    @property
    def bytes_to_come(self) -> int:
        return int(self._ends[-1, 1]) * self.dtype.itemsize - self._bytes_done

    @property
    def _bytes_done(self) -> int:
        return int(self._ends[self.rows_done, 1]) * self.dtype.itemsize

    def open(self, fingerprint: str, *, check: bool = True) -> bool:
        """Say whether these rows are there, whole. The check also cuts off the outputs of an unfinished `append`."""
        with suppress(OSError, ValueError, LookupError):
            self._index = self._stored_index()
            if self._index["fingerprint"] != fingerprint:
                return False
            self._ends = np.fromfile(self._paths["ends"], "<i8").reshape(-1, 2)
            if check and self._paths["outputs"].stat().st_size > self._bytes_done:
                os.truncate(self._paths["outputs"], self._bytes_done)
            return not check or all(files.checksum(self._paths[part]) == self._index[part] for part in _PARTS)
        return False

    def write(self, fingerprint: str, chunks: Iterable[Sequence[np.ndarray]]) -> None:
        """Start anew with these rows, which have no outputs yet."""
        folder = self._paths["json"].parent
        for path in () if self._stored_index() else filter(Path.exists, self._paths.values()):
            raise output_folder.would_overwrite(path)
        folder.mkdir(parents=True, exist_ok=True)
        self._save_index({"fingerprint": None})
        sizes = [np.zeros((1, 2), "<i8")]
        with self._paths["tokens"].open("wb") as file:
            for rows in filter(len, chunks):
                file.write(np.concatenate(rows).tobytes())
                sizes.append(np.array([(len(row), row["is_marked"].sum() if self.by_token else 1) for row in rows]))
        self._ends = np.concatenate(sizes).cumsum(0).astype("<i8")
        self._paths["ends"].write_bytes(self._ends.tobytes())
        self._paths["outputs"].write_bytes(b"")
        checksums = {part: files.checksum(self._paths[part]) for part in _PARTS}
        self._save_index({"fingerprint": fingerprint, "rows_done": 0, **checksums})

    def append(self, outputs: Sequence[np.ndarray]) -> None:
        """Store the outputs of the next rows."""
        content = np.concatenate(outputs).tobytes()
        with self._paths["outputs"].open("ab") as file:
            file.write(content)
        progress = {"rows_done": self.rows_done + len(outputs), "outputs": zlib.crc32(content, self._index["outputs"])}
        self._save_index(self._index | progress)

    def tokens(self, rows: Iterable[int]) -> list[np.ndarray]:
        return self._read("tokens", TOKEN, self._ends[:, 0], rows)

    def outputs(self, rows: Iterable[int]) -> list[np.ndarray]:
        """Return each row's. Those that the teacher has not reached, as in a dry run, are zeros."""
        return self._read("outputs", self.dtype, self._ends[:, 1], rows)

    def _read(self, part: str, dtype: np.dtype, ends: np.ndarray, rows: Iterable[int]) -> list[np.ndarray]:
        # Not a memory map, whose pages would count as the process's memory.
        found = []
        with self._paths[part].open("rb", buffering=0) as file:
            for row in rows:
                found.append(np.zeros(ends[row + 1] - ends[row], dtype))
                file.seek(ends[row] * dtype.itemsize)
                file.readinto(found[-1].view(np.uint8).data)
        return found

    def _stored_index(self) -> dict[str, Any]:
        with suppress(OSError, ValueError, LookupError, TypeError):
            return dict(json.loads(self._paths["json"].read_bytes())[_FORMAT_KEY])
        return {}

    def _save_index(self, index: dict[str, Any]) -> None:
        # Whatever a crash leaves unwritten fails its checksum.
        files.write_atomically(self._paths["json"], json.dumps({_FORMAT_KEY: index}))
        self._index = index
