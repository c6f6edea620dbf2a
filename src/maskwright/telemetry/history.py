"""A run's events, folded into what the checks and views need, in bounded memory."""

import math
import mmap
import re
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from maskwright.errors import InputError
from maskwright.telemetry import events
from maskwright.telemetry.events import (
    CheckpointSaved,
    End,
    Eval,
    Event,
    Finding,
    Plan,
    Resume,
    Samples,
    Stage,
    Start,
    Step,
    Usage,
)

_KEPT = 2000
_READ_WHOLE = 2_000_000
_Frequent = TypeVar("_Frequent", bound=Step | Usage)


@dataclass
class History:
    start: Start | None = None
    plan: Plan | None = None
    # Thinned in a long run, except for the newest.
    steps: list[Step] = field(default_factory=list)
    usage: list[Usage] = field(default_factory=list)
    evals: list[Eval] = field(default_factory=list)
    findings: dict[tuple[str, str], Finding] = field(default_factory=dict)
    samples: list[dict[str, Any]] = field(default_factory=list)
    stage: str = "starting"
    checkpoint: int | None = None
    end: End | None = None

    def add(self, event: Event) -> None:
        match event:
            case Step():
                self.steps.append(event)
                self.steps = _thinned(self.steps)
            case Usage():
                self.usage.append(event)
                self.usage = _thinned(self.usage)
            case Eval():
                self.evals = [*(earlier for earlier in self.evals if earlier.step < event.step), event]
            case Finding():
                self.findings[event.code, event.subject] = event
            case Resume():
                self._go_back(event.step)
            case Start():
                self.start, self.end = event, None
                self.findings = {key: found for key, found in self.findings.items() if found.severity != "error"}
            case Plan():
                self.plan = event
            case Stage():
                self.stage, self.end = event.name, None
            case CheckpointSaved():
                self.checkpoint = event.step
            case Samples():
                self.samples = event.samples
            case End():
                self.end = event

    @property
    def step(self) -> int:
        return self.steps[-1].step if self.steps else 0

    @property
    def starting_loss(self) -> float | None:
        """The held-out loss of the model that this run continues."""
        return self.evals[0].loss if self.evals and self.evals[0].step == 0 else None

    @property
    def pretrains(self) -> bool:
        return bool(self.start and self.start.command == "pretrain")

    def training_loss(self, step: int, objective: str = "") -> float:
        """Of one objective or of all, averaged over the steps just before this one."""
        before = (earlier.losses.get(objective, earlier.loss) for earlier in self.steps if earlier.step <= step)
        losses = [loss for loss in before if math.isfinite(loss)]
        return statistics.fmean(losses[-20:]) if losses else math.nan

    def _go_back(self, step: int) -> None:
        self.steps = [event for event in self.steps if event.step <= step]
        self.usage = [event for event in self.usage if event.step <= step]
        self.evals = [event for event in self.evals if event.step <= step]
        self.findings = {key: found for key, found in self.findings.items() if (found.step or 0) <= step}
        self.checkpoint = step


def _thinned(series: list[_Frequent]) -> list[_Frequent]:
    if len(series) <= 2 * _KEPT:
        return series
    spacing = max(1, series[-1].step // _KEPT)
    return [*{event.step // spacing: event for event in series[:-100]}.values(), *series[-100:]]


def read(path: Path, history: History) -> History:
    """Adds a log's events to the history."""
    for line in _lines(path):
        if event := events.decode(line):
            history.add(event)
    if history.start and history.start.format > events.FORMAT:
        raise InputError("newer-format", f"{path} was written by a newer Maskwright.", "Upgrade Maskwright.")
    return history


def _lines(path: Path) -> Iterator[bytes]:
    """Of a long log: every rare event, an even sample of the frequent ones, and all of the end."""
    size = path.stat().st_size
    with path.open("rb") as file:
        if size <= _READ_WHOLE:
            yield from file
            return
        with mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ) as text:
            tail = text.rfind(b"\n", 0, size - _READ_WHOLE // 20) + 1
            rare = re.compile(rb'\n\{"event": "(?!step"|usage")').finditer(text, 0, tail)
            sampled = [text.rfind(b"\n", 0, tail * share // _KEPT) + 1 for share in range(_KEPT)]
            usage = [text.find(b'\n{"event": "usage"', start, start + 100_000) + 1 for start in sampled[::8]]
            for start in sorted({*(match.start() + 1 for match in rare), *sampled, *usage}):
                if start < tail:
                    yield text[start : text.find(b"\n", start)]
            yield from text[tail:].splitlines()
