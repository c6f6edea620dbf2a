"""Checks that the model is learning, from its validation loss.

The baseline is the loss of guessing without context: from word frequencies, or at chance for a sentence-pair task.
Losses are in nats.
"""

import math
from collections.abc import Iterator, Mapping

from maskwright.health import corpus
from maskwright.health.settings import Choices
from maskwright.telemetry.events import Eval, Finding
from maskwright.telemetry.history import History

# One objective's validation results: `loss`, `baseline`, `accuracy` and, if measured, `targets` and `wrong_context`.
Scores = Mapping[str, float]

_PAIR_OBJECTIVES = ("nsp", "sop")
_DETECTION = "rtd"
_TRAIN_LONGER = "Repeat the command with a larger budget."

# Every threshold in this file is a guess. benchmarks/health.py tries these on tiny and mini models, for at most 500
# steps: it expects no warning on healthy runs, and a plateau or a collapse on runs that are made to fail.
_STEPS_AFTER_WARMUP = 200
_SHORTEST_JUDGED_RUN = 100
# Stuck: less than this share below the baseline...
_MIN_GAIN_SHARE = 0.03
# ...and hurt less than this by the wrong context. Knowing the topic alone gains up to 0.2.
_MIN_CONTEXT_GAIN = 0.3
# A token of a small alphabet says little of its neighbours. A healthy `tiny` run on proteins ends 2% below, and is hurt
# by 0.08. So where the baseline is under the first of these, both thresholds shrink by the second.
_ALPHABET_BASELINE = 3.2
_FOR_AN_ALPHABET = 0.2
# A loss below this share of the baseline shows that the model has learned.
_LEARNED_SHARE = 0.9

# No run of that benchmark is meant to trigger these.
_MIN_PAIR_GAIN = 0.005
# A pair task starts to learn only once the model reads fairly well.
_PAIR_TOKENS = 200e6
# Replaced-token detection's baseline knows only the share of replaced tokens, and a good generator keeps the encoder
# close to it: a healthy `tiny` run was 2% below after 2M tokens.
_MIN_DETECTION_GAIN_SHARE = 0.005
_DETECTION_TOKENS = 5e6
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


def is_stuck(name: str, scores: Scores) -> bool:
    """Return whether an objective is no better than its baseline, and shows no use of the context."""
    gain = scores["baseline"] - scores["loss"]
    if name in _PAIR_OBJECTIVES:
        # Two standard errors of a fair coin's accuracy.
        margin = 1 / math.sqrt(max(1, scores.get("targets", 1)))
        return gain < _MIN_PAIR_GAIN and scores["accuracy"] < 0.5 + margin
    context_gain = scores.get("wrong_context", 0) - scores["loss"]
    scale = _FOR_AN_ALPHABET if scores["baseline"] < _ALPHABET_BASELINE else 1
    return gain < scale * _MIN_GAIN_SHARE * scores["baseline"] and context_gain < scale * _MIN_CONTEXT_GAIN


def plateau(history: History) -> Iterator[Finding]:
    """Warn of each pretraining objective that is stuck at its baseline, and withdraw the warning once it learns."""
    if not (history.start and history.plan and history.evals and history.guesses_words):
        return
    run, step = Choices(history.start, history.plan), history.evals[-1].step
    had_time = step >= history.plan.warmup_ends + _STEPS_AFTER_WARMUP
    for name, scores in _objectives(history.evals[-1]).items():
        # A name such as mlm/en is one language of an objective. Detection has its own check.
        if "/" in name or name == _DETECTION:
            continue
        figures = f"{scores['loss']:.2f}, against {scores['baseline']:.2f} for guessing"
        if not is_stuck(name, scores):
            message = f"{name} has left its plateau: the validation loss is {figures}."
            yield from history.withdrawal("plateau", message, name)
            if name == "mlm" and step >= _SHORTEST_JUDGED_RUN:
                yield from history.withdrawal("too-short", "The run has since been extended.")
        elif name in _PAIR_OBJECTIVES:
            if had_time and step * run.tokens_per_update >= _PAIR_TOKENS:
                message = f"{name} is at chance after {step:,} steps: {scores['accuracy']:.0%} right."
                fix = "Check that documents hold sentences in their order, or drop it with --set objective.names=mlm."
                yield Finding("plateau", "warning", message, fix, step, name)
        elif _had_learned(name, history):
            # If the training loss is still low this is overfitting, which has its own check.
            if history.training_loss(step, name) > _LEARNED_SHARE * scores["baseline"]:
                message = f"{name} had learned, but its validation loss is back at {figures}."
                yield Finding("collapse", "warning", message, f"Start a new run with --lr {run.lr / 3:.1g}", step, name)
        elif had_time or (history.has_finished and step >= _SHORTEST_JUDGED_RUN):
            yield _never_learned(name, scores, history, run)
        elif history.has_finished:
            message = f"After only {step} steps the validation loss is {figures}."
            yield Finding("too-short", "info", message, _TRAIN_LONGER, step)


def detection_plateau(history: History) -> Iterator[Finding]:
    """Warn when ELECTRA's encoder detects replaced tokens no better than its baseline. Its generator is a masked LM."""
    if not (history.evals and history.steps and history.plan and _DETECTION in history.evals[-1].objectives):
        return
    step, scores = history.evals[-1].step, history.evals[-1].objectives[_DETECTION]
    figures = f"its validation loss is {scores['loss']:.3f}, against {scores['baseline']:.3f} for guessing"
    if scores["loss"] < (1 - _MIN_DETECTION_GAIN_SHARE) * scores["baseline"]:
        yield from history.withdrawal("plateau", f"rtd has left its plateau: {figures}.", _DETECTION)
    elif history.steps[-1].tokens >= _DETECTION_TOKENS and step > history.plan.warmup_ends:
        message = f"The encoder is not learning to detect replaced tokens: {figures}."
        fix = f"Start a new run with --lr {history.plan.lr / 3:.1g}, or with --set model.generator_layers=1"
        yield Finding("plateau", "warning", message, fix, step, _DETECTION)
    elif history.has_finished:
        message = f"The run was too short for the encoder to detect replaced tokens: {figures}."
        yield Finding("too-short", "info", message, _TRAIN_LONGER, step, _DETECTION)


def _objectives(result: Eval) -> Mapping[str, Scores]:
    """Return an evaluation's scores by objective. One that names no objectives counts as masked LM."""
    return result.objectives or {"mlm": {"loss": result.loss, "baseline": result.baseline, "accuracy": result.accuracy}}


def _had_learned(name: str, history: History) -> bool:
    """Return whether the objective was clearly below its baseline at any evaluation."""
    earlier = [scores for result in history.evals if (scores := _objectives(result).get(name))]
    return any(scores["loss"] < _LEARNED_SHARE * scores["baseline"] for scores in earlier)


def _never_learned(name: str, scores: Scores, history: History, run: Choices) -> Finding:
    step = history.evals[-1].step
    state = "ended without learning" if history.has_finished else "is not learning"
    figures = f"{scores['loss']:.2f}, against {scores['baseline']:.2f} for guessing from word frequencies"
    if "wrong_context" in scores:
        figures += f", and {scores['wrong_context']:.2f} given the wrong context"
    suspects = dict(_suspects(run, step))
    message = f"{name} {state}: after {step:,} steps the validation loss is {figures}."
    message += f" Suspects, likeliest first: {'; '.join(suspects)}."
    flags = " ".join(filter(None, suspects.values()))
    fix = f"Start a new run with {flags}" if flags else "Read a sample of the text: it should be running sentences."
    return Finding("plateau", "warning", message, fix, step, name)


def _suspects(run: Choices, step: int) -> Iterator[tuple[str, str]]:
    """Yield a plateau's possible causes, and any flags that remove each. The order and the cut-offs are guesses."""
    if not run.usual_lr / 30 <= run.lr <= 2 * run.usual_lr:
        side = "high" if run.lr > run.usual_lr else "low"
        yield f"a {side} learning rate ({run.lr:.2g})", f"--lr {run.usual_lr / 2:.1g}"
    if run.warmup == 0:
        yield "no warm-up", f"--warmup {run.usual_warmup}"
    if not run.fast_start and not run.continues:
        cause = "the original initialisation, which idles here for thousands of steps even when all is well"
        yield cause, "--set fast.neighbour_init=true --set fast.cooccurrence_init=true"
    if run.tokens_per_update < 1024:
        yield f"only {run.tokens_per_update} tokens per update", f"--batch-size {math.ceil(4096 / run.seq_len)}"
    if (unknown_rate := run.audit.get("unknown_rate", 0)) > 5 * corpus.UNKNOWN_RATE:
        yield f"{unknown_rate:.0%} unknown tokens", "--tokenizer bpe"
    if (duplicate_rate := run.audit.get("duplicate_rate", 0)) > corpus.DUPLICATE_RATE:
        yield f"{duplicate_rate:.0%} duplicates", ""
    if step < run.warmup:
        yield f"a warm-up that outlasts the run ({run.warmup:,} steps)", f"--warmup {step // 10}"
    yield "the text, if it is shuffled or a mere list", ""


def overfitting(history: History) -> Iterator[Finding]:
    """Warn when the training loss falls and the validation loss does not follow.

    Fine-tuning is not judged: its validation loss often rises while the scores still improve.
    """
    evals = [result for result in history.evals if result.step]
    if not evals or (history.start and not history.pretrains):
        return
    best, last = min(evals, key=lambda result: result.loss), evals[-1]
    training_then, training_now = history.training_loss(best.step), history.training_loss(last.step)
    was_already_higher = len(evals) > 2 and evals[-2].loss > best.loss + _LOSS_NOISE
    allowed_rise = _LASTING_RISE if was_already_higher else _SUDDEN_RISE
    if last.loss - best.loss > allowed_rise and training_now < training_then - _TRAINING_LOSS_FALL:
        message = (
            f"The validation loss rose from {best.loss:.2f} at step {best.step:,} to {last.loss:.2f}, while the "
            f"training loss fell from {training_then:.2f} to {training_now:.2f}: "
            "the model is learning the text by heart."
        )
        fix = f"Add text; or start a new run with --steps {best.step}"
        keeps_best = last.best_step is not None
        fix += ". The best checkpoint is the one exported." if keeps_best else ", or with --set keep_best=true"
        yield Finding("overfitting", "warning", message, fix, last.step)
    elif _only_memorises(history, last):
        message = (
            f"The training loss is {history.training_loss(last.step, 'mlm'):.2f}, but the validation loss is "
            f"{last.loss:.2f}, against {last.baseline:.2f} for guessing: the model is learning the text by heart."
        )
        fix = "Add text, or adapt a published model with --from. For this much text, a smaller --vocab-size helps."
        yield Finding("overfitting", "warning", message, fix, last.step)
    elif last is best:
        yield from history.withdrawal("overfitting", f"The validation loss is falling again, to {last.loss:.2f}.")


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
    else:
        yield from history.withdrawal("worse-than-start", "The model has since passed its start.")
