"""Stopping on a signal. The handler sets a flag, which the work checks where stopping is safe."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType
from typing import Any

from maskwright.errors import Stopped

_STOPPING = ("SIGTERM", "SIGINT", "SIGUSR1")


@dataclass
class StopFlag:
    """Holds the name of the signal that asked this process to stop, once one has."""

    signal: str | None = None
    is_deferred: bool = False
    interrupts: bool = False

    def check(self, doing: str) -> None:
        """Raise `Stopped` if a signal has come. `doing` completes "Stopped while ..."."""
        if self.signal and not self.is_deferred:
            raise Stopped("stopped", f"Stopped by {self.signal} while {doing}.", "Repeat the command to resume.")

    @contextmanager
    def deferred(self) -> Iterator[None]:
        """Make `check` pass, for work that reads `signal` itself and saves before it stops."""
        self.is_deferred = True
        try:
            yield
        finally:
            self.is_deferred = False

    @contextmanager
    def at_once(self, doing: str) -> Iterator[None]:
        """Let a signal interrupt the block: for a library's long call, which cannot check, and loses nothing."""
        try:
            self.interrupts = True
            self.check(doing)
            yield
        except KeyboardInterrupt:
            self.signal = self.signal or "SIGINT"
        finally:
            self.interrupts = False
        self.check(doing)


@contextmanager
def handled() -> Iterator[StopFlag]:
    """Install the handlers, and yield the flag that they set.

    A lost terminal (SIGHUP) is ignored. A repeated signal changes nothing, since launchers deliver some twice.
    """
    stop = StopFlag()

    def request_stop(number: int, _frame: FrameType | None) -> None:
        stop.signal = signal.Signals(number).name
        if stop.interrupts:
            stop.interrupts = False
            raise KeyboardInterrupt  # which libraries let through, and clean up after

    handlers: dict[str, Any] = dict.fromkeys(_STOPPING, request_stop)
    handlers["SIGHUP"] = signal.SIG_IGN
    previous = {}
    if threading.current_thread() is threading.main_thread():
        for name, handler in handlers.items():
            if number := getattr(signal, name, None):
                previous[number] = signal.signal(number, handler)
    try:
        yield stop
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
