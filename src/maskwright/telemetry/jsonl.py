"""The writer of `events.jsonl`."""

import contextlib
import os
from pathlib import Path

from maskwright.telemetry import events
from maskwright.telemetry.events import End, Event, Start

NAME = "events.jsonl"


class EventFile:
    """What cannot be written, as on a full disk, is kept and tried again with the next event.

    An existing log is left alone until training starts again, so that a refused command changes nothing.
    """

    def __init__(self, run: Path) -> None:
        self.path = run / NAME
        self._held = self.path.exists()
        self._pending = bytearray()
        self._descriptor: int | None = None

    def __call__(self, event: Event) -> None:
        self._pending += events.encode(event).encode() + b"\n"
        if isinstance(event, Start | End) or not self._held:
            self._write()

    def _write(self) -> None:
        self._held = False
        with contextlib.suppress(OSError):
            if self._descriptor is None:
                self._descriptor = self._open()
            while self._pending:
                del self._pending[: os.write(self._descriptor, self._pending)]

    def close(self) -> None:
        if self._descriptor is not None:
            os.close(self._descriptor)

    def _open(self) -> int:
        """Cuts off a line that a kill left torn."""
        with self.path.open("ab+") as file:
            start = file.seek(max(0, file.tell() - (1 << 20)))
            file.truncate(start + file.read().rfind(b"\n") + 1)
        return os.open(self.path, os.O_WRONLY | os.O_APPEND | getattr(os, "O_BINARY", 0))
