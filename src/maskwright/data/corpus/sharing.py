"""Shares the work of preparing text: parts of the input among a job's ranks, and tasks among each rank's processes.

The parts depend on the files alone, and so the corpus does not depend on the number of ranks.
"""

import os
import signal
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager
from typing import NamedTuple

from maskwright.data.readers.input_file import InputFile
from maskwright.data.readers.sources import Group, Source
from maskwright.errors import MaskwrightError
from maskwright.runtime import host
from maskwright.runtime.context import RankContext

# A part ends with the file that takes it to this size. Shards end there too, so changing it changes large corpora.
PART_BYTES = 256_000_000
Inspected = dict[Source, InputFile]
_SINGLE_THREADED = {"TOKENIZERS_PARALLELISM": "false", "OPENBLAS_NUM_THREADS": "1"}


class Part(NamedTuple):
    """Consecutive files of one group."""

    group: Group
    sources: Inspected


def divided(sources: Inspected) -> list[Part]:
    parts = []
    for group in dict.fromkeys(source.group for source in sources):
        size = PART_BYTES
        for source in (source for source in sources if source.group == group):
            if size >= PART_BYTES:
                parts.append(Part(group, {}))
                size = 0
            parts[-1].sources[source] = sources[source]
            size += source.path.stat().st_size
    return parts


def readers(part: int, parts: int, ranks: int) -> range:
    """Return the ranks that read the part of this number. There are several only if the ranks outnumber the parts."""
    return range(part % ranks, ranks, parts)


@contextmanager
def worker_pool(count: int, rank: RankContext, set_up: Callable[[], None] | None = None) -> Iterator[Executor | None]:
    """Yield a pool of processes that have each run `set_up`, or None if fewer than two are wanted."""
    if count < 2:
        yield None
        return
    import loky

    pool = loky.ProcessPoolExecutor(count, initializer=_start, initargs=(os.getpid(), set_up), env=_SINGLE_THREADED)
    try:
        yield pool
    except loky.BrokenProcessPool:
        rank.check_stop()  # a signal sent to the whole job ends the workers too
        fix = "Repeat the command, perhaps with fewer --workers; finished shards are kept."
        raise MaskwrightError("killed", "A worker process was killed, probably for memory.", fix) from None
    finally:
        pool.shutdown()


def _start(parent: int, set_up: Callable[[], None] | None) -> None:
    """Set up a worker process, which leaves signals to its parent and ends with it."""
    for name in ("SIGINT", "SIGHUP", "SIGUSR1"):
        if hasattr(signal, name):
            signal.signal(getattr(signal, name), signal.SIG_IGN)
    host.end_with_parent(parent)
    if set_up:
        set_up()
