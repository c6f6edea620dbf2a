"""This process as one rank of a job, of any size: it has a heartbeat, and ends when the others do."""

import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from maskwright import units
from maskwright.config.request import Request, make_settings
from maskwright.errors import MaskwrightError
from maskwright.runtime import watchdog
from maskwright.runtime.process_group import ConnectionLost, ProcessGroup
from maskwright.telemetry.log import Log
from maskwright.version import __version__

if TYPE_CHECKING:
    from maskwright.runtime.device import Device

_MAY_DIFFER = ("device", "threads", "workers", "processes", "stall_timeout")


@contextmanager
def as_rank(
    world: ProcessGroup,
    request: Request,
    folder: Path,
    device: "Device | None",
    log: Log,
    give_up: Callable[[MaskwrightError], None],
) -> Iterator[None]:
    timeout = units.parse_duration(make_settings(request).stall_timeout)
    with watchdog.watching(folder, timeout, log, world, give_up):
        try:
            with ExitStack() as stack:
                if world.size > 1:
                    from maskwright.runtime import rendezvous

                    shared = {key: value for key, value in request.items() if key not in _MAY_DIFFER}
                    name, uuid, kind = (device.name, device.uuid, device.kind) if device else ("cpu", None, "cpu")
                    me = rendezvous.Member(socket.gethostname(), name, uuid, shared | {"version": __version__})
                    stack.enter_context(rendezvous.joined(world, me, kind, folder, timeout, log))
                with world.sharing_errors():
                    yield
        except ConnectionLost as lost:
            log.beats += 1  # finding the cause is progress, not a stall of this rank
            raise watchdog.lost_rank(folder, world, timeout, str(lost)) from None
