"""Output folders: one owner at a time, nobody's files overwritten, and nothing left by a refused command."""

import contextlib
import errno
import os
import re
import shutil
import socket
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from maskwright.errors import InputError
from maskwright.runtime import launchers
from maskwright.storage import files, ownership
from maskwright.storage.ownership import LOCK
from maskwright.telemetry import heartbeats

# What flock gives on a file system without it, such as Lustre mounted with `noflock`.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_CAN_DELETE_OPEN_FILES = os.name != "nt"
# Ten heartbeats.
_WATCH_SECONDS = 5


@contextmanager
def created(folder: Path) -> Iterator[None]:
    """Create the folder and its parents, and afterwards remove those of them that are new and still empty."""
    if folder.parts and re.fullmatch(r"[a-zA-Z][\w+.-]+:", folder.parts[0]):
        message = f"--out starts with {folder.parts[0]}//, but this command writes only local folders."
        raise InputError("bad-output", message, "Name one. `prepare`, `pretrain` and `finetune` also take buckets.")
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise files.unwritable(folder, error) from None
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            for path in missing:
                path.rmdir()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder's lock. The system drops it when this process ends, however that happens."""
    is_new = not (folder / LOCK).exists()
    if _is_foreign_lock(folder / LOCK):
        raise ownership.would_overwrite(folder / LOCK)
    # The fallback is a marker file, which would outlast a killed job on another host.
    lock = filelock.FileLock(folder / LOCK, fallback_to_soft=False)
    try:
        lock.acquire(timeout=1)
    except filelock.Timeout:
        raise _taken(folder) from None
    except (OSError, NotImplementedError) as error:
        if isinstance(error, OSError) and error.errno not in _NO_LOCKS:
            raise files.unwritable(folder, error) from None
        if _has_live_owner(folder):
            raise _taken(folder) from None
    try:
        yield
    finally:
        # Where possible it is deleted while held, so that nobody else locks it meanwhile.
        if is_new and _CAN_DELETE_OPEN_FILES:
            (folder / LOCK).unlink(missing_ok=True)
        lock.release()
        if is_new and not _CAN_DELETE_OPEN_FILES:
            with contextlib.suppress(OSError):
                (folder / LOCK).unlink()


def _has_live_owner(folder: Path) -> bool:
    """Say whether a rank 0 is at work in the folder: on another host, by whether its heartbeat still changes."""
    owner = next((beat for beat in heartbeats.read(folder) if beat.rank == 0), None)
    if not owner or owner.host == socket.gethostname():
        return bool(owner and owner.is_alive())
    time.sleep(_WATCH_SECONDS)
    return any(beat.rank == 0 and beat != owner for beat in heartbeats.read(folder))


def remove(folder: Path, names: Iterable[str]) -> None:
    for path in (folder / name for name in names):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)


def _is_foreign_lock(path: Path) -> bool:
    """Say whether locking would empty someone's file. Ours is empty or, without flock, has a process id."""
    try:
        return not re.match(rb"\Z|\d+\n", path.read_bytes())
    except OSError:
        return False


def _taken(folder: Path) -> InputError:
    owner = next(iter(heartbeats.read(folder)), None)
    who = f"process {owner.pid} on {owner.host}" if owner else "another process"
    launcher = launchers.detect().launcher
    owner_is_established = owner and time.time() - owner.started > 30
    if launcher != "none" and not owner_is_established:
        message = f"{launcher} started this process as a rank 0, but {who} has just claimed {folder} as rank 0 too."
        return InputError("launcher-conflict", message, launchers.ONE_JOB)
    wait = f"Watch it with `maskwright status {folder}`" if owner else "Wait for it to end"
    fix = f"{wait}, or give another --out."
    return InputError("already-running", f"{folder} is in use by {who}.", fix)
