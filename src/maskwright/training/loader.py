"""Asks an objective for this rank's batches, and on an accelerator builds the next ones while the device works."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache

from maskwright.config.schema import ResolvedPhase
from maskwright.runtime import host
from maskwright.runtime.context import RunContext
from maskwright.training.objective import Batch, Objective

# NumPy works on large arrays without Python's lock, so a few threads add up. A guess at how many.
_MOST_THREADS = 3


class DataLoader:
    """Gives this rank's part of any update. It has no position of its own, so resuming needs nothing from it."""

    def __init__(self, objective: Objective, context: RunContext) -> None:
        self.objective = objective
        self.world = context.replicas
        # On a CPU another thread would only take a core from the step.
        spare_cores = 0 if context.device.kind == "cpu" else max(1, host.cores_per_rank(context.world.local_size) - 1)
        self._ahead = min(spare_cores, _MOST_THREADS)
        self._threads = ThreadPoolExecutor(_MOST_THREADS, "batches")
        self._prefetched: dict[tuple[int, ResolvedPhase], Future[Batch]] = {}
        self.batch_at = lru_cache(1)(self._load)

    def _load(self, first_row: int, phase: ResolvedPhase) -> Batch:
        earlier = self._prefetched
        coming = [(first_row + steps * phase.batch_size, phase) for steps in range(1, self._ahead + 1)]
        self._prefetched = {key: earlier.get(key) or self._threads.submit(self._build, *key) for key in coming}
        prefetched = earlier.get((first_row, phase))
        return prefetched.result() if prefetched else self._build(first_row, phase)

    def _build(self, first_row: int, phase: ResolvedPhase) -> Batch:
        rows = range(first_row, first_row + phase.batch_size)
        mine = self.world.share(phase.batch_size)
        if rows[mine]:
            return self.objective.batch(rows, mine, phase.seq_len)
        # More ranks than rows: this one still has to take part in the gradient exchange.
        filler = self.objective.batch(rows, slice(0, 1), phase.seq_len)
        return replace(filler, targets=[0] * len(filler.targets), tokens=0)
