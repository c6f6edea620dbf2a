"""What surrounds every command that takes time: progress on stderr, and stopping on a signal."""

import os
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from maskwright.errors import MaskwrightError
from maskwright.files import StrPath
from maskwright.health.history import History
from maskwright.log import Log
from maskwright.runtime import launchers, signals
from maskwright.views import terminal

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
    return list(paths) if isinstance(paths, Sequence) and not isinstance(paths, str) else [paths]
