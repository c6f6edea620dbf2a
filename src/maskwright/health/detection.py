"""Checks that an ELECTRA encoder learns replaced-token detection. Its generator is judged as any masked LM."""

from collections.abc import Iterator

from maskwright.telemetry.events import NOTHING_TO_DO, Finding
from maskwright.telemetry.history import History

OBJECTIVE = "rtd"
# The baseline knows only the share of replaced tokens. A good generator keeps the encoder close to it: a healthy
# `tiny` run was 2% below after 2M tokens. Both thresholds are guesses from that.
_MIN_GAIN_SHARE = 0.005
_TOKENS_BEFORE_JUDGING = 5e6


def detection_plateau(history: History) -> Iterator[Finding]:
    """Warn when detection is no better than its baseline, and withdraw the warning once it is."""
    if not (history.evals and history.steps and history.plan):
        return
    step = history.evals[-1].step
    scores = history.evals[-1].objectives.get(OBJECTIVE)
    if not scores:
        return
    figures = f"{scores['loss']:.3f}, against {scores['baseline']:.3f} for guessing"
    if scores["loss"] < (1 - _MIN_GAIN_SHARE) * scores["baseline"]:
        if ("plateau", OBJECTIVE) in history.findings:
            message = f"rtd has left its plateau: its validation loss is {figures}."
            yield Finding("plateau", "info", message, NOTHING_TO_DO, step, OBJECTIVE)
    elif history.steps[-1].tokens >= _TOKENS_BEFORE_JUDGING and step > history.plan.warmup_ends:
        message = f"The encoder is not learning to detect replaced tokens: its validation loss is {figures}."
        fix = f"Start a new run with --lr {history.plan.lr / 3:.1g}, or with --set model.generator_layers=1"
        yield Finding("plateau", "warning", message, fix, step, OBJECTIVE)
    elif history.has_finished:
        message = f"The run was too short for the encoder to detect replaced tokens: its validation loss is {figures}."
        yield Finding("too-short", "info", message, "Repeat the command with a larger budget.", step, OBJECTIVE)
