"""Why a fine-tuned model scores poorly, as far as its run shows, and what to do about that."""

from collections.abc import Iterable, Mapping
from typing import Any

from maskwright.telemetry.events import Finding

# Findings that explain a poor score, the most decisive first.
_CAUSES = {
    "permuted-labels": "The labels look permuted.",
    "unknown-tokens": "The model cannot read much of the text.",
    "truncated": "The texts are cut.",
    "underfitted": "The model has not fitted its training examples yet.",
    "rare-labels": "Some labels have too few examples.",
}


def known_cause(findings: Iterable[Finding]) -> str | None:
    """Return the advice of the warning that best explains a poor score, if there is one."""
    fixes = {finding.code: finding.fix for finding in findings if finding.severity != "info"}
    return next((f"{cause} {fixes[code]}" for code, cause in _CAUSES.items() if code in fixes), None)


def permuted_labels(permutation: Mapping[str, Any], step: int | None = None) -> Finding:
    renamed = ", ".join(f"{given!r} for {expected!r}" for given, expected in permutation["renamed"][:5])
    message = (
        f"The labels look permuted: the model answers {renamed}. "
        f"Renamed so, {permutation['accuracy']:.0%} of its answers would be right."
    )
    fix = "Check that this file numbers or names its labels as the training file does."
    return Finding("permuted-labels", "warning", message, fix, step)
