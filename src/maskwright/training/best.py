"""Decides which of a run's validations is the best, and so which checkpoint `keep_best` exports."""

from maskwright.storage.train_state import TrainState
from maskwright.telemetry.events import Eval
from maskwright.training.objective import ExampleSizes, Objective

# Scores that differ by at most this many examples' worth are level, and the less noisy loss decides. A guess.
_LEVEL_EXAMPLES = 2.5


def track(state: TrainState, result: Eval, objective: Objective) -> None:
    """Take a validation into the state."""
    loss = _loss(result, objective)
    is_best = state.best_loss is None or loss < state.best_loss
    # A stored run that has begun to choose by the loss alone goes on so.
    if objective.sizes and (state.top_score is not None or state.best_loss is None):
        is_best = _is_best_by_score(state, result, objective.sizes, has_lower_loss=is_best)
    state.last_eval = state.step
    state.logit_scale = result.logit_scale
    state.evals_since_best = 0 if is_best else state.evals_since_best + 1
    if is_best:
        state.best_loss = loss
        state.best_step = state.step
    if not objective.settings.keep_best:
        state.best_step = None


def _is_best_by_score(state: TrainState, result: Eval, sizes: ExampleSizes, has_lower_loss: bool) -> bool:
    score = next(iter(result.metrics.values()))
    if not result.step:
        state.start_score = score
    noise = _LEVEL_EXAMPLES / sizes.validation_examples
    state.top_score = score if state.top_score is None else max(state.top_score, score)
    if state.start_score is not None and score < state.start_score:
        return False
    ends_level = state.finished and score > state.top_score - sizes.noise_at_the_end
    if not ends_level and score < state.top_score - noise:
        return False
    if not (ends_level or has_lower_loss or state.best_score is None or state.best_score < state.top_score - noise):
        return False
    state.best_score = score
    return True


def _loss(result: Eval, objective: Objective) -> float:
    """Return the loss to compare. A continued model may give up some of its first objective to learn a new one."""
    if not (objective.settings.from_ and result.objectives):
        return result.loss
    scored = objective.loss_weights.keys() & result.objectives.keys()
    return sum(objective.loss_weights[name] * result.objectives[name]["loss"] for name in sorted(scored))
