"""The handle through which working code reports: events, the current stage, and signs of life."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from maskwright.errors import Stopped
from maskwright.telemetry.events import Event, Note, Stage


@dataclass
class Activity:
    name: str
    total: float | None = None
    done: float = 0
    detail: str = ""
    since: float = field(default_factory=time.monotonic)


class Log:
    """With no listeners it is silent, so library code and tests can always pass one."""

    def __init__(self) -> None:
        self.listeners: list[Callable[[Event], None]] = []
        self.activity = Activity("starting")
        self.beats = 0
        self.step = 0
        # Whether the terminal shows anything; in a job, only rank 0's does.
        self.speaks = True
        self.stop_signal: str | None = None
        # While training, a stop waits for the step's end and a checkpoint.
        self.stops_at_once = True
        self._lock = threading.RLock()

    def emit(self, event: Event) -> None:
        with self._lock:
            for listener in self.listeners:
                listener(event)

    def note(self, message: str) -> None:
        self.emit(Note(message))

    def stage(self, name: str, total: float | None = None) -> None:
        self.activity = Activity(name, total)
        self.emit(Stage(name))
        self.beat()

    def advance(self, amount: float) -> None:
        self.activity.done += amount
        self.beat()

    def beat(self, detail: str = "") -> None:
        self.activity.detail = detail
        self.beats += 1
        if self.stop_signal and self.stops_at_once:
            raise Stopped(
                "stopped",
                f"Stopped by {self.stop_signal} while {self.activity.name}.",
                "Repeat the command to resume.",
            )
