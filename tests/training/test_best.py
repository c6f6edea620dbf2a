"""Which validation is the best."""

from types import SimpleNamespace

import pytest

from maskwright import Settings
from maskwright.storage.train_state import TrainState
from maskwright.telemetry.events import Eval
from maskwright.training import best
from maskwright.training.objective import ExampleSizes


@pytest.mark.parametrize(
    ("examples", "scores_and_losses", "chosen"),
    [
        # The lowest loss has a score that is nine points lower.
        (900, [(0.50, 0.69), (0.645, 0.62), (0.738, 0.9)], 2),
        (900, [(0.70, 0.6), (0.775, 0.5), (0.733, 0.45)], 1),
        # A lead of one example in forty is noise, and the loss decides.
        (40, [(0.60, 0.7), (0.825, 0.5), (0.80, 0.4)], 2),
        (40, [(0.60, 0.7), (0.80, 0.4), (0.825, 0.5)], 1),
        # Nor may such leads add up unnoticed.
        (40, [(0.60, 0.7), (0.80, 0.4), (0.85, 0.5), (0.90, 0.6)], 3),
        (40, [(0.80, 0.5), (0.775, 0.3)], 0),
    ],
)
def test_the_score_decides_unless_its_lead_is_noise(examples, scores_and_losses, chosen):
    objective = SimpleNamespace(sizes=ExampleSizes(10, examples, examples), settings=Settings(keep_best=True))
    state = TrainState()
    for step, (score, loss) in enumerate(scores_and_losses):
        state.spent.steps = step
        result = Eval(step=step, loss=loss, baseline=0.69, accuracy=score, metrics={"accuracy": score})
        best.track(state, result, objective)
    assert state.best_step == chosen


@pytest.mark.parametrize(("noise", "last_score", "chosen"), [(0.02, 0.79, 2), (0.02, 0.77, 1), (0, 0.79, 1)])
def test_a_taggers_last_validation_needs_only_to_be_level(noise, last_score, chosen):
    objective = SimpleNamespace(sizes=ExampleSizes(10, 900, 900, noise), settings=Settings(keep_best=True))
    state = TrainState()
    for step, (score, loss) in enumerate([(0.3, 0.2), (0.8, 0.05), (last_score, 0.06)]):
        state.spent.steps, state.finished = step, step == 2
        best.track(state, Eval(step=step, loss=loss, baseline=0.3, accuracy=score, metrics={"f1": score}), objective)
    assert state.best_step == chosen
