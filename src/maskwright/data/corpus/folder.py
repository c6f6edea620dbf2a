"""The folder of a corpus that is being built.

Shards go to one hidden folder and the merged files to another, from which they move into place once all are complete.
So a file that stands under one of a corpus's names, with no index beside it, is never ours.
"""

import contextlib
import re
import shutil
from pathlib import Path

from maskwright.data.corpus import store
from maskwright.storage import files, ownership

SHARDS = ".shards"
DRAFT = ".corpus.partial"
# A shard or a cached tokenizer, finished or not.
_SCRATCH_FILE = re.compile(r"\.?[0-9a-f]{32}(\.npz|\.gz)?(\.\d+\.partial)?")


def is_ours(folder: Path) -> bool:
    """Say whether the folder holds a corpus, finished or not."""
    return store.is_corpus(folder) or (folder / DRAFT).is_dir() or bool(_scratch_files(folder))


def recover(folder: Path) -> None:
    """Finish what a killed command left: the move into place, or the removal of its shards."""
    if store.is_corpus(folder / DRAFT):
        install(folder)
    elif store.is_corpus(folder):
        _remove_scratch(folder)


def claim(folder: Path) -> None:
    """Make sure that a corpus can be written in the folder, and that it would overwrite nobody's files."""
    if not store.is_corpus(folder):
        if _was_merged_in_place(folder):
            for name in store.DATA_FILES:
                (folder / name).unlink(missing_ok=True)
        ownership.require_absent(folder, store.FILES)
    files.require_writable(folder)
    files.require_writable(folder / SHARDS)


def begin(folder: Path) -> None:
    """Create the hidden folders."""
    (folder / DRAFT).mkdir(exist_ok=True)
    (folder / SHARDS).mkdir(exist_ok=True)


def install(folder: Path) -> None:
    """Move the finished draft into place, its index last, and remove the shards."""
    for name in store.FILES:
        with contextlib.suppress(FileNotFoundError):  # moved before a kill
            (folder / DRAFT / name).replace(folder / name)
    _remove_scratch(folder)


def _was_merged_in_place(folder: Path) -> bool:
    """Say whether release 0.1, which had no draft, was killed while it merged its shards here."""
    has_shards = any(path.suffix == ".npz" for path in _scratch_files(folder))
    return has_shards and not (folder / DRAFT).exists() and (folder / "train.tokens").exists()


def _scratch_files(folder: Path) -> list[Path]:
    return [path for path in (folder / SHARDS).glob("*") if _SCRATCH_FILE.fullmatch(path.name)]


def _remove_scratch(folder: Path) -> None:
    with contextlib.suppress(OSError):  # the corpus may be read-only, and the folder may hold others' files
        for path in _scratch_files(folder):
            path.unlink()
        (folder / SHARDS).rmdir()
    shutil.rmtree(folder / DRAFT, ignore_errors=True)
