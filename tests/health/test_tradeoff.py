"""The verdict on a student, and on int8."""

import math

import pytest

from maskwright.health import tradeoff
from maskwright.telemetry.events import Start, Tradeoff, decode, encode
from maskwright.telemetry.history import History


def measured(score, agreement, speedup=4, examples=3000):
    models = {
        "teacher": {"score": 0.9, "agreement": 1.0, "texts_per_second": 100},
        "student": {"score": score, "agreement": agreement, "texts_per_second": 100 * speedup},
    }
    metric = None if math.isnan(score) else "accuracy"
    return decode(encode(Tradeoff(metric=metric, examples=examples, threads=2, models=models)))


@pytest.mark.parametrize(
    ("event", "fix"),
    [
        (measured(0.88, 0.95), None),
        (measured(0.85, 0.9), "--unlabelled"),
        (measured(0.85, 0.9, examples=40), None),
        (measured(math.nan, 0.93), None),
        (measured(math.nan, 0.8), "--unlabelled"),
        (measured(0.9, 0.99, speedup=3.5), None),
        (measured(0.9, 0.99, speedup=3), "It had to be 4 times"),
        (measured(0.9, 0.99, speedup=1.2), "a higher --speedup"),
    ],
)
def test_a_trade_is_poor_if_it_loses_too_much_or_gains_too_little(event, fix):
    facts = dict.fromkeys(["version", "device", "precision", "processes", "model", "parameters", "corpus"])
    history = History(start=Start(command="distill", settings={"speedup": 4}, **facts), tradeoff=event)
    assert [fix in finding.fix for finding in tradeoff.poor_trade(history)] == ([True] if fix else [])


@pytest.mark.parametrize(
    ("score", "cost"),
    [
        (0.888, "loses 1.2 points of accuracy"),
        (0.904, "gains 0.4 points of accuracy"),
        (0.8997, "has the same accuracy"),
        (math.nan, "has an agreement of 0.950 with it"),
    ],
)
def test_a_trade_is_put_into_words(score, cost):
    assert tradeoff.describe(measured(score, 0.95)) == f"the student is 4.0 times as fast as its teacher, and {cost}"


@pytest.mark.parametrize(
    ("event", "is_refused"),
    [
        (measured(0.895, 0.98), False),
        (measured(0.88, 0.97), True),
        (measured(0.88, 0.97, examples=100), False),
        (measured(0.9, 0.8), True),
        (measured(math.nan, 0.98), False),
        (measured(math.nan, 0.95), True),
        (measured(0.9, math.nan), True),
    ],
)
def test_int8_is_refused_by_its_score_or_its_agreement(event, is_refused):
    int8 = event.models["int8"] = event.models["student"]
    assert bool(tradeoff.int8_refusal(event, "teacher", int8["agreement"])) == is_refused
