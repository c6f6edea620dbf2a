"""Threads that each take a share of a micro-batch's rows.

torch splits every operation over the cores, which then wait for each other. A small model's operations are too short
for that to pay, and beside another busy program each of those waits is long. Whole passes wait once.
"""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache
from typing import TypeVar

import torch

Item = TypeVar("Item")
Result = TypeVar("Result")


def map_over(workers: int, function: Callable[[Item], Result], items: Sequence[Item]) -> list[Result]:
    """Call the function on every item, in so many threads, which divide this one's cores between them."""
    if workers == 1 or len(items) == 1:
        return list(map(function, items))
    pool = _pool(workers, max(1, torch.get_num_threads() // workers))
    futures = [pool.submit(function, item) for item in items]
    wait(futures)  # also for the others if one fails
    return [future.result() for future in futures]


@cache
def _pool(workers: int, threads_each: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(workers, "worker", initializer=_take_threads, initargs=(threads_each,))


def _take_threads(count: int) -> None:
    # On its first use in a thread torch gives that the number last set anywhere, so this must come first.
    torch.get_num_threads()
    torch.set_num_threads(count)
