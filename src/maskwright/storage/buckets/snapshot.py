"""One moment of an output folder, held as hard links while the run goes on changing it."""

import contextlib
import os
import shutil
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from maskwright.storage import files

# A file's size and its time of change in nanoseconds, by its name within the folder.
Stamps = dict[str, tuple[int, int]]
_MARKERS = (".maskwright-run", ".maskwright-export", ".maskwright-report")
_CORPUS_DRAFT = ".corpus.partial"


def is_log(name: str) -> bool:
    """Say whether a file only grows, so that any first part of it is valid too."""
    return PurePosixPath(name).parts[0] in ("events.jsonl", "tensorboard")


def without_logs(stamps: Stamps) -> Stamps:
    return {name: stamp for name, stamp in stamps.items() if not is_log(name)}


def scan(folder: Path, names: Collection[str]) -> Stamps:
    """Return the finished files among these entries of the folder, and below them."""
    found = {}
    for parent, folders, file_names in os.walk(folder):
        if _CORPUS_DRAFT in folders and "corpus.json" not in file_names:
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
        return name in _MARKERS
    return name in names or not is_top


@contextmanager
def taken(folder: Path, names: Collection[str]) -> Iterator[tuple[Path, Stamps]]:
    """Yield a folder of links to the files as they all stood at one time, and their stamps."""
    with files.scratch_folder(folder / ".upload.partial") as links:
        while True:
            stamps = scan(folder, names)
            with contextlib.suppress(FileNotFoundError):
                for name in stamps:
                    (links / name).parent.mkdir(parents=True, exist_ok=True)
                    # A link to a log would grow during its upload, after its size has been announced.
                    (shutil.copyfile if is_log(name) else os.link)(folder / name, links / name)
                if without_logs(stamps) == without_logs(scan(folder, names)):
                    break
            shutil.rmtree(links)
        yield links, stamps
