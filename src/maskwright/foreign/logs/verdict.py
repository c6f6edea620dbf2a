"""Sums up another trainer's log."""

import math
import time
from bisect import bisect_right
from pathlib import Path

from maskwright import units
from maskwright.errors import InputError
from maskwright.foreign.logs import assembly, evidence, files, learning, messages, names
from maskwright.foreign.logs.curves import Curves
from maskwright.health.verdict import Health, RunState, Status, problem_headline, worst_first
from maskwright.telemetry.events import Eval, Finding, Step, without_nan
from maskwright.telemetry.history import History

# A log that has not grown for this long is of a run that has stopped. A guess.
_STALE_LOG_SECONDS = 600


def examine(path: Path) -> tuple[History, Status]:
    """Return the history and the status of a console log, a JSON file, a table or a TensorBoard file."""
    found, text = files.read(path)
    curves = assembly.curves_of(found, names.trainer_of(text))
    loss_ends = [record.end for record in found if record.has_loss] if curves.main else []
    opening, closing = (text[: loss_ends[0]], text[loss_ends[-1] :]) if loss_ends else (text, text)
    when = f"after {curves.place(curves.main[-1])}" if curves.main else "before any loss was logged"
    error = messages.fatal_error(closing, when, curves.last_step or None)
    state = "failed" if error else _state(curves, closing, path)
    doubt = evidence.doubt(curves)
    on_cpu = messages.unused_gpu(text, matters=bool(doubt) and state != "finished")
    by_code: dict[str, Finding] = {}
    for finding in filter(None, [error, messages.separate_jobs(opening), on_cpu, *learning.findings(curves)]):
        by_code.setdefault(finding.code, finding)  # the first is the most direct
    findings = list(by_code.values())
    if not (curves.main or curves.last_step or findings or messages.LOG_LINE.search(text)):
        fix = "Name a run folder, or a trainer's console output, trainer_state.json, metrics.csv or TensorBoard file."
        raise InputError("bad-input", f"{path} holds no training steps, and is no log that Maskwright can read.", fix)
    if not (curves.main or curves.gradients or error):
        findings.append(_no_loss(curves, state))
    findings = worst_first([*findings, _what_was_read(curves)])
    health, verdict = _verdict(curves, state, findings, doubt)
    loss = without_nan(curves.validation[-1].value) if curves.validation else None
    return _history(curves), Status(state, curves.last_step, health, verdict, loss, baseline=None, findings=findings)


def _state(curves: Curves, closing: str, path: Path) -> RunState:
    if curves.is_finished or messages.FINISHED.search(closing):
        return "finished"
    is_stale = bool(curves.main) and time.time() - path.stat().st_mtime > _STALE_LOG_SECONDS
    return "stopped" if is_stale or curves.is_finished is False else "running"


def _no_loss(curves: Curves, state: RunState) -> Finding:
    if state == "finished":
        steps = f" after {units.plural(curves.last_step, 'step')}," if curves.last_step else ""
        message = f"The run finished{steps} before any loss was logged."
        return Finding("too-short", "info", message, "Train for longer, or log more often.", curves.last_step or None)
    missing = "loss" if curves.last_step else "step"
    silence = "Many trainers print only every few hundred steps, or once an epoch, so silence is not a hang."
    message = f"No {missing} is logged, and no error shows. {silence}"
    fix = "See whether the devices are busy. `maskwright migrate -- OLD COMMAND` gives a command that shows every step."
    return Finding("quiet-log", "info", message, fix)


def _what_was_read(curves: Curves) -> Finding:
    message = f"Read as a log of {curves.trainer.name}: {len(curves.training):,} training and "
    message += units.plural(len(curves.validation), "validation point")
    if curves.main:
        labels = list(dict.fromkeys(figure.name for figure in curves.losses))
        message += f", from {', '.join(labels[:4])}, up to {curves.place(curves.main[-1])}"
    if curves.trainer.counts_bits:
        message += ". Its losses are in bits, and are given here in nats"
    message += ". It cannot tell what guessing would score (for a masked LM, usually a loss of 6 to 8)."
    fix = "For a direct measure, run `maskwright evaluate MODEL FILE` on a model in Transformers format."
    return Finding("limited-log", "info", message, fix)


def _verdict(curves: Curves, state: RunState, findings: list[Finding], doubt: str | None) -> tuple[Health, str]:
    """Return the run's health, and a few sentences that give the evidence for it."""
    problems = [finding for finding in findings if finding.severity != "info"]
    summary = _summary(curves, is_sound=not problems)
    if problems:
        return "unhealthy", f"{problem_headline(problems, state)}. {summary}"
    if doubt:
        is_young = not (curves.main and curves.is_old_enough) or curves.is_warming_up
        lead = "Too short to" if state == "finished" else "Too early to"
        return "unknown", f"{lead if is_young else 'Cannot'} tell. {summary} {doubt}"
    return "healthy", f"Healthy. Nothing wrong shows in this log. {summary}"


def _summary(curves: Curves, is_sound: bool) -> str:
    """Return the present losses and score, and for a sound run how the main loss has moved."""
    loss = curves.main.finite
    if not loss:
        return "No finite loss was logged." if curves.main else "No loss was logged."
    name = f"{'masked-LM ' if curves.is_masked_lm else ''}{'training' if curves.training else 'validation'} loss"
    now = loss.present
    figure = f"{now:.2f} nats ({now / math.log(2):.2f} bits)" if curves.trainer.counts_bits else f"{now:.2f}"
    if loss[-1] is not curves.main[-1]:
        text = f"The last finite {name} was {figure}"
    elif is_sound and loss.has_fallen():
        text = f"The {name} fell from {loss.initial:.2f} to {figure}"
        text += ", and is still falling" if loss.slope() == "falling" else ""
    else:
        text = f"The {name} is {figure if now else 'logged as 0'}"
    if curves.is_warming_up:
        text += ", in warm-up"
    if curves.training and curves.validation:
        text += f"; validation loss {curves.validation[-1].value:.2f}"
    if curves.scores:
        text += f"; {curves.describe_score()}"
    return f"{text}."


def _history(curves: Curves) -> History:
    """Return the curves as events, for the plots. Without steps, the training losses are numbered."""
    positions = [point.position for point in curves.main]
    rates, gradients = dict(curves.rates), dict(curves.gradients)
    accuracies = dict(curves.scores if curves.score.is_accuracy else [])

    def step(position: float) -> int:
        return int(position) if curves.unit == "step" else bisect_right(positions, position)

    steps = [
        Step(step=step(at), loss=loss, lr=rates.get(at, math.nan), grad_norm=gradients.get(at, math.nan))
        for at, loss in curves.training
    ]
    evals = [
        Eval(step=step(at), loss=loss, baseline=math.nan, accuracy=accuracies.get(at, math.nan))
        for at, loss in curves.validation
    ]
    return History(steps=steps, evals=evals)
