"""Threads that each take a share of a micro-batch's rows.

torch splits every operation over the cores, which then wait for each other. A small model's operations are too short
for that to pay, and beside another busy program each of those waits is long. Whole passes wait once.
"""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from typing import TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")


@contextmanager
def sharing_cores(workers: int) -> Iterator[None]:
    """Leave this thread one worker's share of torch's threads."""
    threads = torch.get_num_threads()
    if workers > 1:
        torch.set_num_threads(max(1, threads // workers))
    try:
        yield
    finally:
        if workers > 1:
            torch.set_num_threads(threads)


def map_at_once(function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Call the function on every item at once, and on the first in this thread. Use it within `sharing_cores`."""
    first, *others = items
    pool = _pool(torch.get_num_threads())
    futures = [pool.submit(function, item) for item in others]
    try:
        own = function(first)
    finally:
        wait(futures)
    return [own, *(future.result() for future in futures)]


@cache
def _pool(threads_each: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_name_prefix="worker", initializer=torch.set_num_threads, initargs=(threads_each,))
