"""Output folders: one owner at a time, nobody's files overwritten, and nothing left by a refused command.

A hidden marker lists the checksums of the files that we wrote, which tells them from those that someone else has added
or changed. While a file is being replaced it has two, so that a kill never makes it look like the user's. A corpus
needs no marker, since its index does the same.
"""

import errno
import json
import os
import re
import socket
import time
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from maskwright.errors import InputError
from maskwright.runtime import launchers
from maskwright.storage import files, upgrade
from maskwright.telemetry import heartbeats

Kind = Literal["run", "export", "corpus", "report", "predictions"]
Checksums = dict[str, list[int]]
_LOCK = ".lock"
# What flock gives on a file system without it, such as Lustre mounted with `noflock`.
_NO_LOCKS = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP)
_CAN_DELETE_OPEN_FILES = os.name != "nt"
# Ten heartbeats.
_WATCH_SECONDS = 5


@dataclass(frozen=True)
class OutputFolder:
    """One kind of output in one folder, which may also hold other kinds, and the user's own files."""

    path: Path
    kind: Kind

    @property
    def marker(self) -> Path:
        return self.path / f".maskwright-{self.kind}"

    @property
    def draft(self) -> Path:
        """The hidden folder where files are made, before they move into place."""
        return self.path / f".{self.kind}.partial"

    def is_ours(self) -> bool:
        return self._in_marker() is not None or upgrade.unmarked_files(self.path, self.kind) is not None

    def listed(self) -> Checksums:
        """Return the checksums of the files that we wrote, by name."""
        if (listed := self._in_marker()) is not None:
            return listed
        return {name: [files.checksum(self.path / name)] for name in upgrade.unmarked_files(self.path, self.kind) or ()}

    def mark(self) -> None:
        """Give the folder its marker, if it has none."""
        if self._in_marker() is None:
            self._save(self.listed())

    def foreign(self, names: Iterable[str]) -> list[str]:
        """Return those of the names under which something stands that is not ours to replace."""
        listed = self.listed()

        def is_unchanged(name: str) -> bool:
            return name in listed and (self.path / name).is_file() and files.checksum(self.path / name) in listed[name]

        return [name for name in names if os.path.lexists(self.path / name) and not is_unchanged(name)]

    def require_own(self, names: Iterable[str]) -> None:
        if foreign := self.foreign(names):
            raise would_overwrite(self.path / foreign[0])

    @contextmanager
    def writing(self, name: str) -> Iterator[Path]:
        """Yield the path of a draft, which becomes the named file once the block succeeds."""
        self.require_own([name])
        with files.drafted(self.path / name) as draft:
            yield draft
            self._install({name: draft})

    @contextmanager
    def replacing(self, editable: Collection[str] = ()) -> Iterator[Path]:
        """Yield an empty draft folder. Once the block succeeds its files replace all of ours, and all others stay.

        Where the user has changed an `editable` file, that version is kept.
        """
        if not self.path.exists():
            with files.building(self.path) as whole, OutputFolder(whole, self.kind).replacing() as draft:
                yield draft
            return
        with files.scratch_folder(self.draft) as draft:
            yield draft
            drafts = {path.relative_to(draft).as_posix(): path for path in sorted(draft.rglob("*")) if path.is_file()}
            for name in self.foreign(editable):
                del drafts[name]
            others = self.listed().keys() - drafts.keys()
            self._install(drafts, obsolete=others.difference(self.foreign(others)))

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keep other commands out. The system drops the lock when this process ends, however that happens."""
        import filelock  # serving a model does without it

        path = self.path / _LOCK
        is_new = not path.exists()
        # Locking would empty someone's file. Ours is empty or, without flock, has a process id.
        with suppress(OSError):
            if not re.match(rb"\Z|\d+\n", path.read_bytes()):
                raise would_overwrite(path)
        # The fallback is a marker file, which would outlast a killed job on another host.
        lock = filelock.FileLock(path, fallback_to_soft=False)
        try:
            lock.acquire(timeout=1)
        except filelock.Timeout:
            raise _taken(self.path) from None
        except (OSError, NotImplementedError) as error:
            if isinstance(error, OSError) and error.errno not in _NO_LOCKS:
                raise files.unwritable(self.path, error) from None
            if _has_live_owner(self.path):
                raise _taken(self.path) from None
        try:
            yield
        finally:
            # Where possible it is deleted while held, so that nobody else locks it meanwhile.
            if not _CAN_DELETE_OPEN_FILES:
                lock.release()
            if is_new:
                with suppress(OSError):
                    path.unlink()
            lock.release()

    def _install(self, drafts: dict[str, Path], obsolete: Collection[str] = ()) -> None:
        """Move finished files to their names in the folder, and delete the obsolete ones."""
        self.require_own(drafts)
        for draft in drafts.values():
            files.sync(draft)
        new = {name: [files.checksum(draft)] for name, draft in drafts.items()}
        earlier = self.listed()
        self._save(earlier | {name: earlier.get(name, []) + new[name] for name in new})
        for name, draft in drafts.items():
            (self.path / name).parent.mkdir(exist_ok=True)
            draft.replace(self.path / name)
        files.remove(self.path / name for name in obsolete)
        self._save({name: checksums for name, checksums in earlier.items() if name not in obsolete} | new)

    def _in_marker(self) -> Checksums | None:
        try:
            return dict(json.loads(self.marker.read_bytes())["maskwright_files"])
        except (OSError, ValueError, KeyError, TypeError, RecursionError):
            return None

    def _save(self, listed: Checksums) -> None:
        if os.path.lexists(self.marker) and self._in_marker() is None:
            raise would_overwrite(self.marker)
        files.write_atomically(self.marker, json.dumps({"maskwright_files": listed}))


@contextmanager
def created(folder: Path) -> Iterator[None]:
    """Create the folder and its parents, and afterwards remove those of them that are new and still empty."""
    if folder.parts and re.fullmatch(r"[a-zA-Z][\w+.-]+:", folder.parts[0]):
        message = f"--out starts with {folder.parts[0]}//, but this command writes only local folders."
        raise InputError("bad-output", message, "Name one. `prepare` and the commands that train also take buckets.")
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise files.unwritable(folder, error) from None
    try:
        yield
    finally:
        with suppress(OSError):
            for path in missing:
                path.rmdir()


@contextmanager
def writing(path: Path, kind: Kind) -> Iterator[Path]:
    """Yield the path of a draft for an output that is one file, and explain any failure to write it."""
    if not path.parent.is_dir():
        raise InputError("bad-output", f"{path.parent} is no folder.", "Create it, or give another --out.")
    try:
        with OutputFolder(path.parent, kind).writing(path.name) as draft:
            yield draft
    except OSError as error:
        raise files.write_failure(error, f"the {kind}", path.parent) from None


def require_empty(folder: Path) -> None:
    if found := files.entries(folder, without=[_LOCK]):
        raise would_overwrite(found[0])


def would_overwrite(path: Path | str) -> InputError:
    message = f"This command would overwrite {path}, which Maskwright did not write or which has changed since."
    return InputError("output-exists", message, "Move that away, or write to another folder.")


def _has_live_owner(folder: Path) -> bool:
    """Say whether a rank 0 is at work in the folder: on another host, by whether its heartbeat still changes."""
    owner = next((beat for beat in heartbeats.read(folder) if beat.rank == 0), None)
    if not owner or owner.host == socket.gethostname():
        return bool(owner and owner.is_alive())
    time.sleep(_WATCH_SECONDS)
    return any(beat.rank == 0 and beat != owner for beat in heartbeats.read(folder))


def _taken(folder: Path) -> InputError:
    owner = next(iter(heartbeats.read(folder)), None)
    who = f"process {owner.pid} on {owner.host}" if owner else "another process"
    launcher = launchers.detect().launcher
    owner_is_established = owner and time.time() - owner.started > 30
    if launcher != "none" and not owner_is_established:
        message = f"{launcher} started this process as a rank 0, but {who} has just claimed {folder} as rank 0 too."
        return InputError("launcher-conflict", message, launchers.ONE_JOB)
    wait = f"Watch it with `maskwright status {folder}`" if owner else "Wait for it to end"
    return InputError("already-running", f"{folder} is in use by {who}.", f"{wait}, or give another --out.")
