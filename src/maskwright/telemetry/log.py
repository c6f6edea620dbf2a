"""The handle through which working code reports: events, the current stage, and signs of life."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import Enum, auto

from maskwright.telemetry.events import Event, Note, Stage


class StageKind(Enum):
    """How a stage shows that it is making progress."""

    # Long calls, such as compiling, give no beats, so using the CPU counts too.
    COMPUTING = auto()
    # Waits for a disk or a download, and shows nothing.
    LOADING = auto()
    # Beats once a micro-batch.
    TRAINING = auto()


@dataclass
class Activity:
    """The current stage, and how far it has come."""

    name: str
    total: float | None = None
    kind: StageKind = StageKind.COMPUTING
    # What `done` counts, which is shown where there is no total.
    unit: str = "characters"
    done: float = 0
    detail: str = ""
    since: float = field(default_factory=time.monotonic)


class Log:
    """Passes events to its listeners. Without any it is silent, so library code and tests can always pass one."""

    def __init__(self) -> None:
        self.listeners: list[Callable[[Event], None]] = []
        self.activity = Activity("starting")
        self.beats = 0
        self.step = 0
        # Whether the terminal shows anything; in a job, only rank 0's does.
        self.speaks = True
        self._lock = threading.RLock()

    def emit(self, event: Event) -> None:
        with self._lock:
            for listener in self.listeners:
                listener(event)

    def note(self, message: str) -> None:
        self.emit(Note(message))

    def stage(
        self, name: str, total: float | None = None, kind: StageKind = StageKind.COMPUTING, unit: str = "characters"
    ) -> None:
        """Begin a stage. With a `total`, calls to `advance` fill its progress bar."""
        self.activity = Activity(name, total, kind, unit)
        self.emit(Stage(name))
        self.beat()

    def advance(self, amount: float) -> None:
        self.activity.done += amount
        self.beat()

    def beat(self, detail: str = "") -> None:
        """Tell the watchdog that the work has moved on."""
        self.activity.detail = detail
        self.beats += 1
