"""Signals only set a flag. The work looks at it where stopping is safe."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from maskwright.telemetry.log import Log

_STOPPING = ("SIGTERM", "SIGINT", "SIGUSR1")


@contextmanager
def handled(log: Log) -> Iterator[None]:
    """A lost terminal (SIGHUP) is ignored. A repeated signal changes nothing: launchers deliver some twice."""

    def request_stop(number: int, _frame: FrameType | None) -> None:
        log.stop_signal = signal.Signals(number).name

    handlers = {**dict.fromkeys(_STOPPING, request_stop), "SIGHUP": signal.SIG_IGN}
    in_main_thread = threading.current_thread() is threading.main_thread()
    numbers = {name: getattr(signal, name) for name in handlers if in_main_thread and hasattr(signal, name)}
    previous = {number: signal.signal(number, handlers[name]) for name, number in numbers.items()}  # type: ignore[arg-type]
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler or signal.SIG_DFL)
