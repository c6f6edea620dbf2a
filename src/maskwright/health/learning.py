"""Checks that the model is learning, from its validation loss.

The baseline is the loss of guessing without context: from word frequencies, or at chance for a sentence-pair task.
Losses are in nats.
"""

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from maskwright.health import corpus, detection
from maskwright.health.settings import Choices, choices
from maskwright.telemetry.events import NOTHING_TO_DO, Eval, Finding
from maskwright.telemetry.history import History

# One objective's validation results: `loss`, `baseline`, `accuracy` and, if measured, `targets` and `wrong_context`.
Scores = Mapping[str, float]

_PAIR_OBJECTIVES = ("nsp", "sop")

# Every threshold in this file is a guess. benchmarks/health.py tries these on tiny and mini models, for at most 500
# steps: it expects no warning on healthy runs, and a plateau or a collapse on runs that are made to fail.
_STEPS_AFTER_WARMUP = 200
_SHORTEST_JUDGED_RUN = 100
# Stuck: less than this share below the baseline...
_MIN_GAIN_SHARE = 0.03
# ...and hurt less than this by the wrong context. Knowing the topic alone gains up to 0.2.
_MIN_CONTEXT_GAIN = 0.3
# A loss below this share of the baseline shows that the model has learned.
_LEARNED_SHARE = 0.9

# No run of that benchmark is meant to trigger these.
_MIN_PAIR_GAIN = 0.005
# A pair task starts to learn only once the model reads fairly well.
_PAIR_TOKENS = 200e6
# A change in the validation loss that is not put down to noise.
_LOSS_NOISE = 0.05
# Overfitting: the validation loss has risen this much over two evaluations, or in one, as the training loss fell.
_LASTING_RISE = 0.1
_SUDDEN_RISE = 0.25
_TRAINING_LOSS_FALL = 0.1
# Memorising: after this many epochs, the validation loss is above one share of its baseline, and the training loss
# below another.
_MEMORISING_EPOCHS = 3
_MEMORISING_VALIDATION_SHARE = 0.97
_MEMORISING_TRAINING_SHARE = 0.75


class _Suspect(NamedTuple):
    """A possible cause of a plateau, and the flags that remove it, if any do."""

    cause: str
    flags: str = ""


def is_stuck(name: str, scores: Scores) -> bool:
    """Return whether an objective is no better than its baseline, and shows no use of the context."""
    gain = scores["baseline"] - scores["loss"]
    if name in _PAIR_OBJECTIVES:
        # Two standard errors of a fair coin's accuracy.
        margin = 1 / math.sqrt(max(1, scores.get("targets", 1)))
        return gain < _MIN_PAIR_GAIN and scores["accuracy"] < 0.5 + margin
    context_gain = scores.get("wrong_context", 0) - scores["loss"]
    return gain < _MIN_GAIN_SHARE * scores["baseline"] and context_gain < _MIN_CONTEXT_GAIN


def plateau(history: History) -> Iterator[Finding]:
    """Warn of each pretraining objective that is stuck at its baseline, and withdraw the warning once it learns."""
    run = choices(history)
    if not (run and history.plan and history.evals and history.guesses_words):
        return
    step = history.evals[-1].step
    finished = history.has_finished
    had_time = step >= history.plan.warmup_ends + _STEPS_AFTER_WARMUP
    for name, scores in _objectives(history.evals[-1]).items():
        # A name such as mlm/en is one language of an objective. Detection has its own check.
        if "/" in name or name == detection.OBJECTIVE:
            continue
        if not is_stuck(name, scores):
            if ("plateau", name) in history.findings:
                yield _left_plateau(name, scores, step)
            if name == "mlm" and ("too-short", "") in history.findings and step >= _SHORTEST_JUDGED_RUN:
                yield Finding("too-short", "info", "The run has since been extended.", NOTHING_TO_DO, step)
        elif name in _PAIR_OBJECTIVES:
            if had_time and step * run.tokens_per_update >= _PAIR_TOKENS:
                yield _at_chance(name, scores, step)
        elif _had_learned(name, history):
            # If the training loss is still low this is overfitting, which has its own check.
            if history.training_loss(step, name) > _LEARNED_SHARE * scores["baseline"]:
                yield _collapsed(name, scores, step, run)
        elif had_time or (finished and step >= _SHORTEST_JUDGED_RUN):
            yield _never_learned(name, scores, history, run)
        elif finished:
            yield _too_short(scores, step)


def _objectives(result: Eval) -> Mapping[str, Scores]:
    """Return an evaluation's scores by objective. One that names no objectives counts as masked LM."""
    return result.objectives or {"mlm": {"loss": result.loss, "baseline": result.baseline, "accuracy": result.accuracy}}


def _had_learned(name: str, history: History) -> bool:
    """Return whether the objective was clearly below its baseline at any evaluation."""
    for result in history.evals:
        scores = _objectives(result).get(name)
        if scores and scores["loss"] < _LEARNED_SHARE * scores["baseline"]:
            return True
    return False


def _against_baseline(scores: Scores) -> str:
    return f"{scores['loss']:.2f}, against {scores['baseline']:.2f}"


def _left_plateau(name: str, scores: Scores, step: int) -> Finding:
    message = f"{name} has left its plateau: the validation loss is {_against_baseline(scores)} for guessing."
    return Finding("plateau", "info", message, NOTHING_TO_DO, step, name)


def _at_chance(name: str, scores: Scores, step: int) -> Finding:
    message = f"{name} is at chance after {step:,} steps: {scores['accuracy']:.0%} right."
    fix = "Check that documents hold sentences in their order, or drop it with --set objective.names=mlm."
    return Finding("plateau", "warning", message, fix, step, name)


def _collapsed(name: str, scores: Scores, step: int, run: Choices) -> Finding:
    message = f"{name} had learned, but its validation loss is back at {_against_baseline(scores)} for guessing."
    fix = f"Start a new run with --lr {run.lr / 3:.1g}"
    return Finding("collapse", "warning", message, fix, step, name)


def _too_short(scores: Scores, step: int) -> Finding:
    message = f"After only {step} steps the validation loss is {_against_baseline(scores)} for guessing."
    return Finding("too-short", "info", message, "Repeat the command with a larger budget.", step)


def _never_learned(name: str, scores: Scores, history: History, run: Choices) -> Finding:
    step = history.evals[-1].step
    state = "ended without learning" if history.has_finished else "is not learning"
    figures = f"{_against_baseline(scores)} for guessing from word frequencies"
    if "wrong_context" in scores:
        figures += f", and {scores['wrong_context']:.2f} given the wrong context"
    suspects = list(_suspects(history, run))
    causes = "; ".join(suspect.cause for suspect in suspects)
    message = (
        f"{name} {state}: after {step:,} steps the validation loss is {figures}. Suspects, likeliest first: {causes}."
    )
    flags = " ".join(suspect.flags for suspect in suspects if suspect.flags)
    fix = f"Start a new run with {flags}" if flags else "Read a sample of the text: it should be running sentences."
    return Finding("plateau", "warning", message, fix, step, name)


def _suspects(history: History, run: Choices) -> Iterator[_Suspect]:
    """Yield the possible causes of a plateau, likeliest first. The order and the cut-offs are guesses."""
    assert history.start and history.plan
    step = history.evals[-1].step
    unknown_rate = history.start.corpus.get("unknown_rate", 0)
    duplicate_rate = history.start.corpus.get("duplicate_rate", 0)
    safe_lr = f"--lr {run.usual_lr / 2:.1g}"
    if run.lr > 2 * run.usual_lr:
        yield _Suspect(f"a high learning rate ({run.lr:.2g})", safe_lr)
    if run.lr < run.usual_lr / 30:
        yield _Suspect(f"a low learning rate ({run.lr:.2g})", safe_lr)
    if run.warmup == 0:
        yield _Suspect("no warm-up", f"--warmup {run.usual_warmup}")
    if not run.fast_start and not run.continues:
        yield _Suspect(
            "the original initialisation, which idles here for thousands of steps even when all is well",
            "--set fast.neighbour_init=true --set fast.cooccurrence_init=true",
        )
    if run.tokens_per_update < 1024:
        batch_size = math.ceil(4096 / history.plan.seq_len)
        yield _Suspect(f"only {run.tokens_per_update} tokens per update", f"--batch-size {batch_size}")
    if unknown_rate > 5 * corpus.UNKNOWN_RATE:
        yield _Suspect(f"{unknown_rate:.0%} unknown tokens", "--tokenizer bpe")
    if duplicate_rate > corpus.DUPLICATE_RATE:
        yield _Suspect(f"{duplicate_rate:.0%} duplicates")
    if step < run.warmup:
        yield _Suspect(f"a warm-up that outlasts the run ({run.warmup:,} steps)", f"--warmup {step // 10}")
    yield _Suspect("the text, if it is shuffled or a mere list")


def overfitting(history: History) -> Iterator[Finding]:
    """Warn when the training loss falls and the validation loss does not follow.

    Fine-tuning is not judged: its validation loss often rises while the scores still improve.
    """
    evals = [result for result in history.evals if result.step]
    if not evals or (history.start and not history.pretrains):
        return
    best = min(evals, key=lambda result: result.loss)
    last = evals[-1]
    training_loss_at_best = history.training_loss(best.step)
    training_loss_now = history.training_loss(last.step)
    was_already_higher = len(evals) > 2 and evals[-2].loss > best.loss + _LOSS_NOISE
    allowed_rise = _LASTING_RISE if was_already_higher else _SUDDEN_RISE
    validation_rose = last.loss - best.loss > allowed_rise
    training_fell = training_loss_now < training_loss_at_best - _TRAINING_LOSS_FALL
    if validation_rose and training_fell:
        message = (
            f"The validation loss rose from {best.loss:.2f} at step {best.step:,} to {last.loss:.2f}, while the "
            f"training loss fell from {training_loss_at_best:.2f} to {training_loss_now:.2f}: "
            "the model is learning the text by heart."
        )
        fix = f"Add text; or start a new run with --steps {best.step}"
        fix += (
            ". The best checkpoint is the one exported."
            if last.best_step is not None
            else ", or with --set keep_best=true"
        )
        yield Finding("overfitting", "warning", message, fix, last.step)
    elif _only_memorises(history, last):
        message = (
            f"The training loss is {history.training_loss(last.step, 'mlm'):.2f}, but the validation loss is "
            f"{last.loss:.2f}, against {last.baseline:.2f} for guessing: the model is learning the text by heart."
        )
        fix = "Add text, or adapt a published model with --from. For this much text, a smaller --vocab-size helps."
        yield Finding("overfitting", "warning", message, fix, last.step)
    elif ("overfitting", "") in history.findings and last is best:
        message = f"The validation loss is falling again, to {last.loss:.2f}."
        yield Finding("overfitting", "info", message, NOTHING_TO_DO, last.step)


def _only_memorises(history: History, last: Eval) -> bool:
    """Return whether, after several epochs, only the training loss is below the baseline.

    With very little text the validation loss never falls, and so cannot be seen to rise.
    """
    audit = history.start.corpus if history.start else {}
    if not (history.steps and history.guesses_words) or "tokens" not in audit:
        return False
    return bool(
        history.steps[-1].tokens >= _MEMORISING_EPOCHS * audit["tokens"]
        and last.loss > _MEMORISING_VALIDATION_SHARE * last.baseline
        and history.training_loss(last.step, "mlm") < _MEMORISING_TRAINING_SHARE * audit.get("baseline", 0)
    )


def worse_than_start(history: History) -> Iterator[Finding]:
    """Warn when a continued model ends with a higher validation loss than it started with.

    Judged at the end only: such a model often gets worse while the learning rate is at its peak.
    """
    starting_loss = history.starting_loss
    if not (starting_loss and history.plan and history.has_finished):
        return
    last = history.evals[-1]
    is_kept = history.exported is history.evals[0]
    is_worse = last.loss > starting_loss + _LOSS_NOISE
    if is_kept or (is_worse and history.exported is last):
        outcome = "so the starting model is exported as it was" if is_kept else "and the starting model was better"
        message = f"The validation loss went from {starting_loss:.2f} to {last.loss:.2f}, {outcome}."
        fix = f"Add text; or start a new run with --lr {history.plan.lr / 5:.1g}"
        yield Finding("worse-than-start", "warning", message, fix, last.step)
    elif ("worse-than-start", "") in history.findings:
        message = "The model has since passed its start."
        yield Finding("worse-than-start", "info", message, NOTHING_TO_DO, last.step)
