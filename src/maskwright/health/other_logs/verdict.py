"""Sums up another trainer's log."""

import math
import time
from pathlib import Path

from maskwright import units
from maskwright.errors import InputError
from maskwright.health.other_logs import learning, messages, names, records, trend
from maskwright.health.other_logs.curves import Curves, Point, from_records
from maskwright.health.other_logs.records import Record
from maskwright.health.verdict import Health, RunState, Status, problem_headline, worst_first
from maskwright.telemetry.events import Eval, Finding, Step
from maskwright.telemetry.history import History

# A log that has not grown for this long is of a run that has stopped. A guess.
_STALE_LOG_SECONDS = 600


def assess_text(text: str, path: Path) -> tuple[History, Status]:
    """Return the history and the status of a console log, a JSON file or a table."""
    text = records.clean(text)
    return _assess(records.scan(text), text, path)


def assess_event_files(path: Path) -> tuple[History, Status]:
    """Return the history and the status of the run that a TensorBoard file belongs to."""
    from maskwright.health.other_logs import event_files  # slow to import

    found, tags = event_files.read(event_files.of_run(path))
    return _assess(found, tags, path)


def _assess(found: list[Record], text: str, path: Path) -> tuple[History, Status]:
    curves = from_records(found, names.trainer_of(text))
    loss_ends = [record.end for record in found if record.has_loss] if curves.main else []
    opening = text[: loss_ends[0]] if loss_ends else text
    closing = text[loss_ends[-1] :] if loss_ends else text
    when = f"after {curves.place(curves.main[-1])}" if curves.main else "before any loss was logged"
    error = messages.fatal_error(closing, when, curves.last_step or None)
    state = _state(curves, bool(error), messages.says_finished(closing), path)
    points = learning.finite(curves.main)
    has_learned = bool(points) and learning.has_fallen(points) and learning.is_below_guessing(curves)
    candidates = [
        error,
        messages.separate_jobs(opening),
        messages.unused_gpu(text, matters=not has_learned and state != "finished"),
        *learning.findings(curves),
    ]
    # The first finding with each code is the most direct one.
    findings = list({finding.code: finding for finding in reversed(candidates) if finding}.values())[::-1]
    if not (curves.main or curves.last_step or findings or messages.looks_like_a_log(text)):
        fix = "Name a run folder, or a trainer's console output, trainer_state.json, metrics.csv or TensorBoard file."
        raise InputError("bad-input", f"{path} holds no training steps, and is no log that Maskwright can read.", fix)
    if not curves.main and not error:
        findings.append(_no_loss(curves, state))
    findings = worst_first([*findings, _what_was_read(curves)])
    health, verdict = _verdict(curves, state, findings, has_learned)
    validation = learning.finite(curves.validation[-1:])
    status = Status(
        state=state,
        step=curves.last_step,
        health=health,
        verdict=verdict,
        loss=validation[0].loss if validation else None,
        baseline=None,
        findings=findings,
    )
    return _history(curves), status


def _state(curves: Curves, has_failed: bool, says_finished: bool, path: Path) -> RunState:
    if has_failed:
        return "failed"
    if curves.is_finished or says_finished:
        return "finished"
    is_stale = bool(curves.main) and time.time() - path.stat().st_mtime > _STALE_LOG_SECONDS
    return "stopped" if is_stale or curves.is_finished is False else "running"


def _no_loss(curves: Curves, state: RunState) -> Finding:
    if state == "finished":
        steps = f" after {units.plural(curves.last_step, 'step')}," if curves.last_step else ""
        message = f"The run finished{steps} before any loss was logged. {curves.trainer.silence}."
        return Finding("too-short", "info", message, "Train for longer, or log more often.", curves.last_step or None)
    missing = "loss" if curves.last_step else "step"
    message = f"No {missing} is logged, and no error shows. {curves.trainer.silence}, so silence is not a hang."
    fix = "See whether the devices are busy. `maskwright migrate -- OLD COMMAND` gives a command that shows every step."
    return Finding("quiet-log", "info", message, fix)


def _what_was_read(curves: Curves) -> Finding:
    counts = [
        units.plural(len(points), f"{split} point")
        for split, points in (("training", curves.training), ("validation", curves.validation))
        if points
    ]
    message = f"Read as a log of {curves.trainer.name}: {' and '.join(counts) or 'no loss'}"
    if curves.main:
        labels = list(dict.fromkeys(figure.name for figure in curves.losses))
        message += f", from {', '.join(labels[:4])}, up to {curves.place(curves.main[-1])}"
    if curves.main and curves.trainer.counts_bits:
        message += ". Its losses are in bits, and are given here in nats"
    message += ". It cannot tell the text's word-frequency loss (usually 6 to 8), or whether the model uses context."
    fix = "For a direct measure, run `maskwright evaluate MODEL TEXT` on a model in Transformers format."
    return Finding("limited-log", "info", message, fix)


def _verdict(curves: Curves, state: RunState, findings: list[Finding], has_learned: bool) -> tuple[Health, str]:
    """Return the run's health, and a few sentences that give the evidence for it."""
    problems = [finding for finding in findings if finding.severity != "info"]
    summary = _summary(curves, is_sound=not problems)
    if problems:
        return "unhealthy", f"{problem_headline(problems, state)}. {summary}"
    if has_learned:
        return "healthy", f"Healthy. Nothing wrong shows in this log. {summary}"
    if learning.finite(curves.main) and learning.is_below_guessing(curves):
        settle = "It shows no clear fall of the loss either; a longer part of the log would settle it."
        return "unknown", f"Nothing wrong shows in this log. {summary} {settle}"
    lead = "Too short to tell" if state == "finished" else "Too early to tell"
    settle = "A loss that goes on falling, well below that of guessing (for a masked LM, 5 to 8), would settle it."
    if not curves.main:
        settle = "Some logged losses would settle it."
    return "unknown", f"{lead}. Nothing wrong shows in this log. {summary} {settle}"


def _summary(curves: Curves, is_sound: bool) -> str:
    """Return the present losses, and for a sound run how the main one has moved."""
    points = learning.finite(curves.main)
    if not points:
        return "No finite loss was logged." if curves.main else "No loss was logged."
    split = "training" if curves.training else "validation"
    name = f"masked-LM {split} loss" if any(figure.is_masked_lm for figure in curves.losses) else f"{split} loss"
    now = trend.present(points)
    figure = f"{now:.2f} nats ({now / math.log(2):.2f} bits)" if curves.trainer.counts_bits else f"{now:.2f}"
    if points[-1] is not curves.main[-1]:
        text = f"The last finite {name} was {figure}"
    elif is_sound and learning.has_fallen(points):
        text = f"The {name} fell from {trend.initial(points):.2f} to {figure}"
        if trend.slope(points, 0.5) == "falling":
            text += ", and is still falling"
    else:
        text = f"The {name} is {figure if now else 'logged as 0'}"
    if learning.is_warming_up(curves):
        text += ", in warm-up"
    if curves.training and curves.validation:
        text += f"; validation loss {curves.validation[-1].loss:.2f}"
    if (accuracy := learning.accuracy(curves)) is not None:
        text += f"; accuracy {accuracy:.0%}"
    return f"{text}."


def _history(curves: Curves) -> History:
    """Return the curves as events, for the plots. Without steps, the training losses are numbered."""

    def number(value: float | None) -> float:
        return math.nan if value is None else value

    def as_step(index: int, point: Point) -> Step:
        step = int(point.position) if curves.unit == "step" else index
        return Step(step=step, loss=point.loss, lr=number(point.lr), grad_norm=number(point.grad_norm))

    history = History(steps=[as_step(index, point) for index, point in enumerate(curves.training, 1)])
    if curves.unit != "epoch":
        history.evals = [
            Eval(step=int(point.position), loss=point.loss, baseline=math.nan, accuracy=number(point.accuracy))
            for point in curves.validation
        ]
    return history
