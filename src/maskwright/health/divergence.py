"""Tells a diverging run from a noisy one, step by step.

The thresholds are guesses, checked against the runs of benchmarks/health.py and against simulated noise.
"""

import math
from typing import NamedTuple

from pydantic import BaseModel

_SMOOTHING = 0.05
# Their mean is the level that a pretrained model can fall from.
_FIRST_STEPS = 5
_BAD_STEPS = 3
_LASTING_STEPS = 30
# The share of the loss of guessing that a model must have gained before it can be said to forget. A batch of labels is
# far noisier than one of tokens, and a fitted head may stay just below guessing, where easy batches look like gain.
LEAST_GAIN = 0.08
LEAST_GAIN_ON_LABELS = 0.3


class Divergence(NamedTuple):
    code: str
    evidence: str


class DivergenceDetector(BaseModel):
    """Follows the training loss. It is saved with each checkpoint, so its field names are a stored format."""

    steps: int = 0
    first: float = 0.0
    # Moving averages of the loss, and of its distance from that average.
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
        """Whether a checkpoint saved now is unfit to go back to."""
        return self.bad_steps > 0 or self.rising or self.collapsed_for > 0

    def observe(
        self, step: int, loss: float, chance: float, is_last: bool = False, least_gain: float = LEAST_GAIN
    ) -> Divergence | None:
        """Take in a step's loss, and return the evidence if the run has diverged.

        `chance` is the loss of knowing only how frequent each answer is. The last step cannot wait and see.
        """
        if not math.isfinite(loss):
            self.bad_steps += 1
            if self.bad_steps < _BAD_STEPS:
                return None
            return Divergence("non-finite", f"The loss or gradient was not finite in several steps up to step {step}.")
        self.bad_steps = max(0.0, self.bad_steps - 0.1)
        self.steps += 1
        if self.steps == 1:
            self.first = loss
            self.smooth = loss
        ceiling = 1.3 * max(self.first, chance)
        loss = min(loss, 3 * ceiling)  # one wild step must not outlast the patience below
        rate = max(_SMOOTHING, 1 / self.steps)
        self.smooth += rate * (loss - self.smooth)
        if self.best is None or self.smooth < self.best or self.steps <= _FIRST_STEPS:
            self.best = self.smooth
            self.best_step = step

        gained = chance - self.best
        lost = self.smooth - self.best
        forgetting = gained > least_gain * chance and lost > self.noise
        self.rising = forgetting and lost > 0.3 * gained
        if not self.rising:
            self.noise += rate * (abs(loss - self.smooth) - self.noise)
        exploded = self.smooth > ceiling
        collapsed = exploded or (forgetting and lost > 0.6 * gained)
        self.collapsed_for = self.collapsed_for + 1 if collapsed else 0
        patience = _BAD_STEPS if is_last and exploded else _LASTING_STEPS
        if self.collapsed_for < patience:
            return None
        was = f"{self.best:.2f} at step {self.best_step}" if forgetting else f"{self.first:.2f} at the start"
        return Divergence(
            "collapse",
            f"The training loss rose from {was} to {self.smooth:.2f} at step {step}, and stayed there "
            f"(guessing gives {chance:.2f}).",
        )
