"""The other ranks, the log, the stop flag and the device, which most work needs together."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from maskwright.runtime.process_group import ProcessGroup
from maskwright.runtime.signals import StopFlag
from maskwright.telemetry.log import Log

if TYPE_CHECKING:
    from torch import Tensor

    from maskwright.runtime.device import Device

Tensors = Mapping[str, "Tensor"]
_T = TypeVar("_T")


@dataclass(frozen=True)
class RankContext:
    """What work needs even without a device, and so without torch."""

    world: ProcessGroup
    log: Log
    stop: StopFlag

    def stage(self, name: str, total: float | None = None) -> None:
        """Begin a stage, unless a signal has asked for a stop."""
        self.check_stop()
        self.log.stage(name, total)

    def advance(self, amount: float = 0) -> None:
        """Report progress in the stage, at a point where it can stop."""
        self.log.advance(amount)
        self.check_stop()

    def check_stop(self) -> None:
        """Raise `Stopped` if a signal has come. Long work calls this wherever stopping loses nothing."""
        self.stop.check(self.log.activity.name)


@dataclass(frozen=True)
class RunContext(RankContext):
    """What work with a model needs."""

    device: "Device"

    @property
    def replicas(self) -> ProcessGroup:
        """The ranks that divide a batch. XLA's hosts do not: each runs one program on all rows, which XLA divides."""
        return ProcessGroup() if self.device.kind == "xla" else self.world

    def by_row(self, compute: Callable[[list[int]], Mapping[int, _T]], batches: Sequence[list[int]]) -> dict[int, _T]:
        """Compute a result for each row of these batches. The ranks share the work, and each gets all the results."""
        own: dict[int, _T] = {}
        for rows in batches[self.replicas.rank :: self.replicas.size]:
            with self.device.autocast():
                own |= compute(rows)
            self.log.beat(self.log.activity.detail)
            self.check_stop()
        return {row: theirs[row] for theirs in self.replicas.all_gather_object(own) for row in theirs}

    def sum_over_rows(self, rows: Tensors, micro_batch: int, measure: "Callable[[Tensors], Tensor]") -> list[float]:
        """Sum a vector of measures over all rows. The ranks share the work, and each gets the whole sum."""
        mine = self.replicas.share(len(rows["ids"]))
        own_sums = []
        for start in range(mine.start, mine.stop, micro_batch):
            end = min(start + micro_batch, mine.stop)
            with self.device.autocast():
                result = measure(self.device.to_device({name: values[start:end] for name, values in rows.items()}))
            self.device.mark_step()
            own_sums.append(result.tolist())
            self.log.beat("evaluating")
            self.check_stop()
        all_sums = [sums for theirs in self.replicas.all_gather_object(own_sums) for sums in theirs]
        return [sum(column) for column in zip(*all_sums, strict=True)]
