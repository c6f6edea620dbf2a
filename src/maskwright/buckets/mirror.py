"""Keeps an output folder and its place in a bucket alike.

The bucket holds the folder's own files, and a manifest that lists those of the last complete upload. Only they count.
Before any object is written or deleted, the manifest names it as pending, so that ours are always known from others'.

A bucket has no lock. A job names itself as owner once, and then reads the manifest; before each upload it writes the
manifest, and then reads the owner. So either a replaced job stops, or its successor knows what it may still upload.
"""

import contextlib
import os
import uuid
from collections.abc import Callable, Collection
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from pydantic import BaseModel, ValidationError

from maskwright import files
from maskwright.buckets import remote, snapshot
from maskwright.buckets.snapshot import Stamps
from maskwright.errors import InputError

FORMAT = 1
MANIFEST = ".maskwright-bucket"
_OWNER = ".maskwright-owner"
# In the local folder: its name as a writer, once it has uploaded.
_WRITER = ".writer"
# And the manifest that it started from.
_PULLED = ".pulled"
# A user may edit these, and their version is then kept.
_EDITABLE = ("config.yaml", "report.html", "model/README.md")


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


class Mirror:
    """A local folder, whose entries of the given names belong at an address. The newest job to upload owns that."""

    def __init__(self, address: str, folder: Path, names: Collection[str]) -> None:
        self.address = address.rstrip("/")
        self.folder = folder
        self.names = names
        self._store = remote.filesystem(address)
        # What the bucket is known to hold of the folder.
        self.uploaded: Stamps = {}
        # Once this job owns the address. It is not read again, since the previous owner may yet overwrite it.
        self._own_manifest: _Manifest | None = None
        # What the previous owner was uploading, which may arrive at any time.
        self._inherited: set[str] = set()

    def require_writable(self) -> None:
        probe = f"{self.address}/.{uuid.uuid4().hex}.partial"
        self._store.pipe_file(probe, b"")
        self._store.rm_file(probe)

    def pull(self, advance: Callable[[float], None]) -> None:
        """Give the folder the bucket's last complete upload, unless it has gone on from there."""
        objects = self._objects()
        manifest = self._manifest()
        if not manifest.writer:
            self._require_absent(objects)
        wanted = {name: entry for name, entry in manifest.files.items() if name in objects}
        self.uploaded = {name: (entry.size, entry.mtime_ns) for name, entry in wanted.items()}
        # These are checked against a marker, which may be of another upload. A resumed run writes them again.
        for unit in {PurePosixPath(name).parts[0] for name in manifest.pending} & {"model", *_EDITABLE}:
            wanted = {name: entry for name, entry in wanted.items() if PurePosixPath(name).parts[0] != unit}
        local = snapshot.scan(self.folder, self.names)
        if manifest.writer != self._writer() and manifest.model_dump_json() != self._read(_PULLED):
            for name, stamp in local.items():
                if name not in wanted or stamp != self.uploaded[name]:
                    self._remove_locally(name)
            (self.folder / _WRITER).unlink(missing_ok=True)
        elif any(name.startswith("checkpoints/") and remote.is_index(name) for name in local):
            # Those that it lacks were removed on purpose, as after a divergence.
            wanted = {name: entry for name, entry in wanted.items() if not name.startswith("checkpoints/")}

        def download(name: str) -> None:
            remote.download(f"{self.address}/{name}", self.folder / name, advance)
            os.utime(self.folder / name, ns=(wanted[name].mtime_ns,) * 2)

        remote.transfer(download, [name for name in wanted if not (self.folder / name).exists()])
        if manifest.writer:
            files.write_atomically(self.folder / _PULLED, manifest.model_dump_json())

    def push(self) -> None:
        """Upload what has changed, then the manifest, and then delete what the folder no longer has."""
        with snapshot.taken(self.folder, self.names) as (links, stamps):
            manifest = self._own_manifest or self._take_over()
            objects = self._objects()
            self._require_ownership(manifest)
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
                raise self._would_overwrite(min(clashes))
            changed = [name for name in changed if name not in foreign]
            self._write(manifest.model_copy(update={"pending": sorted({*manifest.pending, *changed})}))
            self._require_ownership(manifest)
            remote.transfer(lambda name: self._store.put_file(str(links / name), f"{self.address}/{name}"), changed)
        objects = self._objects()
        self._require_ownership(manifest)
        entries = {name: intact[name] for name in stamps if name in intact}
        entries |= {name: _Entry(*stamps[name], objects[name].version) for name in changed}
        obsolete = [name for name in objects if name not in stamps and manifest.owns(name, objects[name])]
        self._commit(manifest.model_copy(update={"files": entries, "pending": obsolete}))
        self.uploaded = stamps

    def _commit(self, manifest: _Manifest) -> None:
        """Write the manifest, and delete the objects that it has as pending."""
        self._write(manifest)
        for name in sorted(manifest.pending, key=remote.is_index, reverse=True):
            self._store.rm_file(f"{self.address}/{name}")
        if not manifest.files:
            (self.folder / _WRITER).unlink()
            self._own_manifest = None
            self._store.rm_file(f"{self.address}/{MANIFEST}")
            self._store.rm_file(f"{self.address}/{_OWNER}")
        elif manifest.pending:
            self._write(manifest.model_copy(update={"pending": []}))

    def _take_over(self) -> _Manifest:
        """Name this folder as the address's owner, and return the manifest in its name."""
        writer = self._writer() or uuid.uuid4().hex
        self._store.pipe_file(f"{self.address}/{_OWNER}", writer.encode())
        manifest = self._manifest()
        self._inherited = set(manifest.pending).difference(_EDITABLE)
        self._own_manifest = manifest.model_copy(update={"writer": writer})
        return self._own_manifest

    def _require_ownership(self, manifest: _Manifest) -> None:
        if self._fetch(_OWNER) not in (None, manifest.writer.encode()):
            message = f"Another job has taken over {self.address}, so this one uploads no more."
            fix = f"Give each job its own --out. This one's files are in {self.folder}, until a command is repeated."
            raise InputError("already-running", message, fix)

    def _writer(self) -> str:
        return self._read(_WRITER)

    def _read(self, name: str) -> str:
        path = self.folder / name
        return path.read_text() if path.exists() else ""

    def _write(self, manifest: _Manifest) -> None:
        self._store.pipe_file(f"{self.address}/{MANIFEST}", manifest.model_dump_json().encode())
        self._own_manifest = manifest
        if not self._writer():
            files.write_atomically(self.folder / _WRITER, manifest.writer)

    def _objects(self) -> dict[str, remote.Object]:
        prefix = f"{self.address}/"
        listed = remote.objects(self.address).items()
        return {address.removeprefix(prefix): stored for address, stored in listed if address.startswith(prefix)}

    def _fetch(self, name: str) -> bytes | None:
        try:
            return bytes(self._store.cat_file(f"{self.address}/{name}"))
        except FileNotFoundError:
            return None

    def _manifest(self) -> _Manifest:
        stored = self._fetch(MANIFEST)
        if stored is None:
            return _Manifest(maskwright_bucket=FORMAT)
        try:
            manifest = _Manifest.model_validate_json(stored)
        except ValidationError:
            raise self._would_overwrite(MANIFEST) from None
        if manifest.maskwright_bucket > FORMAT:
            message = f"{self.address} was written by a newer Maskwright."
            raise InputError("newer-format", message, "Upgrade Maskwright.")
        if any(not name.startswith(".") and PurePosixPath(name).parts[0] not in self.names for name in manifest.files):
            message = f"{self.address} holds what another kind of command wrote."
            raise InputError("output-exists", message, "Give another --out.")
        return manifest

    def _require_absent(self, objects: Collection[str]) -> None:
        for name in objects:
            if PurePosixPath(name).parts[0] in self.names:
                raise self._would_overwrite(name)

    def _remove_locally(self, name: str) -> None:
        (self.folder / name).unlink()
        with contextlib.suppress(OSError):
            for parent in Path(name).parents[:-1]:
                (self.folder / parent).rmdir()

    def _would_overwrite(self, name: str) -> InputError:
        message = (
            f"This command would overwrite {self.address}/{name}, which Maskwright did not upload or which has "
            "changed since."
        )
        return InputError("output-exists", message, "Move that away, or write to another folder.")
