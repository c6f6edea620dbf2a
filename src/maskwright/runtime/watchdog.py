"""A thread that writes this rank's heartbeat, and ends a job that has stalled. It never calls a collective."""

import contextlib
import faulthandler
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from maskwright import units
from maskwright.errors import MaskwrightError
from maskwright.runtime import host
from maskwright.runtime.process_group import ProcessGroup
from maskwright.telemetry import heartbeats
from maskwright.telemetry.heartbeats import Heartbeat
from maskwright.telemetry.log import Log

_TICK = 0.5
_STACKS = "stacks-rank{}.txt"


@contextmanager
def watching(
    folder: Path, timeout: float, log: Log, world: ProcessGroup, give_up: Callable[[MaskwrightError], None]
) -> Iterator[None]:
    """`give_up` reports the error; the process then ends, since its main thread cannot be interrupted."""
    done = threading.Event()
    memory_limit, started = host.memory_limit(), time.time()

    def beat(idle: float) -> Heartbeat:
        stage = ", ".join(filter(None, (log.activity.name, log.activity.detail)))
        heartbeat = Heartbeat(
            world.rank, world.size, socket.gethostname(), os.getpid(), started, time.time(), stage, log.step, idle,
            world.waiting, host.memory_used(), memory_limit,
        )  # fmt: skip
        with contextlib.suppress(OSError):
            heartbeats.write(folder, heartbeat)
        return heartbeat

    def watch() -> None:
        # Ticks are counted, rather than the clock read, so that a suspended laptop does not wake to a timeout.
        beats, cpu, idle = log.beats, time.process_time(), 0.0
        while not done.wait(_TICK):
            # Outside the loop, long calls such as compiling give no beats; there, being busy is progress enough.
            busy = time.process_time() - cpu > 0.1 * _TICK or log.activity.name.startswith("loading")
            advanced = log.beats != beats or (log.stops_at_once and busy and not world.waiting)
            beats, cpu, idle = log.beats, time.process_time(), 0.0 if advanced else idle + _TICK
            own = beat(idle)
            if idle >= timeout and (error := _stall(folder, own, timeout)):
                threading.Timer(10, os._exit, [error.exit_status]).start()  # the report may be stuck as well
                give_up(error)
                os._exit(error.exit_status)

    beat(0)
    thread = threading.Thread(target=watch, daemon=True, name="watchdog")
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()
        heartbeats.remove(folder, world.rank)


def lost_rank(folder: Path, world: ProcessGroup, timeout: float, cause: str) -> MaskwrightError:
    """After a broken collective: the ranks whose heartbeats have stopped. The first to stop is the cause."""
    noticed = time.time()
    time.sleep(4 * _TICK)
    beats = heartbeats.read(folder)
    silent = [beat for beat in beats if beat.rank != world.rank and beat.time < noticed + _TICK]
    ended = sorted({*range(world.size)} - {beat.rank for beat in beats})
    who = min(silent, key=lambda beat: beat.time).describe() if silent else units.ranks(ended) if ended else "a rank"
    error = MaskwrightError(
        "missing-rank",
        f"The job lost {who}." + ("" if silent or ended else f" Every rank is alive, so the network failed: {cause}."),
        "Its own output or the system log gives the cause, often memory. Repeat the command to resume.",
    )
    if stuck := [beat for beat in silent if beat.stuck(timeout)]:  # its own watchdog ended it
        error = _stalled(stuck[0].describe(), stuck[0], folder)
    error.told_elsewhere = not world.is_main and not any(beat.rank == 0 for beat in silent)
    return error


def _stall(folder: Path, own: Heartbeat, timeout: float) -> MaskwrightError | None:
    if own.waiting and own.ranks > 1:
        others = [beat for beat in heartbeats.read(folder) if beat.rank != own.rank]
        culprits = [beat for beat in others if time.time() - beat.time > timeout / 2 + 4 * _TICK or beat.stuck(timeout)]
        if not culprits and not all(beat.waiting and beat.idle > timeout / 2 for beat in others):
            return None  # someone is slow, but working
        who = "; ".join(beat.describe() for beat in culprits[:4]) or (
            f"the network, since all ranks wait ({'; '.join(b.describe() for b in [own, *others][:4])})"
        )
    else:
        who = own.describe()
    with contextlib.suppress(OSError), (folder / _STACKS.format(own.rank)).open("w") as file:
        faulthandler.dump_traceback(file)
    return _stalled(who, own, folder)


def _stalled(who: str, witness: Heartbeat, folder: Path) -> MaskwrightError:
    stacks = folder / _STACKS.format(witness.rank)
    return MaskwrightError(
        "stalled",
        f"No progress for {units.duration(witness.idle)}. Stuck: {who}. Stacks are in {stacks}.",
        "Repeat the command to resume. If one step really takes this long, raise --stall-timeout.",
    )
