"""Everything besides tensors that decides the next step. It does not depend on the number of ranks."""

from pydantic import BaseModel, Field

from maskwright.training.divergence import DivergenceDetector


class Progress(BaseModel):
    """Named after the budget settings."""

    steps: int = 0
    tokens: int = 0
    epochs: float = 0.0
    time: float = 0.0


class ScheduleSegment(BaseModel):
    """A stretch with one warm-up and one decay: a phase, or what a larger budget added to it."""

    start: Progress
    # None while a warm-up that is a share of a time budget is still running.
    warmup: int | None


class State(BaseModel):
    spent: Progress = Field(default_factory=Progress)
    rows: int = 0
    phase: int = 0
    leg: ScheduleSegment | None = None
    finished: bool = False
    decay_step: int | None = None

    watch: DivergenceDetector = Field(default_factory=DivergenceDetector)
    lr_scale: float = 1.0
    rollbacks: int = 0
    rolled_back_to: int | None = None

    last_eval: int = 0
    best_loss: float | None = None
    best_step: int | None = None
    evals_since_best: int = 0

    loss_scale: float = 2.0**14
    steps_at_scale: int = 0

    @property
    def step(self) -> int:
        return self.spent.steps
