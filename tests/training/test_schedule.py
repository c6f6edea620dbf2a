"""The learning rate at each step, and that asking for it changes nothing."""

import pytest

from maskwright.config.request import make_settings, resolved
from maskwright.storage.train_state import Progress, TrainState
from maskwright.training.schedule import Schedule

CHOICES = {"batch_size": 1, "lr": 1.0, "model.vocab_size": 10, "model.max_positions": 128}


def start(values):
    state = TrainState()
    schedule = Schedule(resolved(make_settings(values), CHOICES), state, Progress(steps=1, time=1))
    state.segment = schedule.new_segment()
    return schedule


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1, 1, 1]),
        ("wsd", [0.5, 1, 1, 1, 1, 0.75, 0.5, 0.25]),
        ("polynomial", [0.5, 7 / 8, 6 / 8, 5 / 8, 4 / 8, 3 / 8, 2 / 8, 1 / 8]),
        ("inverse-sqrt", [0.5, *((2 / step) ** 0.5 for step in range(2, 9))]),
    ],
)
def test_the_shapes(shape, expected):
    schedule = start({"steps": 8, "warmup": 2, "schedule.shape": shape})
    rates = []
    while schedule.steps_left():
        rates.append(schedule.lr())
        schedule.state.spent.steps += 1
    assert rates == pytest.approx(expected)


def test_asking_for_the_learning_rate_leaves_the_state_alone():
    schedule = start({"time": "10s", "schedule.shape": "constant"})
    before = schedule.state.model_copy(deep=True)
    assert schedule.timed_warmup_is_ending()
    assert schedule.lr() == 1
    assert schedule.state == before
