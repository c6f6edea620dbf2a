"""Scalars for TensorBoard. It is only a view, so a failed write never stops the run."""

import contextlib
import os
import time
from pathlib import Path
from typing import Any, BinaryIO

from tensorboard.compat.proto import event_pb2
from tensorboard.summary.writer.record_writer import RecordWriter

from maskwright.telemetry.events import Eval, Event, Resume, Step, Usage


class TensorBoard:
    def __init__(self, run: Path) -> None:
        self.path = run / "tensorboard" / f"events.out.tfevents.{int(time.time())}.{os.getpid()}"
        self._file: BinaryIO | None = None

    def __call__(self, event: Event) -> None:
        if isinstance(event, Resume):  # makes TensorBoard forget the later steps
            self._write(step=event.step + 1, session_log={"status": event_pb2.SessionLog.START})
        elif isinstance(event, Step | Eval | Usage):
            values = [{"tag": tag, "simple_value": value} for tag, value in _scalars(event).items()]
            self._write(step=event.step, summary={"value": values})

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _write(self, **fields: Any) -> None:
        with contextlib.suppress(OSError):
            if not self._file:
                self.path.parent.mkdir(exist_ok=True)
                self._file = self.path.open("ab", buffering=0)
                self._write(file_version="brain.Event:2")
            RecordWriter(self._file).write(event_pb2.Event(wall_time=time.time(), **fields).SerializeToString())


def _scalars(event: Step | Eval | Usage) -> dict[str, float]:
    if isinstance(event, Usage):
        return {f"usage/{name}": getattr(event, name) for name in ("memory", "device_memory", "waiting_share")}
    if isinstance(event, Step):
        parts = {f"train/loss/{name}": loss for name, loss in event.losses.items() if len(event.losses) > 1}
        return {
            f"train/{name}": getattr(event, name) for name in ("loss", "lr", "grad_norm", "tokens_per_second")
        } | parts
    scores = {"loss": event.loss, "baseline": event.baseline, "accuracy": event.accuracy, **event.metrics}
    scores |= {f"loss/{name}": values["loss"] for name, values in event.objectives.items()}
    return {f"eval/{name}": value for name, value in scores.items()}
