"""Output folders: one owner at a time, nobody's files overwritten, and nothing left by a refused command."""

import contextlib
import shutil
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from maskwright.errors import InputError
from maskwright.runtime import launchers
from maskwright.telemetry import heartbeats

_LOCK = ".lock"


@contextmanager
def created(folder: Path) -> Iterator[None]:
    """Create the folder and its parents, and afterwards remove those of them that are new and still empty."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise _unwritable(folder, error) from None
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            for path in missing:
                path.rmdir()


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Hold the folder's lock. The system drops it when this process ends, however that happens."""
    lock = filelock.FileLock(folder / _LOCK)
    try:
        lock.acquire(timeout=1)
    except filelock.Timeout:
        raise _taken(folder) from None
    except OSError as error:
        raise _unwritable(folder, error) from None
    except NotImplementedError:  # some cluster file systems have no locks
        if any(beat.rank == 0 and beat.is_alive() for beat in heartbeats.read(folder)):
            raise _taken(folder) from None
    try:
        yield
    finally:
        if [path.name for path in folder.iterdir()] == [_LOCK]:
            (folder / _LOCK).unlink()
        lock.release()


def refuse_to_overwrite(folder: Path, names: Iterable[str]) -> None:
    for name in names:
        if (folder / name).exists():
            message = f"{folder} already holds {name}, which this command would overwrite."
            raise InputError("output-exists", message, "Give another --out, or move that away.")


def remove(folder: Path, names: Iterable[str]) -> None:
    for path in (folder / name for name in names):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink(missing_ok=True)


def _unwritable(folder: Path, error: OSError) -> InputError:
    cause = "it is a file" if folder.is_file() else error.strerror
    return InputError("bad-output", f"Cannot write in {folder}: {cause}.", "Give another --out.")


def _taken(folder: Path) -> InputError:
    owner = next(iter(heartbeats.read(folder)), None)
    who = f"process {owner.pid} on {owner.host}" if owner else "another process"
    launcher = launchers.detect().launcher
    owner_is_established = owner and time.time() - owner.started > 30
    if launcher != "none" and not owner_is_established:
        message = f"{launcher} started this process as a rank 0, but {who} has just claimed {folder} as rank 0 too."
        return InputError("launcher-conflict", message, launchers.ONE_JOB)
    fix = f"Watch it with `maskwright status {folder}`, or give another --out."
    return InputError("already-running", f"{folder} is in use by {who}.", fix)
