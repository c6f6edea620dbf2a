"""Writes scalars for TensorBoard. It is only a view, so a failed write never stops the run."""

import contextlib
import os
import time
from pathlib import Path
from typing import Any, BinaryIO

from tensorboard.compat.proto import event_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from maskwright.reporting.trackers import scalars_of
from maskwright.telemetry.events import Eval, Event, Resume, Step, Usage


class TensorBoard:
    """A listener that writes step, validation and usage events to a TensorBoard file."""

    def __init__(self, run: Path) -> None:
        self.path = run / "tensorboard" / f"events.out.tfevents.{int(time.time())}.{os.getpid()}"
        self._file: BinaryIO | None = None

    def __call__(self, event: Event) -> None:
        if isinstance(event, Resume):  # makes TensorBoard forget the later steps
            self._write(step=event.step + 1, session_log={"status": event_pb2.SessionLog.START})
        elif isinstance(event, Step | Eval | Usage):
            values = [{"tag": tag, "simple_value": value} for tag, value in scalars_of(event).items()]
            self._write(step=event.step, summary={"value": values})

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _write(self, **fields: Any) -> None:
        """Append one record, creating the file and its header first if need be."""
        with contextlib.suppress(OSError):
            if not self._file:
                self.path.parent.mkdir(exist_ok=True)
                self._file = self.path.open("ab", buffering=0)
                self._write(file_version="brain.Event:2")
            record = event_pb2.Event(wall_time=time.time(), **fields)
            RecordWriter(self._file).write(record.SerializeToString())
