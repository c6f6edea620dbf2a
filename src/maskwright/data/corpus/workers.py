"""The processes that share the work of preparing text."""

import os
import signal
from collections.abc import Callable, Iterator
from concurrent.futures import Executor
from contextlib import contextmanager

from maskwright.errors import MaskwrightError
from maskwright.runtime import host
from maskwright.runtime.context import RankContext

_SINGLE_THREADED = {"TOKENIZERS_PARALLELISM": "false", "OPENBLAS_NUM_THREADS": "1"}


@contextmanager
def started(count: int, rank: RankContext, set_up: Callable[[], None] | None = None) -> Iterator[Executor | None]:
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
