"""Checks a fine-tuned model by its task's own metric, against that of the trivial answer."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from maskwright.telemetry.events import NOTHING_TO_DO, Eval, Finding
from maskwright.telemetry.history import History

# A one-sided test at 95%.
_STANDARD_ERRORS = 1.64
_CORRELATIONS = ("pearson", "spearman", "matthews")
# Guesses. A trivial answer that is nearly always right cannot be beaten, only matched.
_NEARLY_PERFECT = 0.99
SHORTEST_JUDGED_RUN = 100
# Where the trivial answer scores 0, random ones score a little, as random spans overlap an answer. So unless the loss
# is below this share of chance, the score must be this high.
_LEARNED_SHARE = 0.95
_RANDOM_SCORE = 0.1
# A guess. Trained embedding models have a spread of 0.2 or more.
_LEAST_SPREAD = 0.002


class Score(NamedTuple):
    """A task's main metric, the trivial answer's, and the difference that chance alone could give."""

    name: str
    value: float
    trivial: float
    margin: float

    @property
    def beats_baseline(self) -> bool:
        return self.value > self.trivial + self.margin or self.value >= max(self.trivial, _NEARLY_PERFECT)

    def describe(self) -> str:
        return f"{self.name} {self.value:.3f}, against {self.trivial:.3f} for the trivial answer"


def main_score(history: History) -> Score | None:
    """Return the latest validation's first metric, for which higher is better; None if it has no metrics."""
    if not (history.evals and history.evals[-1].metrics):
        return None
    last = history.evals[-1]
    name, value = next(iter(last.metrics.items()))
    trivial = last.trivial_metrics.get(name, math.nan)
    share = (value + trivial) / 2
    variance = 1 if name in _CORRELATIONS else max(0, share * (1 - share))
    # Older logs do not say how many examples were scored.
    examples = history.start.corpus.get("validation_examples", math.inf) if history.start else math.inf
    margin = _STANDARD_ERRORS * math.sqrt(variance / max(1, examples))
    if trivial == 0 and not _loss_has_fallen(last):
        margin = max(margin, _RANDOM_SCORE)
    return Score(name, value, trivial, margin)


def _loss_has_fallen(result: Eval) -> bool:
    return result.loss < _LEARNED_SHARE * result.baseline


def below_baseline(history: History) -> Iterator[Finding]:
    """Warn when a run ends no better than the trivial answer. Until the end, it may yet pass it."""
    score = main_score(history)
    if not score:
        return
    step = history.evals[-1].step
    # Within the margin, a falling loss is reason enough to withhold the warning.
    if score.beats_baseline or (score.value > score.trivial and _loss_has_fallen(history.evals[-1])):
        for code in ("below-baseline", "too-short"):
            if (code, "") in history.findings:
                yield Finding(code, "info", f"The model has since reached {score.describe()}.", NOTHING_TO_DO, step)
        return
    # Constant predictions have a finding of their own.
    if not history.has_finished or history.evals[-1].distinct_predictions == 1:
        return
    if step < SHORTEST_JUDGED_RUN:
        message = f"At step {step}, too soon to judge, the model has {score.describe()}."
        yield Finding("too-short", "info", message, "Repeat the command with more --epochs.", step)
    else:
        message = f"After {step:,} steps the model is no better than its baseline: {score.describe()}."
        fix = "Check a sample of the labels. Then try more --epochs, another --lr, or a model pretrained for longer."
        yield Finding("below-baseline", "warning", message, fix, step)


def collapsed_embeddings(history: History) -> Iterator[Finding]:
    """Warn when an embedding model gives all validation texts nearly the same vector."""
    if not (history.evals and history.plan) or history.evals[-1].vector_spread is None:
        return
    last = history.evals[-1]
    assert last.vector_spread is not None
    if last.step and last.vector_spread < _LEAST_SPREAD:
        message = f"The embeddings have collapsed: any two texts have a cosine of about {1 - last.vector_spread:.4f}."
        fix = f"Start a new run with --lr {history.plan.lr / 10:.1g}, and check that the pairs belong together."
        yield Finding("collapse", "warning", message, fix, last.step, "embeddings")
    elif ("collapse", "embeddings") in history.findings:
        yield Finding(
            "collapse", "info", "The embeddings have spread out again.", NOTHING_TO_DO, last.step, "embeddings"
        )


def constant_predictions(history: History) -> Iterator[Finding]:
    """Warn when a fine-tuned model gives every validation example the same answer.

    Judged at the end only: such a model often starts out this way.
    """
    if not (history.evals and history.plan):
        return
    if history.evals[-1].distinct_predictions != 1:
        if ("constant-predictions", "") in history.findings:
            yield Finding("constant-predictions", "info", "The model's answers now vary.", NOTHING_TO_DO, history.step)
    elif history.has_finished:
        message = "The model gives every validation example the same answer, so it has learned nothing."
        fix = (
            f"Start a new run with more --epochs, or with another --lr (this one had {history.plan.lr:.1g}). "
            "If you pretrained the model, see `maskwright status` on that run."
        )
        yield Finding("constant-predictions", "warning", message, fix, history.step)
