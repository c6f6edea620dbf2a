"""This process as one rank of a job of any size: it has a heartbeat, and ends when the others do."""

import socket
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from maskwright import units
from maskwright.config.request import Request
from maskwright.config.schema import Settings
from maskwright.run.session import FatalHandler
from maskwright.runtime import watchdog
from maskwright.runtime.context import RankContext
from maskwright.runtime.process_group import ConnectionLost
from maskwright.version import __version__

if TYPE_CHECKING:
    from maskwright.runtime.device import Device

_MAY_DIFFER = ("device", "threads", "workers", "processes", "stall_timeout")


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
