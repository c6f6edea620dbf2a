"""A run's events, folded into what the checks and views need, in bounded memory."""

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

from maskwright.telemetry import events
from maskwright.telemetry.events import (
    NOTHING_TO_DO,
    End,
    Eval,
    Event,
    Finding,
    Plan,
    Reference,
    Start,
    Step,
    Tradeoff,
    Usage,
)

# These sizes are guesses: enough points for a chart, and enough steps to smooth the loss.
THINNED_LENGTH = 2000
_NEWEST_KEPT = 100
_SMOOTHING_STEPS = 20

_Frequent = TypeVar("_Frequent", bound=Step | Usage)


@dataclass
class History:
    """The state of a run, as its events so far describe it."""

    start: Start | None = None
    plan: Plan | None = None
    # The step since which the process and the batch's shape have been the same.
    steady_since: int = 0
    # Thinned in a long run, except for the newest.
    steps: list[Step] = field(default_factory=list)
    usage: list[Usage] = field(default_factory=list)
    evals: list[Eval] = field(default_factory=list)
    references: dict[str, Reference] = field(default_factory=dict)
    # Of a finished student.
    tradeoff: Tradeoff | None = None
    # By code and subject.
    findings: dict[tuple[str, str], Finding] = field(default_factory=dict)
    samples: list[dict[str, Any]] = field(default_factory=list)
    stage: str = "starting"
    checkpoint: int | None = None
    end: End | None = None

    def add(self, event: Event) -> None:
        """Fold one event into the history."""
        match event:
            case Step():
                self.steps.append(event)
                self.steps = _thinned(self.steps)
            case Usage():
                self.usage.append(event)
                self.usage = _thinned(self.usage)
            case Eval():
                while self.evals and self.evals[-1].step >= event.step:
                    self.evals.pop()
                self.evals.append(event)
            case Reference():
                self.references[event.name] = event
            case Tradeoff():
                self.tradeoff = event
            case Finding():
                self.findings[event.code, event.subject] = event
            case events.Resume():
                self._go_back(event.step)
            case Start():
                self.start = event
                self.end = None
                # An earlier attempt's errors do not describe this one.
                self.findings = {key: found for key, found in self.findings.items() if found.severity != "error"}
            case Plan():
                earlier = self.plan if self.plan and self.start and self.plan.time >= self.start.time else None
                if not earlier or (earlier.seq_len, earlier.batch_size) != (event.seq_len, event.batch_size):
                    self.steady_since = event.step
                self.plan = event
            case events.Stage():
                self.stage = event.name
                self.end = None
            case events.CheckpointSaved():
                self.checkpoint = event.step
            case events.Samples():
                self.samples = event.samples
            case End():
                self.end = event

    @property
    def step(self) -> int:
        """The latest training step, or 0 before the first."""
        return self.steps[-1].step if self.steps else 0

    @property
    def starting_loss(self) -> float | None:
        """The validation loss at step 0, if pretraining continues a model and has measured it."""
        return self.evals[0].loss if self.pretrains and self.evals and self.evals[0].step == 0 else None

    @property
    def exported(self) -> Eval | None:
        """The validation of the model that is exported, or would be if the run ended now."""
        if not self.evals:
            return None
        last = self.evals[-1]
        if last.best_step is None and self.start and self.start.settings.get("keep_best"):
            # A log that does not name the best step had the lowest loss chosen, and never the start.
            return min((result for result in self.evals if result.step), key=lambda result: result.loss, default=last)
        return next((result for result in self.evals if result.step == last.best_step), last)

    @property
    def reference_metrics(self) -> dict[str, dict[str, float]]:
        return {name: reference.metrics for name, reference in self.references.items()}

    @property
    def has_finished(self) -> bool:
        return self.end is not None and self.end.state == "finished"

    @property
    def pretrains(self) -> bool:
        """Whether this is known to be a pretraining run."""
        return bool(self.start and self.start.command == "pretrain")

    @property
    def distils(self) -> bool:
        return bool(self.start and self.start.command == "distill")

    @property
    def guesses_words(self) -> bool:
        """Whether this is known to be the pretraining of a language model, and not of an embedding model."""
        return bool(self.start and self.pretrains and "contrastive" not in self.start.settings["objective"]["names"])

    def training_loss(self, step: int, objective: str = "") -> float:
        """Return the mean training loss over the last steps up to this one: one objective's, or else the total."""
        losses = [event.losses.get(objective, event.loss) for event in self.steps if event.step <= step]
        finite = [loss for loss in losses if math.isfinite(loss)]
        return statistics.fmean(finite[-_SMOOTHING_STEPS:]) if finite else math.nan

    def withdrawal(self, code: str, message: str, subject: str = "") -> Iterator[Finding]:
        """Yield the note that replaces an earlier finding, if there was one."""
        if (code, subject) in self.findings:
            yield Finding(code, "info", message, NOTHING_TO_DO, self.step, subject)

    def _go_back(self, step: int) -> None:
        """Forget everything that happened after this step."""
        self.steps = [event for event in self.steps if event.step <= step]
        self.usage = [event for event in self.usage if event.step <= step]
        self.evals = [event for event in self.evals if event.step <= step]
        self.findings = {key: found for key, found in self.findings.items() if (found.step or 0) <= step}
        self.checkpoint = step
        self.tradeoff = None


def _thinned(series: list[_Frequent]) -> list[_Frequent]:
    """Return the series, cut to evenly spaced events and the newest ones if it has grown too long."""
    if len(series) <= 2 * THINNED_LENGTH:
        return series
    spacing = max(1, series[-1].step // THINNED_LENGTH)
    last_in_interval = {event.step // spacing: event for event in series[:-_NEWEST_KEPT]}
    return [*last_in_interval.values(), *series[-_NEWEST_KEPT:]]
