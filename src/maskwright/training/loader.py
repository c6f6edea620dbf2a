"""Batches for the loop. On an accelerator the next one is built while the device works on this one."""

from concurrent.futures import Future, ThreadPoolExecutor

from maskwright.config.schema import FilledPhase
from maskwright.training.task import Batch, RunContext, Task


class DataLoader:
    def __init__(self, task: Task, context: RunContext) -> None:
        self.task, self.world = task, context.world
        # On a CPU a second thread would only take a core from the step.
        self._thread = ThreadPoolExecutor(1, "batches") if context.device.kind != "cpu" else None
        self._ahead: dict[tuple[int, FilledPhase], Future[Batch]] = {}

    def at(self, first_row: int, phase: FilledPhase) -> Batch:
        ready = self._ahead.get((first_row, phase))
        batch = ready.result() if ready else self._build(first_row, phase)
        if self._thread:
            following = (first_row + phase.batch_size, phase)
            self._ahead = {following: self._thread.submit(self._build, *following)}
        return batch

    def _build(self, first_row: int, phase: FilledPhase) -> Batch:
        rows, mine = range(first_row, first_row + phase.batch_size), self.world.share(phase.batch_size)
        if rows[mine]:
            return self.task.batch(rows, mine, phase.seq_len)
        # More ranks than rows: this one still has to take part in the gradient exchange.
        filler = self.task.batch(rows, slice(0, 1), phase.seq_len)
        return Batch(filler.rows, [0] * len(filler.targets), 0, filler.shortcuts)
