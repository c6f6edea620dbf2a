"""What surrounds every command that takes time: progress on stderr, and stopping on a signal."""

import glob
import os
import reprlib
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import PurePath

from maskwright.errors import InputError, MaskwrightError
from maskwright.files import StrPath
from maskwright.reporting import terminal
from maskwright.runtime import launchers, signals
from maskwright.telemetry.history import History
from maskwright.telemetry.log import Log

Paths = StrPath | Sequence[StrPath]
# A stalled process cannot raise; its error goes to the last of these, and the process then ends.
last_words: list[Callable[[MaskwrightError], None]] = [lambda error: print(error, file=sys.stderr, flush=True)]


@contextmanager
def session(history: History | None = None) -> Iterator[Log]:
    # torch's C++ side warns on every rank about things that are in order, such as a host name without a DNS entry.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    history, log = history or History(), Log()
    log.speaks = launchers.detect().rank == 0
    log.listeners.append(history.add)
    with signals.handled(log), terminal.showing(log, history):
        yield log


def listed(paths: Paths) -> list[StrPath]:
    found = list(paths) if isinstance(paths, Sequence) and not isinstance(paths, str) else [paths]
    for path in found:
        if not isinstance(path, str | os.PathLike) or _is_prose(os.fspath(path)):
            given = reprlib.repr(path) if isinstance(path, str) else f"A {type(path).__name__}"
            fix = "Save it, as with Path.write_text, DataFrame.to_parquet or Dataset.save_to_disk, and give that path."
            raise InputError("bad-input", f"{given} is not a path: text is read from files.", fix)
    return found


def _is_prose(name: str) -> bool:
    """Too long for a file's name, or a sentence that names nothing."""
    too_long = any(len(part.encode(errors="replace")) > 255 for part in PurePath(name).parts)
    return too_long or (" " in name and name.rstrip().endswith((".", "!", "?")) and not glob.glob(name))  # noqa: PTH207


def announce_torch(log: Log) -> None:
    """Loading it takes seconds, but only once in a notebook."""
    if "torch" not in sys.modules:
        log.stage("loading PyTorch")
