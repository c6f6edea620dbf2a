"""This machine's cores and memory, within the limits that a container or a scheduler sets."""

import contextlib
import ctypes
import math
import os
import sys
import threading
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")


def cores() -> int:
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    quotas = [int(words[0]) / int(words[1]) for words in _cgroup_values("cpu", "cpu.max") if words[0].isdigit()]
    return math.ceil(min([allowed, *quotas]))


def cores_per_rank(local_ranks: int) -> int:
    """A scheduler may have bound each rank to its own share already."""
    return max(1, min(cores(), (os.cpu_count() or 1) // local_ranks))


def memory_limit() -> int:
    values = [*_cgroup_values("memory", "memory.max"), *_cgroup_values("memory", "memory.limit_in_bytes")]
    return min([psutil.virtual_memory().total, *(int(words[0]) for words in values if words[0].isdigit())])


def memory_used() -> int:
    """Without mapped files, such as the corpus, which the system can drop at will."""
    info = psutil.Process().memory_info()
    return int(info.rss - getattr(info, "shared", 0))


def memory_free() -> int:
    return min(memory_limit() - memory_used(), psutil.virtual_memory().available)


def swapped_bytes() -> int:
    """This process's own memory in swap, where the system tells."""
    with contextlib.suppress(OSError):
        for line in Path("/proc/self/status").read_text().splitlines():
            if line.startswith("VmSwap:"):
                return 1024 * int(line.split()[1])
    return 0


def keep_freed_memory() -> None:
    """glibc returns large blocks to the system, so that every step would fault the same pages in again."""
    trim_threshold, mmap_threshold = -1, -3
    if sys.platform == "linux" and (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        mallopt(mmap_threshold, 32 << 20)
        mallopt(trim_threshold, 1 << 30)


def end_with_parent(parent: int) -> None:
    """So that killing a command outright leaves none of its helpers running."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _cgroup_values(controller: str, name: str) -> Iterator[list[str]]:
    """The file's words in this process's control group and in each one above it; versions 1 and 2."""
    with contextlib.suppress(OSError):
        for line in OWN_CGROUPS.read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                relative = Path(group.lstrip("/"))
                for folder in (relative, *relative.parents):
                    with contextlib.suppress(OSError):
                        yield (CGROUP_ROOT / controllers / folder / name).read_text().split() or [""]
