"""Sums up a run's state and health, from its history and heartbeats."""

import math
import statistics
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from maskwright import units
from maskwright.config.schema import Settings
from maskwright.health import checks, learning, scores, tradeoff
from maskwright.telemetry import heartbeats
from maskwright.telemetry.events import Finding, Tradeoff, without_nan
from maskwright.telemetry.heartbeats import Heartbeat
from maskwright.telemetry.history import History

RunState = Literal["running", "finished", "stopped", "failed", "dead"]
Health = Literal["healthy", "unhealthy", "unknown"]

_WORST_FIRST = ("error", "warning", "info")
_NOT_LEARNING_CODES = ("plateau", "constant-predictions")
_POOR_TRADE_CODES = ("poor-trade", "below-tfidf", "below-baseline", "constant-predictions")
# Warnings about the data, which never decide a run's health.
_DATA_CODES = {"skipped-input", "duplicates", "lossy-tokenizer", "repeated-data", "markup", "rare-labels"}
# Warnings about labelled examples, which are the cause to name unless the model has learned in spite of them.
_CAUSE_CODES = {"unknown-tokens", "truncated"}
# Forecasts from the settings, which a model that has learned has outlived.
_FORECAST_CODES = {"no-warmup", "risky-lr", "small-batch"}
# Warnings about speed and the machine, which say nothing of a finished run's model.
_SPEED_CODES = {"slowdown", "data-starved", "swapping", "slow-rank", "slow-path", "idle-devices", "upload-failed"}
# These two are guesses. A heartbeat this soon after the end is from the process that was ending.
_SHUTDOWN_SECONDS = 2
# Above this share of its limit, memory is blamed for a kill.
_TIGHT_MEMORY_SHARE = 0.8
# The present training loss is the median of this many steps: few enough to follow an early fall. A guess.
_PRESENT_STEPS = 5


@dataclass(frozen=True)
class Status:
    """A run's state, health and findings.

    `loss` and `baseline` are the exported model's; `verdict` is a sentence or two for people.
    """

    state: RunState
    step: int
    health: Health
    verdict: str
    loss: float | None
    baseline: float | None
    findings: list[Finding]


@dataclass(frozen=True)
class Outcome:
    """What a model card says of the run: its verdict, its validation scores, and what it gains by being smaller."""

    verdict: str = ""
    scores: Mapping[str, float] = field(default_factory=dict)
    tradeoff: Tradeoff | None = None
    references: Mapping[str, Mapping[str, float]] = field(default_factory=dict)


def assess(history: History, beats: Sequence[Heartbeat] | None = None) -> Status:
    """Return the run's status. Without `beats`, a run that has not ended is taken to be running."""
    state = _state(history, beats)
    # The logged findings are brought up to date by running the checks again.
    current = history.findings | {(found.code, found.subject): found for found in checks.new_findings(history)}
    findings = worst_first([*current.values(), *_process_findings(state, history, beats or [])])
    health, verdict = _verdict(history, state, findings)
    last = history.exported
    loss, baseline = without_nan([last.loss, last.baseline]) if last else (None, None)
    return Status(state, history.step, health, verdict, loss, baseline, findings)


def worst_first(findings: list[Finding]) -> list[Finding]:
    return sorted(findings, key=lambda finding: _WORST_FIRST.index(finding.severity))


def problem_headline(problems: Sequence[Finding], state: RunState) -> str:
    """Return the words that open an unhealthy run's verdict."""
    codes = dict.fromkeys(finding.code for finding in problems)
    lead = "Not learning" if any(code in _NOT_LEARNING_CODES for code in codes) else "Needs attention"
    return f"{'Failed' if state == 'failed' else lead} ({', '.join(codes)})"


def _state(history: History, beats: Sequence[Heartbeat] | None) -> RunState:
    since = history.end.time + _SHUTDOWN_SECONDS if history.end else 0
    if any(beat.time > since and beat.is_alive() for beat in beats or []):
        return "running"
    if history.end:
        return history.end.state
    return "running" if beats is None else "dead"


def _process_findings(state: RunState, history: History, beats: Sequence[Heartbeat]) -> list[Finding]:
    """Return what a run cannot log itself: that it was killed, or that a rank has stalled."""
    if state == "dead":
        return [_killed(history, beats)]
    if state != "running":
        return []
    requested = history.start.settings["stall_timeout"] if history.start else Settings().stall_timeout
    timeout = units.parse_duration(requested)
    for beat in beats:
        silence = time.time() - beat.time
        if silence > heartbeats.SILENT_SECONDS or beat.stuck(timeout):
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


def _verdict(history: History, state: RunState, findings: list[Finding]) -> tuple[Health, str]:
    """Return the run's health, and a few sentences that give the evidence for it."""
    has_learned = _beats_baseline(history)
    beside_the_point = {*_DATA_CODES, "tracker-failed"}
    if has_learned:
        beside_the_point |= _FORECAST_CODES
    if state == "finished":
        beside_the_point |= _SPEED_CODES
    if state != "finished" or has_learned or history.pretrains:
        beside_the_point |= _CAUSE_CODES
    warnings = [finding for finding in findings if finding.severity != "info"]
    problems = [finding for finding in warnings if finding.severity == "error" or finding.code not in beside_the_point]
    evidence = _evidence(history)
    if history.tradeoff:
        is_poor = any(finding.code in _POOR_TRADE_CODES for finding in problems)
        lead = "A poor trade:" if is_poor else "A good trade:" if has_learned and not problems else "For now,"
        evidence = f"{lead} {tradeoff.describe(history.tradeoff)}. {evidence}"
    if others := dict.fromkeys(finding.code for finding in warnings if finding not in problems):
        evidence += f" See also: {', '.join(others)}."
    if problems:
        return "unhealthy", f"{problem_headline(problems, state)}. {evidence}"
    if has_learned:
        return "healthy", f"Healthy. {evidence}"
    lead, settle = _undecided(history, state)
    return "unknown", f"{lead}. {evidence} {settle}"


def _beats_baseline(history: History) -> bool:
    """Return whether the exported model is clearly better than the trivial answer, on the task's own metric."""
    if not (last := history.exported):
        return False
    score = scores.main_score(history)
    if score and not history.pretrains:
        tfidf = scores.against_tfidf(history)
        has_evidence = scores.validation_examples(history) >= scores.FEWEST_EXAMPLES
        return score.is_ahead and has_evidence and (history.has_finished or not (tfidf and tfidf.is_behind))
    is_stuck = learning.is_stuck("mlm", {"loss": last.loss, "baseline": last.baseline})
    return last.loss < last.baseline and not is_stuck and (score is None or score.is_ahead or score.leaves_no_room)


def _undecided(history: History, state: RunState) -> tuple[str, str]:
    """Return the words that open a verdict without enough evidence, and what would settle it."""
    if state != "finished" and not history.evals:
        return "Too early to tell", "The first validation will show whether it beats its baseline."
    if state != "finished":
        return "Too early to tell", "A later validation that clearly beats the baseline would settle it."
    score = scores.main_score(history)
    if score and scores.validation_examples(history) < scores.FEWEST_EXAMPLES:
        return "Too few examples to tell", f"At least {scores.FEWEST_EXAMPLES} validation examples would settle it."
    if score and score.leaves_no_room:
        return "Too easy to tell", "Validation examples that the trivial answer gets wrong would settle it."
    if score and score.value > score.rival and scores.is_long_enough(history):
        return "Too close to tell", "Chance could give that gap; more validation examples or epochs would settle it."
    return "Too short to tell", "A larger budget would settle it."


def _evidence(history: History) -> str:
    """Return the exported model's validation against its baselines, and the training loss if that is newer."""
    losses = [event.loss for event in history.steps[-_PRESENT_STEPS:] if math.isfinite(event.loss)]
    training = f"Training loss {statistics.median(losses):.2f}" if losses else "No finite training loss"
    if not (last := history.exported):
        return f"{training}." if history.steps else "No step yet."
    score = scores.main_score(history)
    parts = [scores.describe(history)] if score else []
    if history.pretrains or not score:
        guess = "word frequencies alone" if history.guesses_words else "guessing"
        at_start = f" (at the start {history.starting_loss:.2f})" if history.starting_loss and last.step else ""
        parts.insert(0, f"loss {last.loss:.2f}{at_start}, against {last.baseline:.2f} for {guess}")
    text = f"Validation {'; '.join(parts)}"
    if last.step < history.step and not history.has_finished:
        return f"{text}, at step {last.step:,}. {training} at step {history.step:,}."
    if last.step < history.step:
        text += f", at step {last.step:,}{'' if last is history.evals[-1] else ', which was the best'}"
    if history.start and not history.start.corpus.get("has_labels", True):
        return f"{text}. Without labels, the teacher's answers count as right."
    if history.start and history.start.corpus.get("refits_head"):
        return f"{text}. The head was then refitted, with the held-out examples too."
    return f"{text}."
