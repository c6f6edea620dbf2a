"""Telling a diverging run from a noisy one, step by step. The watch is saved with each checkpoint."""

import math
from typing import NamedTuple

from pydantic import BaseModel

_SMOOTHING = 0.05
# Their mean is the level that a pretrained model can fall from.
_FIRST_STEPS = 5
_BAD_STEPS = 3
_LASTING_STEPS = 30


class Divergence(NamedTuple):
    code: str
    evidence: str


class DivergenceDetector(BaseModel):
    steps: int = 0
    first: float = 0.0
    smooth: float = 0.0
    noise: float = 0.0
    best: float | None = None
    best_step: int = 0
    # Non-finite steps; each good step forgives a tenth of one.
    bad_steps: float = 0.0
    rising: bool = False
    collapsed_for: int = 0

    @property
    def suspect(self) -> bool:
        """A checkpoint saved now is not one to go back to."""
        return self.bad_steps > 0 or self.rising or self.collapsed_for > 0

    def observe(self, step: int, loss: float, chance: float, is_last: bool = False) -> Divergence | None:
        """`chance` is the loss of knowing only how frequent each answer is. The last step cannot wait and see."""
        if not math.isfinite(loss):
            self.bad_steps += 1
            if self.bad_steps < _BAD_STEPS:
                return None
            return Divergence("non-finite", f"The loss or gradient was not finite in several steps up to step {step}.")
        self.bad_steps = max(0.0, self.bad_steps - 0.1)
        self.steps += 1
        if self.steps == 1:
            self.first = self.smooth = loss
        ceiling = 1.3 * max(self.first, chance)
        loss = min(loss, 3 * ceiling)  # one wild step must not outlast the patience below
        rate = max(_SMOOTHING, 1 / self.steps)
        self.smooth += rate * (loss - self.smooth)
        if self.best is None or self.smooth < self.best or self.steps <= _FIRST_STEPS:
            self.best, self.best_step = self.smooth, step
        gained, lost = chance - self.best, self.smooth - self.best
        forgetting = gained > 0.08 * chance and lost > self.noise
        self.rising = forgetting and lost > 0.3 * gained
        if not self.rising:
            self.noise += rate * (abs(loss - self.smooth) - self.noise)
        collapsed = (forgetting and lost > 0.6 * gained) or self.smooth > ceiling
        self.collapsed_for = self.collapsed_for + 1 if collapsed else 0
        if self.collapsed_for < (_BAD_STEPS if is_last and self.smooth > ceiling else _LASTING_STEPS):
            return None
        was = f"{self.best:.2f} at step {self.best_step}" if forgetting else f"{self.first:.2f} at the start"
        return Divergence(
            "collapse",
            f"The training loss rose from {was} to {self.smooth:.2f} at step {step}, and stayed there "
            f"(guessing gives {chance:.2f}).",
        )
