"""Writes this rank's heartbeat, and ends a job that has stalled. It never calls a collective."""

import contextlib
import faulthandler
import os
import socket
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from pathlib import Path
from typing import TypeVar

from maskwright import units
from maskwright.errors import MaskwrightError
from maskwright.runtime import host
from maskwright.runtime.process_group import ProcessGroup
from maskwright.telemetry import heartbeats
from maskwright.telemetry.heartbeats import Heartbeat
from maskwright.telemetry.log import Log, StageKind

T = TypeVar("T")
_TICK = 0.5
# A disk that takes longer over a small file counts as hung. A guess.
DISK_SECONDS = 4
_STACKS = "stacks-rank{}.txt"


@contextmanager
def watching(
    folder: Path, timeout: float, log: Log, world: ProcessGroup, on_stall: Callable[[MaskwrightError], None]
) -> Iterator[None]:
    """Write heartbeats during the block, and on a stall call `on_stall` and end the process.

    The process has to end, since its main thread cannot be interrupted.
    """
    done = threading.Event()
    memory_limit = host.memory_limit()
    started = time.time()

    # Ticks are counted, rather than the clock read, so that a suspended laptop does not wake to a timeout.
    idle = 0.0
    written = threading.Event()

    def heartbeat() -> Heartbeat:
        return Heartbeat(
            rank=world.rank,
            ranks=world.size,
            host=socket.gethostname(),
            pid=os.getpid(),
            started=started,
            time=time.time(),
            stage=", ".join(filter(None, (log.activity.name, log.activity.detail))),
            step=log.step,
            idle=idle,
            waiting=world.waiting,
            memory=host.memory_used(),
            memory_limit=memory_limit,
        )

    def write() -> None:
        while True:
            with contextlib.suppress(OSError):
                heartbeats.write(folder, heartbeat())
            written.set()
            if done.wait(_TICK):
                heartbeats.remove(folder, world.rank)
                return

    def watch() -> None:
        nonlocal idle
        beats = log.beats
        cpu_time = time.process_time()
        while not done.wait(_TICK):
            used_cpu = time.process_time() - cpu_time > 0.1 * _TICK
            advanced = log.beats != beats or (_is_busy(log.activity.kind, used_cpu) and not world.waiting)
            idle = 0.0 if advanced else idle + _TICK
            beats = log.beats
            cpu_time = time.process_time()
            if idle >= timeout and (error := _stall_or_hung_disk(folder, heartbeat(), world, timeout)):
                threading.Timer(10, os._exit, [error.exit_status]).start()  # the report may be stuck as well
                on_stall(error)
                os._exit(error.exit_status)

    # Two threads, since a hung mount blocks whichever touches it, for ever.
    threads = [threading.Thread(target=work, daemon=True, name="watchdog") for work in (write, watch)]
    for thread in threads:
        thread.start()
    written.wait(DISK_SECONDS)
    try:
        yield
    finally:
        done.set()
        for thread in threads:
            thread.join(DISK_SECONDS)


def unless_hung(work: Callable[[], T], seconds: float = DISK_SECONDS) -> T:
    """Return the result of work that touches the disk, or raise TimeoutError and leave it behind."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except Exception as error:
            result.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return result.result(seconds)


def _is_busy(stage: StageKind, used_cpu: bool) -> bool:
    """Say whether a stage that gave no beat counts as making progress."""
    return stage is StageKind.LOADING or (stage is StageKind.COMPUTING and used_cpu)


def lost_rank(folder: Path, world: ProcessGroup, timeout: float, cause: str) -> MaskwrightError:
    """Return the error for a broken collective. It names a rank whose heartbeat no longer changes, by any clock."""
    time.sleep(_TICK)  # for a last heartbeat that is on its way
    earlier = heartbeats.read(folder)
    time.sleep(4 * _TICK)
    beats = heartbeats.read(folder)
    silent = [beat for beat in beats if beat.rank != world.rank and beat in earlier]
    ended = sorted({*range(world.size)} - {beat.rank for beat in beats})
    if silent:
        message = f"The job lost {min(silent, key=lambda beat: beat.time).describe()}."
    elif not world.shares_folder:
        message = f"The job lost a rank on another host, or the network failed: {cause}."
    elif ended:
        message = f"The job lost {units.ranks(ended)}."
    else:
        message = f"The job lost a rank. Every rank is alive, so the network failed: {cause}."
    fix = "Its own output or the system log gives the cause, often memory. Repeat the command to resume."
    error = MaskwrightError("missing-rank", message, fix)
    if stuck := [beat for beat in silent if beat.stuck(timeout)]:  # its own watchdog ended it
        error = _stalled(stuck[0].describe(), stuck[0], folder)
    error.told_elsewhere = not world.is_main and not any(beat.rank == 0 for beat in silent)
    return error


def _stall_or_hung_disk(folder: Path, own: Heartbeat, world: ProcessGroup, timeout: float) -> MaskwrightError | None:
    try:
        return unless_hung(lambda: _stall(folder, own, world, timeout), 4 * _TICK + DISK_SECONDS)
    except TimeoutError:
        message = f"No progress for {units.duration(own.idle)}, and {folder} does not answer. Stuck: {own.describe()}."
        return MaskwrightError(
            "stalled", message, "Check that mount and its server, then repeat the command to resume."
        )


def _stall(folder: Path, own: Heartbeat, world: ProcessGroup, timeout: float) -> MaskwrightError | None:
    """Dump this rank's stacks and return the error for a stall; None if it only waits for a slow rank."""
    if own.waiting and own.ranks > 1:
        earlier = heartbeats.read(folder)
        time.sleep(4 * _TICK)
        others = [beat for beat in heartbeats.read(folder) if beat.rank != own.rank]
        # Unchanged and old: either alone could come from a slow disk, or from a clock that is behind.
        silent = [beat for beat in others if beat in earlier and abs(time.time() - beat.time) > timeout / 2]
        culprits = [beat for beat in others if beat in silent or beat.stuck(timeout)]
        if not culprits and not all(beat.waiting and beat.idle > timeout / 2 for beat in others):
            return None  # someone is slow, but working
        if culprits:
            who = "; ".join(beat.describe() for beat in culprits[:4])
        elif not world.shares_folder:
            who = f"another host or the network, since this one waits ({own.describe()})"
        else:
            waiting = "; ".join(beat.describe() for beat in [own, *others][:4])
            who = f"the network, since all ranks wait ({waiting})"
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
