"""Finds where a repeated command takes up a run whose budget has grown."""

from pathlib import Path

from maskwright.config.schema import Settings
from maskwright.storage import checkpoint_format
from maskwright.storage.checkpoint_format import Checkpoint
from maskwright.telemetry.log import Log


def budget_has_grown(checkpoint: Checkpoint, settings: Settings) -> bool:
    budget = settings.budget
    earlier = checkpoint.metadata.settings.budget
    if budget.unit == earlier.unit:
        return budget.amount > earlier.amount
    return bool(budget.amount > getattr(checkpoint.state.spent, budget.unit))


def for_larger_budget(checkpoint: Checkpoint, settings: Settings, run: Path, log: Log) -> Checkpoint:
    """Return the checkpoint to go on from.

    `wsd` goes back to before its decay, at the full learning rate. A schedule that has decayed otherwise gets a new
    segment, with a new warm-up.
    """
    state = checkpoint.state
    shape = settings.schedule.shape
    at_full_lr = shape == "wsd" and not state.finished and state.decay_step is None
    folders = checkpoint_format.folders(run)
    if state.decay_step in folders and (earlier := checkpoint_format.load_verified(folders[state.decay_step], log)):
        log.note(f"The budget has grown, so training goes on from step {earlier.step:,}, before the decay began.")
        checkpoint = earlier
        at_full_lr = True

    state = checkpoint.state.model_copy()
    state.decay_step = None
    state.evals_since_best = 0
    if at_full_lr or shape in ("constant", "inverse-sqrt"):
        state.finished = False
    else:
        state.segment = None
    return checkpoint.with_state(state)
