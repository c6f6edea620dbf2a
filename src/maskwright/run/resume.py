"""Where a repeated command takes up a run, also when its budget has grown."""

from dataclasses import replace
from pathlib import Path

from maskwright.config.schema import Settings
from maskwright.errors import InputError
from maskwright.telemetry.log import Log
from maskwright.training import checkpoint_format
from maskwright.training.checkpoint_format import Checkpoint
from maskwright.training.schedule import budget


def require_same_data(saved: Checkpoint, fingerprint: str, run: Path) -> None:
    if fingerprint != saved.record.data_fingerprint:
        message = f"{run} was trained on other data ({', '.join(saved.record.settings.text)}, as it was then)."
        raise InputError(
            "changed-corpus", message, f"Restore it; or, to go on with new text, use --from {run} and another --out."
        )


def has_grown(saved: Checkpoint, settings: Settings) -> bool:
    (unit, amount), (old_unit, old_amount) = budget(settings), budget(saved.record.settings)
    return bool(amount > (old_amount if unit == old_unit else getattr(saved.record.state.spent, unit)))


def for_larger_budget(saved: Checkpoint, settings: Settings, run: Path, log: Log) -> Checkpoint:
    """`wsd` goes on from before its decay, at the full rate. Other schedules append a stretch with a new warm-up."""
    state = saved.record.state
    holds_rate = settings.schedule.shape == "wsd" and not state.finished and state.decay_step is None
    if state.decay_step in (found := checkpoint_format.folders(run)) and (
        earlier := checkpoint_format.read(found[state.decay_step], log)
    ):
        log.note(f"The budget has grown, so training goes on from step {earlier.step:,}, before the decay began.")
        saved, holds_rate = earlier, True
        state = earlier.record.state
    keeps_leg = holds_rate or settings.schedule.shape in ("constant", "inverse-sqrt")
    changes = {"finished": False} if keeps_leg else {"leg": None}
    state = state.model_copy(update={"decay_step": None, "evals_since_best": 0, **changes})
    return replace(saved, record=saved.record.model_copy(update={"state": state}))
