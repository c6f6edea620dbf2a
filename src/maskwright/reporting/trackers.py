"""Hands a run's numbers to TensorBoard, and to experiment trackers, each in a process that follows `events.jsonl`."""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any

from maskwright.telemetry import jsonl
from maskwright.telemetry.events import Eval, Event, Finding, Resume, Start, Step, Usage
from maskwright.telemetry.log import Log

# How long a finished run waits for its trackers to catch up. A guess.
_LAST_WAIT_SECONDS = 30
_CLIENTS = "maskwright.reporting.tracker_clients"


def scalars_of(event: Step | Eval | Usage) -> dict[str, float]:
    """Return the event's values by tag, as the trackers and TensorBoard plot them."""
    if isinstance(event, Usage):
        return {
            "usage/memory": event.memory,
            "usage/device_memory": event.device_memory,
            "usage/waiting_share": event.waiting_share,
        }
    if isinstance(event, Step):
        scalars = {
            "train/loss": event.loss,
            "train/lr": event.lr,
            "train/grad_norm": event.grad_norm,
            "train/tokens_per_second": event.tokens_per_second,
        }
        if len(event.losses) > 1:
            scalars |= {f"train/loss_{name}": loss for name, loss in event.losses.items()}
        return scalars
    scalars = {"eval/loss": event.loss, "eval/baseline": event.baseline, "eval/accuracy": event.accuracy}
    scalars |= {f"eval/{name}": value for name, value in event.metrics.items()}
    scalars |= {f"eval/loss_{name}": scores["loss"] for name, scores in event.objectives.items()}
    return scalars


class TensorBoard:
    """A listener that writes a TensorBoard file. It is only a view, so a failed write never stops the run."""

    def __init__(self, run: Path) -> None:
        # These are too slow to import with the module, and at the first step memory may be short.
        from tensorboard.compat.proto import event_pb2
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._record_class = event_pb2.Event
        self._writer_class = RecordWriter
        self.path = run / "tensorboard" / f"events.out.tfevents.{int(time.time())}.{os.getpid()}"
        self._file: IO[bytes] | None = None

    def __call__(self, event: Event) -> None:
        if isinstance(event, Resume):  # makes TensorBoard forget the later steps
            self._write(step=event.step + 1, session_log={"status": "START"})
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
            record = self._record_class(wall_time=time.time(), **fields)
            self._writer_class(self._file).write(record.SerializeToString())


class Trackers:
    """A listener that starts the trackers when training starts, and reports any that fails. Training never waits."""

    def __init__(self, names: Sequence[str], run: Path, log: Log) -> None:
        self._waiting = list(dict.fromkeys(names))
        self._run = run
        self._log = log
        # Earlier commands have sent their own events.
        self._offset = (run / jsonl.NAME).stat().st_size if (run / jsonl.NAME).exists() else 0
        self._running: dict[str, tuple[subprocess.Popen[bytes], IO[bytes]]] = {}

    def __call__(self, event: Event) -> None:
        if isinstance(event, Start):
            while self._waiting:
                self._start(self._waiting.pop())
        elif isinstance(event, Eval):
            self._collect_ended()

    def close(self) -> None:
        """Tell the trackers that no more events will come, and give them a little time."""
        if self._running:
            self._log.note(f"Waiting for {' and '.join(self._running)} to catch up.")
        for process, _ in self._running.values():
            assert process.stdin
            process.stdin.close()
        deadline = time.monotonic() + _LAST_WAIT_SECONDS
        while self._running and time.monotonic() < deadline:
            time.sleep(0.1)
            self._log.beat()
            self._collect_ended()
        while self._running:
            name, (process, output) = self._running.popitem()
            process.kill()
            process.wait()
            output.close()
            self._report(name, f"it had not caught up {_LAST_WAIT_SECONDS} seconds after the run")

    def _start(self, name: str) -> None:
        output = tempfile.TemporaryFile()  # noqa: SIM115
        command = [sys.executable, "-m", _CLIENTS, name, str(self._run), str(self._offset)]
        # In a session of its own, Ctrl-C does not reach it. It ends when its input closes, also if we are killed.
        process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output, stderr=output, start_new_session=True)
        self._running[name] = (process, output)

    def _collect_ended(self) -> None:
        for name in [name for name, (process, _) in self._running.items() if process.poll() is not None]:
            process, output = self._running.pop(name)
            with process, output:
                output.seek(0)
                last_line = output.read().decode(errors="replace").strip().rpartition("\n")[2]
            if process.returncode:
                self._report(name, last_line[:300].rstrip("."))

    def _report(self, name: str, problem: str) -> None:
        fix = f"Check its login and address. Training is not affected, and {jsonl.NAME} has every event."
        message = f"The tracker {name} failed: {problem}."
        self._log.emit(Finding("tracker-failed", "warning", message, fix, subject=name))
