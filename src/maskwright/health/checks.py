"""All checks. Each is a pure function from a history to findings; to add one, give it a line in `CHECKS`."""

from collections.abc import Callable, Iterator

from maskwright.health import learning, resources, settings
from maskwright.telemetry.events import End, Eval, Event, Finding, Plan, Usage
from maskwright.telemetry.history import History
from maskwright.telemetry.log import Log

CHECKS: list[Callable[[History], Iterator[Finding]]] = [
    settings.risky_corpus,
    settings.risky_settings,
    learning.plateau,
    learning.overfitting,
    learning.worse_than_start,
    learning.constant_predictions,
    resources.data_starved,
    resources.swapping,
    resources.slow_rank,
]


def new_findings(history: History) -> list[Finding]:
    """What the checks find that has not been said yet. When a run finishes, its verdicts get the final figures."""
    fresh = []
    for finding in (finding for check in CHECKS for finding in check(history)):
        known = history.findings.get((finding.code, finding.subject))
        restated = history.end and finding.code == "plateau" and finding.severity == "warning" and finding != known
        if not known or known.severity != finding.severity or restated:
            fresh.append(finding)
    return fresh


def monitor(history: History, log: Log) -> Callable[[Event], None]:
    """A listener that emits findings as they arise. It must come after the one that keeps the history."""

    def listen(event: Event) -> None:
        if isinstance(event, Plan | Eval | Usage | End):
            for finding in new_findings(history):
                log.emit(finding)

    return listen
