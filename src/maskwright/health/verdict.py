"""The answer to "is it normal?", from a run's history and heartbeats."""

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


@dataclass(frozen=True)
class Status:
    """`loss` and `baseline` are the latest held-out ones; `verdict` is a sentence or two for people."""

    state: RunState
    step: int
    health: Health
    verdict: str
    loss: float | None
    baseline: float | None
    findings: list[Finding]


def assess(history: History, beats: Sequence[Heartbeat] | None = None) -> Status:
    """Without `beats`, a run that has not ended is taken to be running."""
    state = _state(history, beats)
    found = {**history.findings, **{(new.code, new.subject): new for new in checks.new_findings(history)}}
    findings = [*found.values(), *_vital_signs(state, history, beats or [])]
    findings.sort(key=lambda finding: ("error", "warning", "info").index(finding.severity))
    last = history.evals[-1] if history.evals else None
    loss, baseline = (
        value if math.isfinite(value) else None for value in ((last.loss, last.baseline) if last else [math.nan] * 2)
    )
    return Status(state, history.step, *_verdict(history, findings), loss, baseline, findings)


def _state(history: History, beats: Sequence[Heartbeat] | None) -> RunState:
    since = history.end.time + 2 if history.end else 0
    if any(beat.time > since and beat.is_alive() for beat in beats or []):
        return "running"
    if history.end:
        return history.end.state
    return "running" if beats is None else "dead"


def _vital_signs(state: RunState, history: History, beats: Sequence[Heartbeat]) -> list[Finding]:
    if state == "dead":
        return [_killed(history, beats)]
    for beat in beats if state == "running" else []:
        silence = time.time() - beat.time
        if silence > heartbeats.SILENT_SECONDS or beat.stuck(600):
            message = f"No progress for {units.duration(max(silence, beat.idle))} from {beat.describe()}."
            return [
                Finding(
                    "stalled", "warning", message, "If it does not recover, end it and repeat the command.", beat.step
                )
            ]
    return []


def _killed(history: History, beats: Sequence[Heartbeat]) -> Finding:
    first = min(beats, key=lambda beat: beat.time, default=None)
    last_seen = first or (history.usage[-1] if history.usage else None)
    message = f"The run was killed outright, at step {history.step:,}, while {first.stage if first else history.stage}."
    resume = f"Repeat the command to resume from step {history.checkpoint or 0:,}"
    if not last_seen:
        return Finding("killed", "error", message, f"{resume}.", history.step)
    tight = last_seen.memory > 0.8 * last_seen.memory_limit
    message += (
        f" It held {units.size(last_seen.memory)} of memory, of a limit of {units.size(last_seen.memory_limit)}: "
    )
    message += "memory is the likely cause." if tight else "a scheduler, a reboot or kill -9 is likelier than memory."
    return Finding(
        "killed", "error", message, f"{resume}{', with --set micro_batch=1' if tight else '.'}", history.step
    )


def _verdict(history: History, findings: list[Finding]) -> tuple[Health, str]:
    last = history.evals[-1] if history.evals else None
    measured = last is not None and math.isfinite(last.baseline)
    if last and measured:
        guess = "word frequencies alone" if history.pretrains else "guessing"
        before = f" (at the start {history.starting_loss:.2f})" if history.starting_loss and last.step else ""
        figures = f"Held-out loss {last.loss:.2f}{before}, against {last.baseline:.2f} for {guess}."
    else:
        figures = f"Training loss {history.training_loss(history.step):.2f}." if history.steps else "No step yet."
    if problems := list(dict.fromkeys(finding.code for finding in findings if finding.severity != "info")):
        lead = "Not learning" if "plateau" in problems or "constant-predictions" in problems else "Needs attention"
        return "unhealthy", f"{lead} ({', '.join(problems)}). {figures}"
    if history.steps and not history.start:
        return "unknown", f"Nothing wrong shows in this log. {figures}"
    stuck = last and history.pretrains and learning.is_stuck("mlm", {"loss": last.loss, "baseline": last.baseline})
    if not measured or stuck:
        return "unknown", f"{'Too short to tell' if history.end else 'Too early to tell'}. {figures}"
    return "healthy", f"Healthy. {figures}"
