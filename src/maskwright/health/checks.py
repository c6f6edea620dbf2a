"""Runs the health checks.

Each is a pure function from a history to findings; to add one, give it a line in `CHECKS`.
"""

from collections.abc import Callable, Iterator

from maskwright.health import learning, resources, scores, settings, tradeoff
from maskwright.telemetry.events import End, Eval, Event, Finding, Plan, Usage
from maskwright.telemetry.history import History
from maskwright.telemetry.log import Log

CHECKS: list[Callable[[History], Iterator[Finding]]] = [
    settings.risky_corpus,
    settings.risky_settings,
    settings.repeated_data,
    learning.plateau,
    learning.detection_plateau,
    learning.overfitting,
    learning.worse_than_start,
    scores.permuted_labels,
    scores.underfitted,
    scores.worse_than_start,
    scores.constant_predictions,
    scores.collapsed_embeddings,
    scores.below_baseline,
    scores.below_tfidf,
    tradeoff.poor_trade,
    resources.data_starved,
    resources.swapping,
    resources.slow_rank,
    resources.slowdown,
]
_OF_THE_END = ("plateau", "below-baseline", "below-tfidf", "underfitted", "worse-than-start", "poor-trade")


def new_findings(history: History) -> list[Finding]:
    """Run every check, and return the findings that have not been reported yet."""
    return [finding for check in CHECKS for finding in check(history) if _is_new(finding, history)]


def _is_new(finding: Finding, history: History) -> bool:
    known = history.findings.get((finding.code, finding.subject))
    if known is None or known.severity != finding.severity or known.needs_action != finding.needs_action:
        return True
    # These are reported again when the run ends, so that the verdict has the final figures.
    has_figures = finding.code in _OF_THE_END and finding.severity == "warning"
    return history.end is not None and has_figures and finding != known


def monitor(history: History, log: Log) -> Callable[[Event], None]:
    """Return a listener that emits findings as they arise. It must come after the one that keeps the history."""

    def listen(event: Event) -> None:
        if isinstance(event, Plan | Eval | Usage | End):
            for finding in new_findings(history):
                log.emit(finding)

    return listen
