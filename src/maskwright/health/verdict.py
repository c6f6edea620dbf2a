"""Sums up a run's state and health, from its history and heartbeats."""

import math
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from maskwright import units
from maskwright.health import checks, learning
from maskwright.telemetry import heartbeats
from maskwright.telemetry.events import Finding
from maskwright.telemetry.heartbeats import Heartbeat
from maskwright.telemetry.history import History

RunState = Literal["running", "finished", "stopped", "failed", "dead"]
Health = Literal["healthy", "unhealthy", "unknown"]

_WORST_FIRST = ("error", "warning", "info")
_NOT_LEARNING_CODES = ("plateau", "constant-predictions")
# These three are guesses. A heartbeat this soon after the end is from the process that was ending.
_SHUTDOWN_SECONDS = 2
_STALL_TIMEOUT_SECONDS = 600
# Above this share of its limit, memory is blamed for a kill.
_TIGHT_MEMORY_SHARE = 0.8


@dataclass(frozen=True)
class Status:
    """A run's state, health and findings.

    `loss` and `baseline` are from the latest validation; `verdict` is a sentence or two for people.
    """

    state: RunState
    step: int
    health: Health
    verdict: str
    loss: float | None
    baseline: float | None
    findings: list[Finding]


def assess(history: History, beats: Sequence[Heartbeat] | None = None) -> Status:
    """Return the run's status. Without `beats`, a run that has not ended is taken to be running."""
    state = _state(history, beats)
    findings = _current_findings(history) + _process_findings(state, history, beats or [])
    findings.sort(key=lambda finding: _WORST_FIRST.index(finding.severity))
    health, headline = _health(history, findings)
    last = history.evals[-1] if history.evals else None
    return Status(
        state=state,
        step=history.step,
        health=health,
        verdict=f"{headline}. {_loss_summary(history)}",
        loss=_finite_or_none(last.loss) if last else None,
        baseline=_finite_or_none(last.baseline) if last else None,
        findings=findings,
    )


def _finite_or_none(value: float) -> float | None:
    return value if math.isfinite(value) else None


def _state(history: History, beats: Sequence[Heartbeat] | None) -> RunState:
    since = history.end.time + _SHUTDOWN_SECONDS if history.end else 0
    if any(beat.time > since and beat.is_alive() for beat in beats or []):
        return "running"
    if history.end:
        return history.end.state
    return "running" if beats is None else "dead"


def _current_findings(history: History) -> list[Finding]:
    """Return the logged findings, brought up to date by running the checks again."""
    findings = dict(history.findings)
    for finding in checks.new_findings(history):
        findings[finding.code, finding.subject] = finding
    return list(findings.values())


def _process_findings(state: RunState, history: History, beats: Sequence[Heartbeat]) -> list[Finding]:
    """Return what a run cannot log itself: that it was killed, or that a rank has stalled."""
    if state == "dead":
        return [_killed(history, beats)]
    if state != "running":
        return []
    for beat in beats:
        silence = time.time() - beat.time
        if silence > heartbeats.SILENT_SECONDS or beat.stuck(_STALL_TIMEOUT_SECONDS):
            message = f"No progress for {units.duration(max(silence, beat.idle))} from {beat.describe()}."
            fix = "If it does not recover, end it and repeat the command."
            return [Finding("stalled", "warning", message, fix, beat.step)]
    return []


def _killed(history: History, beats: Sequence[Heartbeat]) -> Finding:
    """Return the finding for a run that died without logging its end, with the likely cause."""
    first_silent = min(beats, key=lambda beat: beat.time, default=None)
    stage = first_silent.stage if first_silent else history.stage
    message = f"The run was killed outright, at step {history.step:,}, while {stage}."
    resume = f"Repeat the command to resume from step {history.checkpoint or 0:,}"
    fix = f"{resume}."
    last_usage = history.usage[-1] if history.usage else None
    if last_seen := first_silent or last_usage:
        held = f"It held {units.size(last_seen.memory)} of memory, of a limit of {units.size(last_seen.memory_limit)}"
        if last_seen.memory > _TIGHT_MEMORY_SHARE * last_seen.memory_limit:
            message += f" {held}: memory is the likely cause."
            fix = f"{resume}, with --set micro_batch=1"
        else:
            message += f" {held}: a scheduler, a reboot or kill -9 is likelier than memory."
    return Finding("killed", "error", message, fix, history.step)


def _health(history: History, findings: list[Finding]) -> tuple[Health, str]:
    """Return the run's health, and the words that open its verdict."""
    problems = [finding.code for finding in findings if finding.severity != "info"]
    if problems:
        not_learning = any(code in _NOT_LEARNING_CODES for code in problems)
        lead = "Not learning" if not_learning else "Needs attention"
        distinct_problems = dict.fromkeys(problems)
        return "unhealthy", f"{lead} ({', '.join(distinct_problems)})"
    if history.steps and not history.start:  # another trainer's log
        return "unknown", "Nothing wrong shows in this log"
    if not _has_baseline(history) or _still_at_baseline(history):
        return "unknown", "Too short to tell" if history.end else "Too early to tell"
    return "healthy", "Healthy"


def _has_baseline(history: History) -> bool:
    """Return whether there is a validation result with a baseline to judge it by."""
    return bool(history.evals) and math.isfinite(history.evals[-1].baseline)


def _still_at_baseline(history: History) -> bool:
    last = history.evals[-1]
    return history.pretrains and learning.is_stuck("mlm", {"loss": last.loss, "baseline": last.baseline})


def _loss_summary(history: History) -> str:
    """Return a sentence on the validation loss against its baseline, or else on the training loss."""
    if _has_baseline(history):
        last = history.evals[-1]
        guess = "word frequencies alone" if history.pretrains else "guessing"
        at_start = f" (at the start {history.starting_loss:.2f})" if history.starting_loss and last.step else ""
        return f"Held-out loss {last.loss:.2f}{at_start}, against {last.baseline:.2f} for {guess}."
    if history.steps:
        return f"Training loss {history.training_loss(history.step):.2f}."
    return "No step yet."
