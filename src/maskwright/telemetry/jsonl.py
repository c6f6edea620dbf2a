"""Writes and reads `events.jsonl`, a run's event log."""

import contextlib
import mmap
import os
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path

from maskwright.errors import InputError
from maskwright.telemetry import events
from maskwright.telemetry.events import End, Event, Start
from maskwright.telemetry.history import THINNED_LENGTH, History

NAME = "events.jsonl"
# Room that is set aside for a run's last events, in case the disk is full or rank 0 is stuck. Otherwise blank.
_RESERVE = ".maskwright-reserve"
_RESERVE_BYTES = 4096

# A longer log is sampled, so that `status` stays quick. These sizes are guesses.
_READ_WHOLE_BYTES = 2_000_000
_TAIL_BYTES = 100_000
_SAMPLES_PER_USAGE_EVENT = 8
_USAGE_SEARCH_BYTES = 100_000
_LONGEST_TORN_LINE = 1 << 20

# Both match the line break before a line that `events.encode` wrote.
_BEFORE_RARE_EVENT = re.compile(rb'\n\{"event": "(?!step"|usage")')
_BEFORE_USAGE_EVENT = b'\n{"event": "usage"'


class EventFile:
    """A listener that appends each event to the run's log.

    What cannot be written, as on a full disk, is kept and tried again with the next event.
    An existing log is left alone until training starts again, so that a refused command changes nothing.
    """

    def __init__(self, run: Path) -> None:
        self.path = run / NAME
        self._held_back = self.path.exists()
        self._pending = bytearray()
        self._descriptor: int | None = None

    def __call__(self, event: Event) -> None:
        self._pending += events.encode(event).encode() + b"\n"
        if isinstance(event, Start | End) or not self._held_back:
            self._write()
        if isinstance(event, End) and self._pending:
            write_to_reserve(self.path.parent, bytes(self._pending))

    def _write(self) -> None:
        self._held_back = False
        with contextlib.suppress(OSError):
            if self._descriptor is None:
                self._descriptor = self._open()
            while self._pending:
                written = os.write(self._descriptor, self._pending)
                del self._pending[:written]

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)
            if not self._pending:
                self.path.with_name(_RESERVE).unlink(missing_ok=True)

    def _open(self) -> int:
        """Open the log for appending, after cutting off a last line that a kill left torn."""
        with self.path.open("ab+") as file:
            tail_start = file.seek(max(0, file.tell() - _LONGEST_TORN_LINE))
            whole_line_bytes = file.read().rfind(b"\n") + 1
            file.truncate(tail_start + whole_line_bytes)
        with contextlib.suppress(OSError):
            self.path.with_name(_RESERVE).write_bytes(b" " * _RESERVE_BYTES)
        return os.open(self.path, os.O_WRONLY | os.O_APPEND | getattr(os, "O_BINARY", 0))


def write_to_reserve(run: Path, lines: bytes) -> None:
    """Keep the last of these encoded events beside the log. They overwrite in place, which needs no new room."""
    with contextlib.suppress(OSError), (run / _RESERVE).open("r+b") as reserve:
        reserve.write(lines[-_RESERVE_BYTES:].ljust(_RESERVE_BYTES))


def is_ours(path: Path, *, may_be_torn: bool = False) -> bool:
    """Say whether a file starts as only our logs do; or, if it `may_be_torn`, with a part of that."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        line = file.readline(_LONGEST_TORN_LINE)
    if not line.endswith(b"\n"):
        return may_be_torn and b'{"event": "'.startswith(line[:11])
    event = events.decode(line)
    return event is not None and line.startswith(f'{{"event": "{event.kind}", "time": {event.time},'.encode())


def read_history(path: Path, history: History) -> History:
    """Add a log's events to the history, and return it."""
    reserve = path.with_name(_RESERVE)
    last_lines = reserve.read_bytes().splitlines() if path.name == NAME and reserve.is_file() else []
    for line in chain(_lines(path), last_lines):
        if event := events.decode(line):
            history.add(event)
    if history.start and history.start.format > events.FORMAT:
        raise InputError("newer-format", f"{path} was written by a newer Maskwright.", "Upgrade Maskwright.")
    return history


def _lines(path: Path) -> Iterator[bytes]:
    """Yield all lines of a short log; of a long one, a sample and then all of the tail."""
    size = path.stat().st_size
    with path.open("rb") as file:
        if size <= _READ_WHOLE_BYTES:
            yield from file
            return
        with mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ) as text:
            tail_start = _line_start(text, size - _TAIL_BYTES)
            for start in _sampled_line_starts(text, tail_start):
                end = text.find(b"\n", start)
                yield text[start:end]
            yield from text[tail_start:].splitlines()


def _sampled_line_starts(text: mmap.mmap, end: int) -> list[int]:
    """Return the offsets, before `end`, of every rare event and of an even sample of the step and usage events."""
    rare = [match.start() + 1 for match in _BEFORE_RARE_EVENT.finditer(text, 0, end)]
    evenly_spaced = [_line_start(text, end * index // THINNED_LENGTH) for index in range(THINNED_LENGTH)]
    # Nearly every line is a step, so usage events have to be searched for. A miss gives offset 0, the first line.
    usage = [
        text.find(_BEFORE_USAGE_EVENT, start, start + _USAGE_SEARCH_BYTES) + 1
        for start in evenly_spaced[::_SAMPLES_PER_USAGE_EVENT]
    ]
    return sorted(start for start in {*rare, *evenly_spaced, *usage} if start < end)


def _line_start(text: mmap.mmap, offset: int) -> int:
    """Return where the line that holds this offset begins."""
    return text.rfind(b"\n", 0, offset) + 1
