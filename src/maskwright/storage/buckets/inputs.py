"""Keeps local copies of the inputs that are in buckets. An object is downloaded again only when it has changed."""

import contextlib
import glob
import hashlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from maskwright import units
from maskwright.errors import InputError
from maskwright.runtime.signals import StopFlag
from maskwright.storage import files
from maskwright.storage.buckets import remote
from maskwright.telemetry.log import Log, StageKind


def cached(name: str) -> str:
    """Return where the copy of an address is kept. Any other name is returned as it is."""
    return str(_root() / name.replace("://", "/", 1)) if remote.is_address(name) else name


def address_of(path: Path) -> str | None:
    """Return the address that a path in the cache stands for, or None for any other path."""
    return path.relative_to(_root()).as_posix().replace("/", "://", 1) if path.is_relative_to(_root()) else None


def exists(address: str) -> bool:
    with remote.explained("read", address):
        return bool(remote.objects(address))


def fetch(name: str, log: Log, stop: StopFlag | None = None) -> str:
    """Bring the copy of an object, a folder or a glob up to date, and return its name. Others are left as they are."""
    if not remote.is_address(name):
        return name
    with remote.explained("read", name):
        objects = remote.objects(name)
        if not objects:
            raise InputError("missing-input", f"{name} does not exist, and matches no file.", "Correct the address.")
        if _outdated(objects) or any(_removed(name, objects)):
            size = sum(objects[address].size for address in _outdated(objects))
            log.stage(f"downloading {name} ({units.size(size)})", size, StageKind.LOADING)
            _version_file(name).parent.mkdir(parents=True, exist_ok=True)
            with filelock.FileLock(_root() / ".lock"):  # one rank of each host downloads
                _update(name, objects, log, stop or StopFlag())
    return cached(name)


def _update(name: str, objects: dict[str, remote.Object], log: Log, stop: StopFlag) -> None:
    def advance(amount: float) -> None:
        log.advance(amount)
        stop.check(log.activity.name)

    def download(address: str) -> None:
        remote.download(address, Path(cached(address)), advance)
        files.write_atomically(_version_file(address), objects[address].version)

    for path in list(_removed(name, objects)):
        path.unlink()
    outdated = _outdated(objects)
    needed = sum(objects[address].size for address in outdated)
    if needed > files.free_bytes(_root()):
        message = f"{name} needs {units.size(needed)} in {_root()}, which has less."
        raise InputError("low-disk", message, "Free some space, or point MASKWRIGHT_CACHE at a larger disk.")
    remote.transfer(download, outdated)


def _outdated(objects: dict[str, remote.Object]) -> list[str]:
    return [address for address, stored in objects.items() if _copy_of(address) != stored]


def _copy_of(address: str) -> remote.Object | None:
    with contextlib.suppress(OSError):
        return remote.Object(Path(cached(address)).stat().st_size, _version_file(address).read_text())
    return None


def _removed(name: str, objects: dict[str, remote.Object]) -> Iterator[Path]:
    """Yield the copies that we made of objects which have since left the bucket."""
    for match in map(Path, glob.glob(cached(name), recursive=True)):  # noqa: PTH207
        for path in (match, *match.rglob("*")):
            address = str(address_of(path))
            if address not in objects and path.is_file() and _copy_of(address):
                yield path


def _version_file(address: str) -> Path:
    return _root() / ".versions" / hashlib.sha256(address.encode()).hexdigest()


def _root() -> Path:
    return files.cache_folder() / "inputs"
