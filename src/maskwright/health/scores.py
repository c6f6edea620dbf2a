"""Checks a fine-tuned model by its task's own metric: against the trivial answer, TF-IDF, and its own start."""

import math
import statistics
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from maskwright.health import causes
from maskwright.health.tradeoff import FOR_A_BETTER_STUDENT
from maskwright.telemetry.events import NOTHING_TO_DO, Eval, Finding
from maskwright.telemetry.history import History

# A one-sided test at 95%.
_STANDARD_ERRORS = 1.64
_CORRELATIONS = ("pearson", "spearman", "matthews")
# Guesses. A trivial answer that is nearly always right cannot be beaten, only matched.
_NEARLY_PERFECT = 0.99
# However many examples show it, a smaller gap is no reason to act.
_LEAST_GAP = 0.005
# A run is judged once it has so many steps, or epochs; and on at least so many examples.
_FEWEST_STEPS = 100
_FEWEST_EPOCHS = 3
FEWEST_EXAMPLES = 10
# Where the trivial answer scores 0, random ones score a little, as random spans overlap an answer. So unless the loss
# is below this share of chance, the score must be this high.
_LEARNED_SHARE = 0.95
_RANDOM_SCORE = 0.1
# A guess. Trained embedding models have a spread of 0.2 or more.
_LEAST_SPREAD = 0.002
# Guesses. Underfitted: the training loss ends above this share of guessing's, having fallen by this share of that in
# the run's second half, while the validation loss is at most this many times as high and the score below this.
_UNFITTED_SHARE = 0.5
_LATE_FALL = 0.03
_GENERALISING = 1.1
_GOOD_SCORE = 0.9


class Score(NamedTuple):
    """A task's main metric, a rival's, and the difference that chance alone could give."""

    name: str
    value: float
    rival: float
    margin: float

    @property
    def is_ahead(self) -> bool:
        return self.value > self.rival + self.margin

    @property
    def is_behind(self) -> bool:
        return self.value < self.rival - max(self.margin, _LEAST_GAP)

    @property
    def leaves_no_room(self) -> bool:
        return min(self.value, self.rival) >= _NEARLY_PERFECT


def main_score(history: History) -> Score | None:
    """Return the exported model's first metric, for which higher is better, beside the trivial answer's."""
    result = history.exported
    if not (result and result.metrics):
        return None
    score = _compared(result.metrics, result.trivial_metrics, history)
    if score.rival == 0 and not _loss_has_fallen(result):
        return score._replace(margin=max(score.margin, _RANDOM_SCORE))
    return score


def against_tfidf(history: History) -> Score | None:
    result = history.exported
    reference = history.references.get("tfidf")
    return _compared(result.metrics, reference.metrics, history) if result and result.metrics and reference else None


def describe(history: History) -> str:
    """Return the main score in words, beside its rivals'. There must be one."""
    score = main_score(history)
    assert score
    tfidf = against_tfidf(history)
    rivals = f"{tfidf.rival:.3f} for TF-IDF and " if tfidf else ""
    if teacher := history.references.get("teacher"):
        rivals = f"{teacher.metrics[score.name]:.3f} for its teacher, {rivals}"
    return f"{score.name} {score.value:.3f}, against {rivals}{score.rival:.3f} for the trivial answer"


def validation_examples(history: History) -> float:
    # Older logs do not say how many examples were scored.
    return float(history.start.corpus.get("validation_examples", math.inf)) if history.start else math.inf


def is_long_enough(history: History) -> bool:
    """Say whether a finished run has had its chance to learn."""
    has_epochs = bool(history.plan and not history.pretrains and history.plan.passes >= _FEWEST_EPOCHS - 1e-6)
    return history.step >= _FEWEST_STEPS or (has_epochs and history.step >= _FEWEST_STEPS // 10)


def _compared(ours: Mapping[str, float], theirs: Mapping[str, float], history: History) -> Score:
    name, value = next(iter(ours.items()))
    rival = theirs.get(name, math.nan)
    level = (value + rival) / 2
    variance = (1 - min(value, rival) ** 2) ** 2 if name in _CORRELATIONS else max(0, level * (1 - level))
    return Score(name, value, rival, _STANDARD_ERRORS * math.sqrt(variance / max(1, validation_examples(history))))


def _loss_has_fallen(result: Eval) -> bool:
    return result.loss < _LEARNED_SHARE * result.baseline


def _may_have_learned(score: Score, result: Eval) -> bool:
    """Within the margin above the trivial answer, a falling loss is reason enough to think so."""
    return score.is_ahead or (score.value > score.rival and _loss_has_fallen(result))


def _advice(history: History) -> str:
    """Return what to do about a poor score."""
    if cause := causes.known_cause([*history.findings.values(), *permuted_labels(history), *underfitted(history)]):
        return cause
    assert history.start and history.plan
    if teacher := history.references.get("teacher"):
        rivals = [history.evals[-1].trivial_metrics, history.reference_metrics.get("tfidf", {})]
        if all(_compared(teacher.metrics, rival, history).is_ahead for rival in rivals if rival):
            return FOR_A_BETTER_STUDENT
        return "The teacher is not clearly better either. Fine-tune a better one, such as a larger model."
    if history.start.settings.get("random_weights"):
        return "The run starts from random weights. A pretrained model needs far fewer examples."
    if not (tfidf := history.references.get("tfidf")):
        return f"Check a sample of the labels. Then try a larger model, or another --lr than {history.plan.lr:.1g}."
    if _compared(tfidf.metrics, history.evals[-1].trivial_metrics, history).is_ahead:
        return (
            "TF-IDF learns these examples, so the starting model does not suit them. Start from a larger one, or from "
            "one that knows such text; `maskwright compare` tries several, at several learning rates."
        )
    return "TF-IDF finds nothing in these examples either. Check that the labels follow from the texts, and add more."


def below_baseline(history: History) -> Iterator[Finding]:
    """Warn when a run ends no better than the trivial answer. Until the end, it may yet pass it."""
    score = main_score(history)
    result = history.exported
    if not (score and result and history.plan):
        return
    step = history.step
    if score.leaves_no_room or _may_have_learned(score, result):
        for code in ("below-baseline", "too-short"):
            yield from history.withdrawal(code, f"The model has since reached {describe(history)}.")
    elif not history.has_finished or validation_examples(history) < FEWEST_EXAMPLES:
        return
    elif not is_long_enough(history):
        message = f"At step {step}, too soon to judge, the model has {describe(history)}."
        fix = causes.known_cause(history.findings.values()) or "Repeat the command with more --epochs."
        yield Finding("too-short", "info", message, fix, step)
    elif result.distinct_predictions != 1:  # which has a finding of its own
        message = f"After {step:,} steps the model is no better than its baseline: {describe(history)}."
        yield Finding("below-baseline", "warning", message, _advice(history), step)


def below_tfidf(history: History) -> Iterator[Finding]:
    """Warn when a run ends clearly below TF-IDF, unless it has not even beaten the trivial answer."""
    score = against_tfidf(history)
    trivial = main_score(history)
    if not (score and trivial and history.exported and history.plan):
        return
    if not score.is_behind:
        yield from history.withdrawal("below-tfidf", f"The model has since reached {describe(history)}.")
    elif history.has_finished and _may_have_learned(trivial, history.exported):
        message = f"TF-IDF, which takes seconds, does better: {score.name} {score.rival:.3f} against {score.value:.3f}."
        yield Finding("below-tfidf", "warning", message, _advice(history), history.step)


def permuted_labels(history: History) -> Iterator[Finding]:
    """Warn when the validation labels look like another numbering of the training labels.

    The last validation shows that, and the best need not: a model that has learned less then scores higher.
    """
    if history.evals and (permutation := history.evals[-1].analysis.get("permutation")):
        yield causes.permuted_labels(permutation, history.evals[-1].step)
    else:
        yield from history.withdrawal("permuted-labels", "The labels no longer look permuted.")


def underfitted(history: History) -> Iterator[Finding]:
    """Warn when a fine-tuning run ends while it is still learning, and far from fitting its own examples."""
    score = main_score(history)
    if not (score and history.has_finished and history.plan) or history.pretrains or history.distils:
        return
    validation, guessing = history.evals[-1].loss, history.evals[-1].baseline
    losses = [event.loss for event in history.steps if math.isfinite(event.loss)]
    if (fifth := len(losses) // 5) < 4:
        return
    halfway, now = statistics.fmean(losses[2 * fifth : 3 * fifth]), statistics.fmean(losses[-fifth:])
    is_learning = halfway - now > _LATE_FALL * guessing and validation < _GENERALISING * now
    if is_learning and now > _UNFITTED_SHARE * guessing and score.value < _GOOD_SCORE:
        message = f"The training loss ends at {now:.2f}, against {guessing:.2f} for guessing, and is still falling."
        epochs = math.ceil(3 * history.plan.passes)
        fix = f"Repeat the command with --epochs {epochs}; or start a new run with a higher --lr."
        yield Finding("underfitted", "warning", message, fix, history.step)
    else:
        yield from history.withdrawal("underfitted", f"The training loss has since reached {now:.2f}.")


def worse_than_start(history: History) -> Iterator[Finding]:
    """Say when fine-tuning ends below the score that it began with."""
    if not (history.has_finished and history.plan and history.start and len(history.evals) > 1) or history.pretrains:
        return
    first, last, exported = history.evals[0], history.evals[-1], history.exported
    if first.step or not (first.metrics and exported):
        return
    score = _compared(last.metrics, first.metrics, history)
    change = f"Training gained nothing clear ({score.name} {score.rival:.3f} before, {score.value:.3f} after)"
    fix = f"Check that both files are of one task. Then start a new run with --lr {history.plan.lr / 5:.1g}"
    if exported is first and history.start.settings.get("fit_head"):
        message = f"{change}, so the model is exported as it began, with only its head fitted."
        yield Finding("worse-than-start", "info", message, NOTHING_TO_DO, last.step)
    elif exported is first:
        message = f"{change}, so the starting model is exported as it was."
        yield Finding("worse-than-start", "warning" if score.is_behind else "info", message, fix, last.step)
    elif exported is last and score.is_behind:
        yield Finding("worse-than-start", "warning", f"{change}, and the start was better.", fix, last.step)
    else:
        yield from history.withdrawal("worse-than-start", "The model has since passed its start.")


def collapsed_embeddings(history: History) -> Iterator[Finding]:
    """Warn when an embedding model gives all validation texts nearly the same vector."""
    if not (history.evals and history.plan) or (spread := history.evals[-1].vector_spread) is None:
        return
    if (step := history.evals[-1].step) and spread < _LEAST_SPREAD:
        message = f"The embeddings have collapsed: any two texts have a cosine of about {1 - spread:.4f}."
        fix = f"Start a new run with --lr {history.plan.lr / 10:.1g}, and check that the pairs belong together."
        yield Finding("collapse", "warning", message, fix, step, "embeddings")
    else:
        yield from history.withdrawal("collapse", "The embeddings have spread out again.", "embeddings")


def constant_predictions(history: History) -> Iterator[Finding]:
    """Warn when a fine-tuned model gives every validation example the same answer.

    Judged at the end only: such a model often starts out this way.
    """
    result = history.exported
    if not (result and history.plan):
        return
    if result.distinct_predictions != 1:
        yield from history.withdrawal("constant-predictions", "The model's answers now vary.")
    elif history.has_finished and is_long_enough(history) and validation_examples(history) >= FEWEST_EXAMPLES:
        message = "The model gives every validation example the same answer, so it has learned nothing."
        yield Finding("constant-predictions", "warning", message, _advice(history), history.step)
