"""The training state: everything besides tensors that decides the next step, whatever the number of ranks.

It is saved in each checkpoint's `state.json`, so field names (or their aliases) are a stored format.
"""

from pydantic import BaseModel, ConfigDict, Field

from maskwright.health.divergence import DivergenceDetector


class Progress(BaseModel):
    """An amount of training, in each of the budget's units."""

    steps: int = 0
    tokens: int = 0
    epochs: float = 0.0
    time: float = 0.0


class ScheduleSegment(BaseModel):
    """A stretch with one warm-up and one decay: a phase, or what a larger budget added to it."""

    start: Progress
    # In steps. None while a warm-up that is a share of a time budget is still running.
    warmup: int | None


class TrainState(BaseModel):
    model_config = ConfigDict(validate_by_name=True, serialize_by_alias=True)

    spent: Progress = Field(default_factory=Progress)
    # The number of the next row: all the state that the data loader needs.
    rows: int = 0
    phase: int = 0
    segment: ScheduleSegment | None = Field(default=None, alias="leg")
    finished: bool = False
    # The step of the checkpoint that was kept before the learning rate began to decay.
    decay_step: int | None = None

    detector: DivergenceDetector = Field(default_factory=DivergenceDetector, alias="watch")
    lr_scale: float = 1.0
    rollbacks: int = 0
    rolled_back_to: int | None = None

    last_eval: int = 0
    best_loss: float | None = None
    best_step: int | None = None
    evals_since_best: int = 0
    # Fine-tuning: the main metric of the starting model, of the best one, and the highest so far.
    start_score: float | None = None
    best_score: float | None = None
    top_score: float | None = None
    # What the latest validation found that the logits must be multiplied by, to give true probabilities.
    logit_scale: float = 1.0

    # fp16 only.
    loss_scale: float = 2.0**14
    steps_at_scale: int = 0

    @property
    def step(self) -> int:
        return self.spent.steps
