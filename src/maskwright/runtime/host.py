"""This machine's cores and memory, within the limits that a container or a scheduler sets."""

import contextlib
import ctypes
import math
import os
import sys
import threading
import time
from collections.abc import Collection, Iterator
from pathlib import Path

import psutil

from maskwright.runtime import launchers

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
# Parameters of mallopt, from glibc's malloc.h.
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def cores() -> int:
    """Return the number of cores that this process may use, given its affinity and its container's quota."""
    import loky  # slow to import

    return int(loky.cpu_count())


def cores_per_rank(local_ranks: int) -> int:
    """Return one rank's share of the cores that its job has on this machine."""
    own = cores()
    shared = [os.cpu_count() or 1]
    if (allocated := os.environ.get("SLURM_CPUS_ON_NODE", "")).isdigit():
        shared.append(int(allocated))
    # A quota is for all ranks together. The affinity may not be: launchers other than torchrun bind each to its share.
    if own < len(_affinity()) or launchers.detect().launcher == "torchrun":
        shared.append(own)
    return max(1, min(own, min(shared) // local_ranks))


def _affinity() -> Collection[int]:
    return os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)


def spare_core_seconds() -> float:
    """Return a clock of the time that this process's cores have spent on it or idle: what others have left it."""
    times = psutil.cpu_times(percpu=True)
    allowed = _affinity()
    idle = sum(core.idle + getattr(core, "iowait", 0) for index, core in enumerate(times) if index in allowed)
    # Some sandboxes keep no such accounts.
    return float(idle + time.process_time()) if idle else math.nan


def memory_limit() -> int:
    """Return the bytes of memory that this process may use: the machine's, or a lower cgroup limit."""
    limits = [psutil.virtual_memory().total]
    for path in _memory_limit_files():
        with contextlib.suppress(OSError, ValueError):  # no limit reads as "max"
            limits.append(int(path.read_text()))
    return min(limits)


def memory_used() -> int:
    """Return this process's resident bytes, without mapped files such as the corpus, which the system can drop."""
    info = psutil.Process().memory_info()
    return int(info.rss - getattr(info, "shared", 0))


def memory_free() -> int:
    """Return the bytes that this process can still allocate."""
    return min(memory_limit() - memory_used(), psutil.virtual_memory().available)


def swapped_bytes() -> int:
    """Return the bytes of this process that are in swap, or 0 where the system does not tell."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/status").read_text().splitlines():
            if line.startswith("VmSwap:"):
                kilobytes = int(line.split()[1])
                return 1024 * kilobytes
    return 0


def set_torch_environment() -> None:
    """Set the variables that torch reads as it loads, unless the user has."""
    # Its C++ side warns on every rank about things that are in order, such as a host name without a DNS entry.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    # Between operations, its threads spin for milliseconds. Beside a busy program, that keeps the very thread that they
    # wait for from running. This count is still enough to span the gap between two operations.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "3000")
    # Tensors too large for `keep_freed_memory` are mapped anew in every step, which huge pages make cheap.
    if Path("/sys/kernel/mm/transparent_hugepage").exists():
        os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def keep_freed_memory() -> None:
    """Tell glibc to keep freed memory for reuse.

    By default it returns large blocks to the system, so that every step would fault the same pages in again.
    """
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(_M_MMAP_THRESHOLD, 32 << 20)  # the most that glibc documents for 64-bit systems
        mallopt(_M_TRIM_THRESHOLD, 1 << 30)  # a guess


def end_with_parent(parent: int) -> None:
    """Exit this process when its parent does, so that killing a command leaves none of its workers running."""

    def watch() -> None:
        with contextlib.suppress(psutil.Error):
            process = psutil.Process(parent)
            # On Windows, an orphan keeps its parent's id.
            while os.getppid() == parent and process.is_running():
                time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _memory_limit_files() -> Iterator[Path]:
    """Yield the file of this process's cgroup and of each one above it, since all of their limits apply."""
    with contextlib.suppress(OSError):
        for line in OWN_CGROUPS.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            # Version 2 has one hierarchy, and names no controllers.
            if not controllers or "memory" in controllers.split(","):
                own = Path(group.lstrip("/"))
                name = "memory.limit_in_bytes" if controllers else "memory.max"
                yield from (CGROUP_ROOT / controllers / folder / name for folder in (own, *own.parents))
