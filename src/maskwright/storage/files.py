"""Writing files and folders so that a crash leaves the old version or the new one, never a part."""

import errno
import json
import os
import shutil
import subprocess
import sys
import tempfile
import zlib
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from maskwright import units
from maskwright.errors import InputError, MaskwrightError, first_line

StrPath = str | os.PathLike[str]
_FULL = (errno.ENOSPC, errno.EDQUOT)
_REMOVE_AT_END_OF_INPUT = "import shutil, sys; sys.stdin.read(); shutil.rmtree(sys.argv[1], ignore_errors=True)"


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "maskwright")
    return Path(os.environ.get("MASKWRIGHT_CACHE") or default).expanduser().absolute()


def write_atomically(path: Path, content: str | bytes, *, durable: bool = True) -> None:
    """Replace a file's content in one step. If `durable`, the content reaches the disk first."""
    with drafted(path) as draft:
        draft.write_bytes(content.encode(errors="backslashreplace") if isinstance(content, str) else content)
        if durable:
            sync(draft)
        draft.replace(path)


@contextmanager
def drafted(path: Path) -> Iterator[Path]:
    """Yield a hidden name beside `path`, and delete the file of that name afterwards unless it was moved."""
    draft = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        yield draft
    finally:
        draft.unlink(missing_ok=True)


@contextmanager
def scratch_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder, and delete it afterwards. Its parent is never created: it may have been moved."""
    shutil.rmtree(path, ignore_errors=True)
    path.mkdir()
    try:
        yield path
    finally:
        shutil.rmtree(path, ignore_errors=True)


@contextmanager
def temporary_folder() -> Iterator[Path]:
    """Yield a private folder in TMPDIR. It may hold private text, so it goes even if this process is killed."""
    with tempfile.TemporaryDirectory() as name:
        # The pipe closes however this process ends. In a session of its own, signals to our group pass it by.
        janitor = [sys.executable, "-I", "-S", "-c", _REMOVE_AT_END_OF_INPUT, name]
        with subprocess.Popen(janitor, stdin=subprocess.PIPE, start_new_session=True) as process:
            try:
                yield Path(name)
            except (OSError, MaskwrightError) as error:
                if getattr(error, "errno", None) not in _FULL and getattr(error, "code", "") != "low-disk":
                    raise
                message = f"{Path(name).parent} has no room for this command's temporary files."
                raise MaskwrightError("low-disk", message, "Set TMPDIR to a larger disk.") from None
            finally:
                process.kill()


@contextmanager
def building(folder: Path, scratch: Path | None = None) -> Iterator[Path]:
    """Yield an empty draft whose files replace those in `folder` once the block succeeds.

    They do so all at once, unless the folder holds other files too, which stay. `scratch` must share its file system.
    """
    with scratch_folder((scratch or folder.parent) / f".{folder.name}.partial") as draft:
        yield draft
        names = [path.name for path in draft.iterdir()]
        for path in [*draft.iterdir(), draft]:
            sync(path)
        folder.parent.mkdir(exist_ok=True)
        if entries(folder, without=names):
            for name in names:
                (draft / name).replace(folder / name)
            return
        # A rename cannot replace a folder that holds files, so the old one is moved aside first.
        with scratch_folder(draft.with_suffix(".old")) as old:
            if folder.exists():
                folder.rename(old / folder.name)
            draft.rename(folder)
            sync(folder.parent)


def discard(folder: Path, names: Collection[str], scratch: Path) -> None:
    """Delete the named files, and with them the folder, in one step, if it holds no others."""
    if entries(folder, without=names):
        remove(folder / name for name in names)
        return
    with scratch_folder(scratch / f".{folder.name}.old") as doomed:
        folder.rename(doomed / folder.name)


def remove(paths: Iterable[Path]) -> None:
    for path in paths:
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        elif path.exists():
            path.unlink()


def entries(folder: Path, without: Collection[str] = ()) -> list[Path]:
    """Return what a folder holds, if it exists, apart from the named files, drafts and a disk's own folder."""
    found = sorted(folder.iterdir()) if folder.is_dir() else []
    return [path for path in found if path.name not in (*without, "lost+found") and not path.match(".*.partial")]


def bytes_within(path: Path) -> int:
    """Return the size of a file, or of all the files in a folder."""
    return sum(each.stat().st_size for each in (path, *path.rglob("*")) if each.is_file())


def checksum(path: Path) -> int:
    """Return a file's CRC-32."""
    value = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            value = zlib.crc32(block, value)
    return value


def opens(path: Path) -> bool:
    """Say whether a JSON or safetensors file is whole."""
    import safetensors  # serving a model does without it

    try:
        if path.suffix == ".json":
            return isinstance(json.loads(path.read_bytes()), dict)
        with safetensors.safe_open(path, "np"):
            return True
    except (OSError, ValueError, RecursionError, safetensors.SafetensorError):
        return False


def require_writable(folder: Path) -> None:
    """Raise an InputError unless files can be written in the folder, or it can be created."""
    nearest_existing = next(filter(os.path.lexists, [folder, *folder.absolute().parents]))
    try:
        tempfile.TemporaryFile(dir=nearest_existing).close()
    except OSError as error:
        raise unwritable(nearest_existing, error) from None


def unwritable(folder: Path, error: OSError) -> InputError:
    cause = error.strerror
    if folder.is_file():
        cause = "it is a file"
    elif folder.is_symlink() and not folder.exists():
        cause = "it is a link that leads nowhere"
    code = "low-disk" if error.errno in _FULL else "bad-output"
    return InputError(code, f"Cannot write in {folder}: {cause}.", "Mend that, or give another --out.")


def free_bytes(path: Path) -> int:
    """Return the free space on the disk that holds this path, which need not exist yet."""
    nearest_existing = next(filter(os.path.exists, [path, *path.absolute().parents]))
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


def write_failure(error: Exception, what: str, folder: Path, needed: float = 0) -> MaskwrightError:
    """Return the error to raise for a failed write, with the space that is free and, if known, needed."""
    if not folder.exists():
        message = f"Could not write {what}: {folder} was moved or deleted while the command ran."
        return MaskwrightError("write-failed", message, "Repeat the command, with --out naming its new place.")
    # Not every library raises an OSError with an errno; some only quote the system's message.
    full = getattr(error, "errno", None) in _FULL or "No space left" in str(error)
    needs = f"It needs {int(needed):,} bytes ({units.size(needed)}), and " if needed else ""
    return MaskwrightError(
        "low-disk" if full else "write-failed",
        f"Could not write {what} in {folder}: {first_line(error)}. {needs}{units.size(free_bytes(folder))} are free. "
        "What was saved before is intact.",
        "Free some space or mend the disk, then repeat the command to resume.",
    )


def sync(path: Path) -> None:
    """Flush a file or a folder's entries to the disk."""
    if os.name == "nt" and path.is_dir():  # Windows cannot open a folder
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
