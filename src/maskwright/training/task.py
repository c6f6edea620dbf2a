"""All that the loop knows about what is being learned."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor

from maskwright.model.model import Model
from maskwright.runtime.device import Device
from maskwright.runtime.process_group import ProcessGroup
from maskwright.telemetry.events import Eval
from maskwright.telemetry.log import Log

Tensors = Mapping[str, Tensor]


def as_tensors(arrays: Mapping[str, np.ndarray]) -> dict[str, Tensor]:
    return {name: torch.from_numpy(np.require(array, requirements=["C", "W"])) for name, array in arrays.items()}


def micro_batches(rows: Tensors, size: int) -> Iterator[dict[str, Tensor]]:
    for start in range(0, len(rows["ids"]), size):
        yield {name: values[start : start + size] for name, values in rows.items()}


@dataclass(frozen=True)
class RunContext:
    """Where the work runs, and where it reports."""

    device: Device
    world: ProcessGroup
    log: Log

    def add_up(self, rows: Tensors, size: int, measure: Callable[[Tensors], Tensor]) -> list[float]:
        """The sum of a vector of measures over all rows, with the ranks sharing the work."""
        mine = self.world.share(len(rows["ids"]))
        parts = []
        for micro in micro_batches({name: values[mine] for name, values in rows.items()}, size):
            with self.device.autocast():
                result = measure(self.device.to_device(micro))
            self.device.mark_step()
            parts.append(result.tolist())
            self.log.beat("evaluating")
        everyone = [part for theirs in self.world.all_gather_object(parts) for part in theirs]
        return [sum(column) for column in zip(*everyone, strict=True)]


@dataclass(frozen=True)
class Batch:
    """This rank's part of an update. Every tensor in `rows` has one entry per row."""

    rows: Tensors
    targets: list[int]
    tokens: int
    # The same on every rank: what makes the loss a cheaper approximation. Left out near the end of training.
    shortcuts: Tensors = field(default_factory=dict)

    @property
    def scored_pieces(self) -> int | None:
        return len(self.shortcuts["candidates"]) if "candidates" in self.shortcuts else None


class Task(Protocol):
    @property
    def objectives(self) -> Sequence[str]: ...

    @property
    def chance_loss(self) -> float:
        """The training loss of a model that knows only how frequent each answer is."""

    def rows_per_epoch(self, seq_len: int) -> float: ...

    def batch(self, rows: range, mine: slice, seq_len: int) -> Batch:
        """A pure function: `mine` of the update that is made of these row numbers."""

    def losses(self, model: Model, rows: Tensors, shortcuts: Tensors) -> Tensor:
        """The summed loss of each objective."""

    def evaluate(self, model: Model, context: RunContext, micro_batch: int, step: int) -> Eval:
        """Called on all ranks, in evaluation mode; gives the same result on each."""

    def samples(self, model: Model, context: RunContext) -> list[dict[str, Any]]: ...
