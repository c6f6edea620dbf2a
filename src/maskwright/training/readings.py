"""What a step measures: on one rank, and over all of them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from maskwright.training.objective import Objective


class Readings(NamedTuple):
    """One rank's measurements of a step."""

    # Each objective's loss, summed over this rank's targets.
    loss_sums: list[float]
    # Of the gradient over all ranks, before clipping.
    grad_norm: float
    # Computing time before the last backward pass, in which the rank also waits for the others.
    seconds: float


# Returns a step's readings, and waits for the device if they are not there yet.
Fetch = Callable[[], Readings]


@dataclass(frozen=True)
class StepResult:
    """What a step measured, over all ranks. It is the same on each."""

    # The mean loss of each objective that had targets, and their weighted sum.
    losses: dict[str, float]
    loss: float
    auxiliary_losses: dict[str, float]
    grad_norm: float
    rank_seconds: list[float]
    # In fp16: the scaled gradients overflowed, which is routine.
    overflowed: bool

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.loss) and (math.isfinite(self.grad_norm) or self.overflowed)


def combine(ranks: Sequence[Readings], targets: Sequence[int], objective: Objective, loss_scale: float) -> StepResult:
    """Join the ranks' readings. `targets` counts each objective's over all ranks."""
    weights = objective.loss_weights
    losses = {
        name: sum(rank.loss_sums[index] for rank in ranks) / targets[index]
        for index, name in enumerate(weights)
        if targets[index]
    }
    auxiliary = {name: losses.pop(name) for name in objective.auxiliary_losses if name in losses}
    grad_norm = ranks[0].grad_norm
    return StepResult(
        losses=losses,
        loss=sum(weights[name] * loss for name, loss in losses.items()),
        auxiliary_losses=auxiliary,
        grad_norm=grad_norm,
        rank_seconds=[rank.seconds for rank in ranks],
        overflowed=loss_scale > 1 and not math.isfinite(grad_norm),
    )
