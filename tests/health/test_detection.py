"""The verdict on replaced-token detection."""

from dataclasses import replace

import pytest

from maskwright.health import checks
from maskwright.telemetry.history import History
from maskwright.telemetry.jsonl import read_history


@pytest.mark.parametrize(
    ("loss", "tokens", "expected"),
    [(0.39, 10**7, []), (0.4, 10**7, [("plateau", "warning")]), (0.4, 10**5, [("too-short", "info")])],
)
def test_detection_is_judged_against_its_own_baseline(trained, loss, tokens, expected):
    history = read_history(trained / "events.jsonl", History())
    last = history.evals[-1]
    scores = {"loss": loss, "baseline": 0.4, "accuracy": 0.86, "targets": 10_000}
    history.evals[-1] = replace(last, objectives=last.objectives | {"rtd": scores})
    history.steps[-1] = replace(history.steps[-1], tokens=tokens)
    found = [finding for finding in checks.new_findings(history) if finding.subject == "rtd"]
    assert [(finding.code, finding.severity) for finding in found] == expected
