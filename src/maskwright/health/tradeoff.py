"""Judges what a smaller model loses: int8 beside the model that it was made from, and a student beside its teacher."""

import math
from collections.abc import Iterator

from maskwright.telemetry.events import Finding, Tradeoff
from maskwright.telemetry.history import History

FOR_A_BETTER_STUDENT = (
    "Add text with --unlabelled, or start a new run with a lower --speedup; more --epochs help a little."
)
# All of these are guesses at what users would accept.
_MOST_LOST_BY_INT8 = 0.01
_MOST_LOST_BY_A_STUDENT = 0.03
_LEAST_SPEEDUP = 1.5
# Timings vary by this much, even side by side.
_TIMING_NOISE = 0.2
# However it scores, a model that changes more of its answers is another model.
_LEAST_AGREEMENT = 0.9
# Without labels, every changed answer may be a loss.
_LEAST_INT8_AGREEMENT_WITHOUT_LABELS = 0.97
# A one-sided test at 95%.
_STANDARD_ERRORS = 1.64


def int8_refusal(event: Tradeoff, original: str, agreement: float) -> str | None:
    """Say what the int8 model loses, if that is too much. `agreement` is with the `original`."""
    before, after = (event.models[name]["score"] for name in (original, "int8"))
    least = _LEAST_AGREEMENT if event.metric else _LEAST_INT8_AGREEMENT_WITHOUT_LABELS
    most_lost = max(_MOST_LOST_BY_INT8, _noise(agreement, event.examples))
    if agreement >= least and (not event.metric or before - after <= most_lost):
        return None
    scores = f"{event.metric} goes from {before:.3f} to {after:.3f} (at most {most_lost:.3f} may be lost), and "
    return (
        f"int8 loses too much on {event.examples:,} held-out examples: {scores if event.metric else ''}"
        f"its agreement with fp32 is {agreement:.3f} (at least {least:.2f} is needed)."
    )


def describe(event: Tradeoff) -> str:
    """Return what a student gains and loses, in words."""
    teacher, student = event.models["teacher"], event.models["student"]
    in_int8 = f" ({_speedup(event, 'int8'):.1f} in int8)" if "int8" in event.models and not event.int8_refusal else ""
    if not event.metric:
        cost = f"has an agreement of {student['agreement']:.3f} with it"
    elif change := round(100 * (student["score"] - teacher["score"]), 1):
        cost = f"{'gains' if change > 0 else 'loses'} {abs(change):.1f} points of {event.metric}"
    else:
        cost = f"has the same {event.metric}"
    return f"the student is {_speedup(event, 'student'):.1f} times as fast as its teacher{in_int8}, and {cost}"


def poor_trade(history: History) -> Iterator[Finding]:
    """Warn when a finished student has lost too much, or is not as fast as it had to be."""
    if not (history.start and (event := history.tradeoff)):
        return
    wanted, speedup = history.start.settings["speedup"], _speedup(event, "student")
    teacher, student = event.models["teacher"], event.models["student"]
    most_lost = max(_MOST_LOST_BY_A_STUDENT, _noise(student["agreement"], event.examples))
    if teacher["score"] - student["score"] > most_lost if event.metric else student["agreement"] < _LEAST_AGREEMENT:
        fix = FOR_A_BETTER_STUDENT
    elif speedup < _LEAST_SPEEDUP:
        fix = "Ask for a higher --speedup; or, if there is none to be had, export the teacher itself with --int8."
    elif speedup < (1 - _TIMING_NOISE) * wanted:
        fix = f"It had to be {wanted:g} times as fast. If the machine was busy, start a new run when it is not."
    else:
        yield from history.withdrawal("poor-trade", f"Since then, {describe(event)}.")
        return
    yield Finding("poor-trade", "warning", f"T{describe(event)[1:]}.", fix, history.step)


def _speedup(event: Tradeoff, name: str) -> float:
    return event.models[name]["texts_per_second"] / event.models["teacher"]["texts_per_second"]


def _noise(agreement: float, examples: int) -> float:
    """Return the gap in score that chance could give two equally good models, which only their differences make."""
    return _STANDARD_ERRORS * math.sqrt(max(0.0, 1 - agreement) / examples)
