"""Writing files and folders so that a crash leaves the old version or the new one, never a part."""

import errno
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from maskwright import units
from maskwright.errors import InputError, MaskwrightError, first_line

StrPath = str | os.PathLike[str]


def write_atomically(path: Path, content: str | bytes, *, durable: bool = True) -> None:
    """Replace a file's content in one step. If `durable`, the content reaches the disk first."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.partial")
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    try:
        draft.write_bytes(data)
        if durable:
            _sync(draft)
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def building(folder: Path, scratch: Path | None = None) -> Iterator[Path]:
    """Yield an empty draft that replaces `folder` once the block succeeds. `scratch` must share its file system."""
    draft = (scratch or folder.parent) / f".{folder.name}.partial"
    shutil.rmtree(draft, ignore_errors=True)
    draft.mkdir(parents=True)
    try:
        yield draft
        for path in [*draft.iterdir(), draft]:
            _sync(path)
        folder.parent.mkdir(exist_ok=True)
        # A rename cannot replace a folder that holds files, so the old one is moved aside first.
        old = draft.with_suffix(".old")
        shutil.rmtree(old, ignore_errors=True)
        if folder.exists():
            folder.rename(old)
        draft.rename(folder)
        _sync(folder.parent)
        shutil.rmtree(old, ignore_errors=True)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def discard(folder: Path, scratch: Path) -> None:
    """Delete a folder without ever leaving part of it under its own name."""
    doomed = scratch / f".{folder.name}.old"
    shutil.rmtree(doomed, ignore_errors=True)
    folder.rename(doomed)
    shutil.rmtree(doomed)


def free_bytes(path: Path) -> int:
    """Return the free space on the disk that holds this path, which need not exist yet."""
    path = path.absolute()
    nearest_existing = next(place for place in [path, *path.parents] if place.exists())
    return shutil.disk_usage(nearest_existing).free


def require_room(folder: Path, needed: float, purpose: str) -> None:
    """Raise an InputError unless the folder's disk has `needed` bytes free."""
    free = free_bytes(folder)
    if needed > free:
        raise InputError(
            "low-disk",
            f"{folder} has {units.size(free)} free, and needs {units.size(needed)} for {purpose}.",
            "Free some space, or point --out at a larger disk.",
        )


def write_failure(error: Exception, what: str, folder: Path, needed: float) -> MaskwrightError:
    """Return the error to raise for a failed write, with the space that is needed and free."""
    # Not every library raises an OSError with an errno; some only quote the system's message.
    full = getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error)
    return MaskwrightError(
        "low-disk" if full else "write-failed",
        f"Could not write {what} in {folder}: {first_line(error)}. It needs {int(needed):,} bytes "
        f"({units.size(needed)}), and {units.size(free_bytes(folder))} are free. What was saved before is intact.",
        "Free some space or mend the disk, then repeat the command to resume.",
    )


def _sync(path: Path) -> None:
    """Flush a file or a folder's entries to the disk."""
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
