"""What surrounds every command that takes time: progress on stderr, and stopping on a signal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING

from maskwright.errors import MaskwrightError
from maskwright.reporting import terminal
from maskwright.runtime import host, launchers, signals
from maskwright.runtime.context import RunContext
from maskwright.runtime.process_group import ProcessGroup
from maskwright.runtime.signals import StopFlag
from maskwright.telemetry.history import History
from maskwright.telemetry.log import Log, StageKind

if TYPE_CHECKING:
    from maskwright.config.schema import Settings

# Reports the error of a stalled process, which cannot raise it, and then ends.
FatalHandler = Callable[[MaskwrightError], None]


def _print_error(error: MaskwrightError) -> None:
    print(error, file=sys.stderr, flush=True)


# The command line sets this, since it calls the public functions and they take no such argument.
default_fatal_handler: ContextVar[FatalHandler] = ContextVar("default_fatal_handler", default=_print_error)


@dataclass(frozen=True)
class Session:
    log: Log
    # The log's events so far, as the health checks and the display need them.
    history: History
    stop: StopFlag
    on_fatal: FatalHandler

    def announce_torch(self) -> None:
        """Say that torch is about to be imported, which takes seconds, unless it already is."""
        if "torch" not in sys.modules:
            self.log.stage("loading PyTorch", kind=StageKind.LOADING)

    def inference_context(self, settings: "Settings") -> RunContext:
        """Open a device for a command that runs a model in this process alone."""
        from maskwright.runtime import device  # loads torch

        world = ProcessGroup()
        kind = device.choose_kind(settings.device, self.log, insist=False)
        return RunContext(world, self.log, self.stop, device.open_device(kind, settings, world))


@contextmanager
def open_session(on_fatal: FatalHandler | None = None) -> Iterator[Session]:
    host.set_torch_environment()
    history = History()
    log = Log()
    log.speaks = launchers.detect().rank == 0
    log.listeners.append(history.add)
    with signals.handled() as stop, terminal.showing(log, history):
        yield Session(log, history, stop, on_fatal or default_fatal_handler.get())
        # A signal that came too late for the work must still stop whatever the caller does next.
        stop.check(log.activity.name)
