"""Keeps an output folder and its place in a bucket alike.

The bucket holds the folder's own files, and a manifest that lists those of the last complete upload. Only they count.
Before any object is written or deleted, the manifest names it as pending, so that ours are always known from others'.

Manifests are numbered, the highest counts, and the bucket lets each number be created only once. A job writes the next
only on top of its own, or of the one that it started from. So of two jobs, one finds that the other has come between.
"""

import contextlib
import os
import re
import shutil
import time
import uuid
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from pydantic import BaseModel, ValidationError

from maskwright.errors import InputError
from maskwright.storage import files
from maskwright.storage.buckets import remote
from maskwright.storage.output_folder import OutputFolder, would_overwrite
from maskwright.telemetry.log import Log

FORMAT = 1
_MANIFEST = ".maskwright-bucket"
# One without a number is the oldest.
_NUMBERED = re.compile(rf"{re.escape(_MANIFEST)}(?:\.(\d+))?")
# In the local folder: its name as a writer, and the manifest that it last fetched or wrote.
_WRITER = ".writer"
_KNOWN = ".pulled"
# A user may edit these, and their version is then kept.
_EDITABLE = ("config.yaml", "report.html", "model/README.md")
# A file's size and its time of change in nanoseconds, by its name within the folder.
Stamps = dict[str, tuple[int, int]]


class _Entry(NamedTuple):
    """An uploaded file's local stamp, and the object's version."""

    size: int
    mtime_ns: int
    version: str


class _Manifest(BaseModel):
    """The field names are a stored format."""

    maskwright_bucket: int
    writer: str = ""
    files: dict[str, _Entry] = {}
    pending: list[str] = []

    def owns(self, name: str, stored: remote.Object) -> bool:
        return name in self.pending or (name in self.files and self.files[name].version == stored.version)


_EMPTY = _Manifest(maskwright_bucket=FORMAT)


class _Contents(NamedTuple):
    """What a bucket holds at one time."""

    objects: dict[str, remote.Object]
    manifest: _Manifest
    # The manifests' names, by number.
    manifests: dict[int, str]


class Mirror:
    """A local folder, whose entries of the given names belong at an address."""

    def __init__(self, address: str, folder: Path, names: Collection[str]) -> None:
        self.address = address.rstrip("/")
        self.folder = folder
        self.names = names
        self._store = remote.filesystem(address)
        # What the bucket is known to hold of the folder.
        self._uploaded: Stamps = {}
        # What the previous owner was uploading, which may arrive at any time.
        self._inherited: set[str] = set()

    def require_writable(self) -> None:
        probe = f"{self.address}/.{uuid.uuid4().hex}.partial"
        self._store.pipe_file(probe, b"", mode="create")
        self._store.rm_file(probe)

    def is_behind(self, *, with_logs: bool = True) -> bool:
        stamps = _scan(self.folder, self.names)
        return stamps != self._uploaded if with_logs else _without_logs(stamps) != _without_logs(self._uploaded)

    def pull(self, advance: Callable[[float], None], log: Log) -> None:
        """Give the folder the bucket's last complete upload, unless it has gone on from there."""
        objects, manifest, _ = self._contents()
        if not manifest.writer and (others := [name for name in objects if _top(name) in self.names]):
            raise would_overwrite(f"{self.address}/{others[0]}")
        wanted = {name: entry for name, entry in manifest.files.items() if name in objects}
        self._uploaded = {name: (entry.size, entry.mtime_ns) for name, entry in wanted.items()}
        # These are checked against a marker, which may be of another upload. A resumed run writes them again.
        unsettled = {*map(_top, manifest.pending)} & {"model", *_EDITABLE}
        wanted = {name: entry for name, entry in wanted.items() if _top(name) not in unsettled}
        local = _scan(self.folder, self.names)
        if not self._goes_on_from(manifest):
            self._make_way(local, wanted, log)
        elif any(remote.is_index(name) and stamp != self._uploaded.get(name) for name, stamp in local.items()):
            # It is ahead, so the checkpoints that it lacks were removed on purpose, as after a divergence.
            wanted = {
                name: entry
                for name, entry in wanted.items()
                if not name.startswith("checkpoints/") or (self.folder / name).parent.is_dir()
            }
        else:
            for name in wanted.keys() & local.keys():
                if name.startswith("checkpoints/") and local[name] != self._uploaded[name]:  # damaged here
                    self._remove_locally(name)

        def download(name: str) -> None:
            remote.download(f"{self.address}/{name}", self.folder / name, advance)
            os.utime(self.folder / name, ns=(wanted[name].mtime_ns,) * 2)

        try:
            remote.transfer(download, [name for name in wanted if not (self.folder / name).exists()])
        except FileNotFoundError:
            raise self._taken() from None
        self._remember(manifest)

    def _make_way(self, local: Stamps, wanted: dict[str, _Entry], log: Log) -> None:
        """Clear the folder for another job's work. If it may have the only copy of its own, all is set aside."""
        # Another job has built on what was uploaded, unless the bucket has lost it.
        built_on = self._known().files if wanted else {}
        stored = {(name, entry[:2]) for name, entry in [*built_on.items(), *wanted.items()]}
        if any(remote.is_index(name) and (name, stamp) not in stored for name, stamp in local.items()):
            aside = self.folder.with_name(f"{self.folder.name}-{time.strftime('%Y%m%d-%H%M%S')}")
            aside.mkdir()
            for entry in {_top(name) for name in local}:
                (self.folder / entry).rename(aside / entry)
            log.note(f"{self.address} has changed, and lacks this machine's last work, which is now in {aside}.")
        else:
            for name, stamp in local.items():
                if name not in wanted or stamp != wanted[name][:2]:
                    self._remove_locally(name)
        (self.folder / _WRITER).unlink(missing_ok=True)

    def push(self) -> None:
        """Upload what has changed, then the manifest, and then delete what the folder no longer has."""
        with snapshot(self.folder, self.names) as (links, stamps):
            contents = objects, manifest, _ = self._contents()
            if manifest.writer and not self._goes_on_from(manifest):
                raise self._taken()
            if manifest.writer != self._writer():
                self._inherited = set(manifest.pending).difference(_EDITABLE)
            late = [name for name in self._inherited if name in objects and not manifest.owns(name, objects[name])]
            manifest = manifest.model_copy(update={"pending": [*manifest.pending, *late]})
            foreign = {name for name, stored in objects.items() if not manifest.owns(name, stored)}
            intact = {
                name: entry
                for name, entry in manifest.files.items()
                if name in objects and name not in manifest.pending
            }
            changed = [name for name in stamps if name not in intact or stamps[name] != intact[name][:2]]
            if clashes := foreign.intersection(changed).difference(_EDITABLE):
                raise would_overwrite(f"{self.address}/{min(clashes)}")
            changed = [name for name in changed if name not in foreign]
            contents = self._commit(contents, manifest.files, {*manifest.pending, *changed})
            remote.transfer(lambda name: self._store.put_file(str(links / name), f"{self.address}/{name}"), changed)
        objects = self._objects()
        entries = {name: intact[name] for name in stamps if name in intact}
        entries |= {name: _Entry(*stamps[name], objects[name].version) for name in changed}
        obsolete = [name for name in objects if name not in stamps and contents.manifest.owns(name, objects[name])]
        contents = self._commit(contents, entries, obsolete)
        for name in sorted(obsolete, key=remote.is_index, reverse=True):
            self._store.rm_file(f"{self.address}/{name}")
        if obsolete:
            self._commit(contents, entries, [])
        self._uploaded = stamps

    def _commit(self, before: _Contents, entries: dict[str, _Entry], pending: Collection[str]) -> _Contents:
        """Write the next manifest, unless another job has."""
        if not self._writer():
            files.write_atomically(self.folder / _WRITER, uuid.uuid4().hex)
        manifest = _Manifest(maskwright_bucket=FORMAT, writer=self._writer(), files=entries, pending=sorted(pending))
        number = max(before.manifests, default=0) + 1
        failure = None
        try:
            content = manifest.model_dump_json().encode()
            self._store.pipe_file(f"{self.address}/{_MANIFEST}.{number}", content, mode="create")
        except OSError as error:  # servers differ in how they say that it exists, and it may be ours from a retry
            failure = error
        after = self._contents()
        if after.manifest != manifest:
            raise failure if failure and after.manifest == before.manifest else self._taken()
        self._remember(manifest)
        # The one before stays, so that a listing that is under way cannot miss both.
        for earlier in sorted(after.manifests)[:-2]:
            self._store.rm_file(f"{self.address}/{after.manifests[earlier]}")
        return after

    def _goes_on_from(self, manifest: _Manifest) -> bool:
        is_own = bool(manifest.writer) and manifest.writer == self._writer()
        return is_own or manifest == self._known()

    def _writer(self) -> str:
        path = self.folder / _WRITER
        return path.read_text() if path.exists() else ""

    def _known(self) -> _Manifest:
        path = self.folder / _KNOWN
        return _Manifest.model_validate_json(path.read_bytes()) if path.exists() else _EMPTY

    def _remember(self, manifest: _Manifest) -> None:
        if manifest != self._known():
            files.write_atomically(self.folder / _KNOWN, manifest.model_dump_json())

    def _objects(self) -> dict[str, remote.Object]:
        prefix = f"{self.address}/"
        listed = remote.objects(self.address).items()
        return {address.removeprefix(prefix): stored for address, stored in listed if address.startswith(prefix)}

    def _contents(self) -> _Contents:
        objects = self._objects()
        manifests = {int(match[1] or 0): match[0] for match in map(_NUMBERED.fullmatch, objects) if match}
        return _Contents(objects, self._manifest(manifests[max(manifests)]) if manifests else _EMPTY, manifests)

    def _manifest(self, name: str) -> _Manifest:
        try:
            manifest = _Manifest.model_validate_json(self._store.cat_file(f"{self.address}/{name}"))
        except FileNotFoundError:  # since it was listed
            raise self._taken() from None
        except ValidationError:
            raise would_overwrite(f"{self.address}/{name}") from None
        if manifest.maskwright_bucket > FORMAT:
            message = f"{self.address} was written by a newer Maskwright."
            raise InputError("newer-format", message, "Upgrade Maskwright.")
        if any(not name.startswith(".") and _top(name) not in self.names for name in manifest.files):
            message = f"{self.address} holds what another kind of command wrote."
            raise InputError("output-exists", message, "Give another --out.")
        return manifest

    def _remove_locally(self, name: str) -> None:
        (self.folder / name).unlink()
        with contextlib.suppress(OSError):
            for parent in Path(name).parents[:-1]:
                (self.folder / parent).rmdir()

    def _taken(self) -> InputError:
        message = f"Another job is writing to {self.address}, so this one has stopped, and leaves that folder to it."
        fix = f"Give each job its own --out. This one's files are in {self.folder}."
        return InputError("already-running", message, fix)


def _top(name: str) -> str:
    """Return the entry of the folder that a file is, or is under."""
    return name.partition("/")[0]


def _is_log(name: str) -> bool:
    """Say whether a file only grows, so that any first part of it is valid too."""
    return _top(name) in ("events.jsonl", "tensorboard")


def _without_logs(stamps: Stamps) -> Stamps:
    return {name: stamp for name, stamp in stamps.items() if not _is_log(name)}


def _scan(folder: Path, names: Collection[str]) -> Stamps:
    """Return the finished files among these entries of the folder, and below them."""
    found = {}
    for parent, folders, file_names in os.walk(folder):
        if OutputFolder(Path(parent), "corpus").draft.name in folders and "corpus.json" not in file_names:
            folders.clear()
            continue
        is_top = Path(parent) == folder
        folders[:] = [name for name in folders if _is_wanted(name, is_top, names)]
        for path in (Path(parent, name) for name in file_names if _is_wanted(name, is_top, names)):
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                found[path.relative_to(folder).as_posix()] = (status.st_size, status.st_mtime_ns)
    return found


def _is_wanted(name: str, is_top: bool, names: Collection[str]) -> bool:
    if name.startswith("."):
        return name in (".maskwright-run", ".maskwright-export", ".maskwright-report")
    return name in names or not is_top


@contextlib.contextmanager
def snapshot(folder: Path, names: Collection[str]) -> Iterator[tuple[Path, Stamps]]:
    """Yield a folder of links to the files as they all stood at one time, while the run goes on, and their stamps."""
    with files.scratch_folder(folder / ".upload.partial") as links:
        while True:
            stamps = _scan(folder, names)
            with contextlib.suppress(FileNotFoundError):
                for name in stamps:
                    (links / name).parent.mkdir(parents=True, exist_ok=True)
                    # A link to a log would grow during its upload, after its size has been announced.
                    (shutil.copyfile if _is_log(name) else os.link)(folder / name, links / name)
                if _without_logs(stamps) == _without_logs(_scan(folder, names)):
                    break
            shutil.rmtree(links)
        yield links, stamps
