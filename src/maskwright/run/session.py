"""What surrounds every command that takes time: progress on stderr, stopping on a signal, and its job's ranks."""

import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from maskwright import units
from maskwright.config.request import Request
from maskwright.config.schema import Settings
from maskwright.errors import MaskwrightError
from maskwright.reporting import terminal
from maskwright.runtime import host, launchers, signals, watchdog
from maskwright.runtime.context import RankContext, RunContext
from maskwright.runtime.process_group import ConnectionLost, ProcessGroup
from maskwright.runtime.signals import StopFlag
from maskwright.telemetry.history import History
from maskwright.telemetry.log import Log, StageKind
from maskwright.version import __version__

if TYPE_CHECKING:
    from maskwright.runtime.device import Device

# Between the ranks of one job.
_MAY_DIFFER = ("device", "threads", "workers", "processes", "stall_timeout")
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

    @property
    def alone(self) -> RankContext:
        """The context of work that this process does by itself, without a device."""
        return RankContext(ProcessGroup(), self.log, self.stop)

    def inference_context(self, settings: Settings) -> RunContext:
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


@contextmanager
def as_rank(
    context: RankContext, device: "Device | None", given: Request, folder: Path, on_stall: FatalHandler
) -> Iterator[None]:
    """Join the other ranks, if there are any, and run the block under the watchdog."""
    world = context.world
    timeout = units.parse_duration(given.get("stall_timeout", Settings().stall_timeout))
    with watchdog.watching(folder, timeout, context.log, world, on_stall):
        try:
            with ExitStack() as stack:
                if world.size > 1:
                    stack.enter_context(_joined(context, device, given, folder, timeout))
                with world.sharing_errors():
                    yield
        except ConnectionLost as lost:
            context.log.beats += 1  # finding the cause is progress, not a stall of this rank
            raise watchdog.lost_rank(folder, world, timeout, str(lost)) from None


@contextmanager
def _joined(
    context: RankContext, device: "Device | None", given: Request, folder: Path, timeout: float
) -> Iterator[None]:
    """Form the job, refuse ranks that do not belong together, and find out whether they share the folder."""
    from maskwright.runtime import rendezvous  # loads torch

    shared = {key: value for key, value in given.items() if key not in _MAY_DIFFER}
    me = rendezvous.Member(
        host=socket.gethostname(),
        device=device.name if device else "cpu",
        uuid=device.uuid if device else None,
        request=shared | {"version": __version__},
    )
    with rendezvous.joined(context, me, device.kind if device else "cpu", folder, timeout) as members:
        with context.world.sharing_errors():
            context.log.note(rendezvous.table(members))
            rendezvous.check_members(members)
            apart = rendezvous.ranks_without_folder(context, folder)
        context.world.shares_folder = not apart
        if apart:
            context.log.note(
                f"{folder} is another folder for {units.ranks(apart)}. Rank 0's holds the results, so a later job "
                "resumes only if its rank 0 has that folder, or if --out is a bucket."
            )
        yield
