"""The data loader. On an accelerator, it builds the next batch while the device works on this one."""

from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import lru_cache

from maskwright.config.schema import ResolvedPhase
from maskwright.runtime.context import RunContext
from maskwright.training.objective import Batch, Objective


class DataLoader:
    """Gives this rank's part of any update. It has no position of its own, so resuming needs nothing from it."""

    def __init__(self, objective: Objective, context: RunContext) -> None:
        self.objective = objective
        self.world = context.replicas
        # On a CPU a second thread would only take a core from the step.
        self._thread = ThreadPoolExecutor(1, "batches") if context.device.kind != "cpu" else None
        self._prefetched: dict[tuple[int, ResolvedPhase], Future[Batch]] = {}
        self.batch_at = lru_cache(1)(self._load)

    def _load(self, first_row: int, phase: ResolvedPhase) -> Batch:
        prefetched = self._prefetched.get((first_row, phase))
        batch = prefetched.result() if prefetched else self._build(first_row, phase)
        if self._thread:
            next_row = first_row + phase.batch_size
            self._prefetched = {(next_row, phase): self._thread.submit(self._build, next_row, phase)}
        return batch

    def _build(self, first_row: int, phase: ResolvedPhase) -> Batch:
        rows = range(first_row, first_row + phase.batch_size)
        mine = self.world.share(phase.batch_size)
        if rows[mine]:
            return self.objective.batch(rows, mine, phase.seq_len)
        # More ranks than rows: this one still has to take part in the gradient exchange.
        filler = self.objective.batch(rows, slice(0, 1), phase.seq_len)
        return replace(filler, targets=[0] * len(filler.targets), tokens=0)
