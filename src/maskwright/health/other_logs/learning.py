"""Judges whether another trainer's model is learning.

Its log holds no word-frequency baseline, so the level, the slope and the accuracy stand in for one.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import pairwise, takewhile

from maskwright.health.other_logs import trend
from maskwright.health.other_logs.curves import Curves, Point
from maskwright.telemetry.events import Finding

# Guessing from word frequencies gives 6 to 8 nats on natural text with the usual vocabularies, and 5 on a small corpus.
_FREQUENCY_LOSS = 6.0
_SMALL_CORPUS_FREQUENCY_LOSS = 5.0
# Guessing evenly gives 9 nats with 8,000 pieces, and 15 with more pieces than any vocabulary has.
_UNIFORM_LOSS = 9.0
_IMPOSSIBLE_LOSS = 15.0
# The other thresholds are guesses, tried by benchmarks/trainer_logs.py and on the sample logs in the tests.
# No text's word-frequency loss is below this many nats, or below this share of an untrained model's loss.
_LOWEST_FREQUENCY_LOSS = 3.5
_LOWEST_FREQUENCY_SHARE = 0.6
# Always answering the commonest word is right less often than the first; a model that reads passes the second.
_GUESSING_ACCURACY = 0.1
_READING_ACCURACY = 0.15
# How long a run must be to be judged at its end; by a flat curve; by its level alone; and while it still warms up.
_STEPS_IF_FINISHED = 100
_STEPS_FOR_SLOPE = 200
_STEPS_FOR_LEVEL = 2000
_STEPS_IN_WARMUP = 5000
# The same in logged losses, where the log has no steps.
_TRAINING_RECORDS = 6
_VALIDATION_RECORDS = 3
_MIN_FALL_SHARE = 0.05
_CHANCE_TOLERANCE = 0.03
_COLLAPSE_RISE = 1.0
_COLLAPSE_RISE_SHARE = 0.3
_OVERFITTING_RISE = 0.15
_HALVINGS = 6
_NON_FINITE_GRADIENTS = 3
_HIGH_LR = 1e-3
_LOW_LR = 1e-6

_GO_BACK = "Go back to a checkpoint before that, with a lower learning rate"


def findings(curves: Curves) -> list[Finding]:
    """Return what is wrong with the learning: of a breakdown, a collapse and a plateau, only the first that holds."""
    broken = _non_finite(curves) or _scale_collapse(curves)
    points = finite(curves.main)
    if broken or not points:
        return [broken] if broken else []
    if collapse := _collapse(curves, points):
        return [collapse]
    found = list(_overfitting(curves))
    is_stuck = _is_stuck(curves, points)
    if is_stuck:
        found.append(_plateau(curves, points))
    elif _has_learned_nothing_yet(curves, points):
        found.append(_too_short(curves, points))
    is_at_risk = curves.trainer.name == "XLM" and trend.present(points) > _FREQUENCY_LOSS
    if (is_stuck or is_at_risk) and (evidence := _lack_of_warmup(curves)):
        message = f"{evidence} Without one, a post-norm model often stays at the word-frequency loss for good."
        found.append(Finding("no-warmup", "warning", message, f"Restart with {curves.trainer.warmup}"))
    return found


def finite(points: Sequence[Point]) -> list[Point]:
    return [point for point in points if math.isfinite(point.loss)]


def has_fallen(points: Sequence[Point]) -> bool:
    """Say whether the loss is lower than at the start of the log, by more than noise."""
    first = trend.initial(points)
    fall = first - trend.present(points)
    return points[-1].loss < points[0].loss and fall > max(_MIN_FALL_SHARE * abs(first), 3 * trend.noise(points))


def is_below_guessing(curves: Curves) -> bool:
    """Say whether the loss or the accuracy is better than guessing could be."""
    points = finite(curves.main)
    now = trend.present(points)
    first = trend.initial(points)
    if _number_of_classes(curves, points):
        return False
    if now < _LOWEST_FREQUENCY_LOSS or (accuracy(curves) or 0) >= _READING_ACCURACY:
        return True
    began_trained = first < _SMALL_CORPUS_FREQUENCY_LOSS
    keeps_falling = _is_old_enough(curves) and trend.slope(points, 0.5) == "falling"
    is_low = now < _SMALL_CORPUS_FREQUENCY_LOSS
    return is_low and (began_trained or keeps_falling or now < _LOWEST_FREQUENCY_SHARE * first)


def accuracy(curves: Curves) -> float | None:
    """Return the last accuracy, the validation one if there are both, unless it dates from the run's first half."""
    for points in (curves.validation, curves.training):
        if points and points[-1].position >= curves.main[-1].position / 2 and points[-1].accuracy is not None:
            return points[-1].accuracy
    return None


def is_warming_up(curves: Curves) -> bool:
    rates = [point.lr for point in curves.training if point.lr is not None]
    return len(rates) > 1 and rates[-1] > rates[-2]


def _step(curves: Curves, point: Point) -> int | None:
    return int(point.position) if curves.unit == "step" else None


def _is_old_enough(curves: Curves) -> bool:
    if curves.unit == "step":
        return curves.main[-1].position >= (_STEPS_IF_FINISHED if curves.is_finished else _STEPS_FOR_SLOPE)
    return len(curves.main) >= (_TRAINING_RECORDS if curves.training else _VALIDATION_RECORDS)


def _non_finite(curves: Curves) -> Finding | None:
    """Report a log that ends in NaN or infinity, even where a loss of 0 hides that."""
    points = curves.main
    broken = list(takewhile(_is_broken, reversed(points)))[::-1]
    if not broken:
        return None
    last = broken[-1]
    before = points[-len(broken) - 1] if len(broken) < len(points) else None
    if not math.isfinite(last.loss):
        what = "The loss is not finite"
    elif last.loss == 0 and last.grad_norm is not None and not math.isfinite(last.grad_norm):
        what = "The gradient is NaN or infinite, and a loss logged as 0 hides that,"
    elif last.loss == 0 and (before is None or before.loss > 0.05):  # a loss near 0 may simply have been rounded
        what = "The loss is exactly 0, which is how the Transformers Trainer logs NaN,"
    elif last.loss and len(broken) >= _NON_FINITE_GRADIENTS and trend.slope(finite(broken), 0) != "falling":
        what = "The gradient is NaN or infinite"
    else:  # under fp16 a few gradients overflow, and their steps are skipped
        return None
    message = f"{what} from {curves.place(broken[0])} on: the model no longer learns."
    return Finding("non-finite", "error", message, f"{_GO_BACK}, and bf16 in place of fp16.", _step(curves, broken[0]))


def _is_broken(point: Point) -> bool:
    has_bad_gradient = point.grad_norm is not None and not math.isfinite(point.grad_norm)
    return has_bad_gradient or not math.isfinite(point.loss) or (point.loss == 0 and not point.grad_norm)


def _scale_collapse(curves: Curves) -> Finding | None:
    """Report an fp16 loss scale that only falls. At the start of a run that is normal, until it reaches 1."""
    scales = curves.last_scales
    falls = list(takewhile(lambda pair: pair[0] < pair[1], pairwise(reversed(scales))))
    has_trained = len(finite(curves.training)) > 1
    if len(falls) < _HALVINGS or not (has_trained or scales[-1] <= 1):
        return None
    message = (
        f"The loss scale has fallen {len(falls)} times in a row, from {falls[-1][1]:,.10g} to {scales[-1]:,.10g}, and "
        "no step follows: every gradient overflows, so every step is skipped."
    )
    return Finding("non-finite", "error", message, f"{_GO_BACK}, and bf16 in place of fp16.", curves.last_step or None)


def _collapse(curves: Curves, points: list[Point]) -> Finding | None:
    levels = trend.levels(points)
    best = min(levels)
    now = levels[-1]
    where = curves.place(points[-1])
    if now - best > max(_COLLAPSE_RISE, _COLLAPSE_RISE_SHARE * best, 3 * trend.noise(points[: len(points) // 2])):
        message = f"The loss was down at {best:.2f}, and is {trend.present(points):.2f} at {where}"
        accuracies = [point.accuracy for point in points if point.accuracy is not None]
        if len(accuracies) > 1:
            message += f"; the accuracy went from {max(accuracies):.0%} to {accuracies[-1]:.0%}"
        message += ": the run has diverged."
    elif now > _IMPOSSIBLE_LOSS and len(points) > 2 and trend.slope(points, 0.5) == "flat":
        message = f"The loss is {now:.4g} at {where}, far worse than guessing at random, and is not falling."
    else:
        return None
    fix = "Go back to a checkpoint before the rise, with a lower learning rate and gradient clipping."
    return Finding("collapse", "error", message, fix, _step(curves, points[-1]))


def _is_stuck(curves: Curves, points: list[Point]) -> bool:
    """Say whether the loss has settled where a model that only guesses would be."""
    if not _is_old_enough(curves):
        return False
    now = trend.present(points)
    slope = trend.slope(points, 0.5)
    right = accuracy(curves)
    has_long_been_flat = points[0].position <= points[-1].position / 4 and trend.slope(points, 0.25) == "flat"
    if _number_of_classes(curves, points):
        return has_long_been_flat and not is_warming_up(curves)
    if slope == "falling" or now < _LOWEST_FREQUENCY_LOSS or (right or 0) >= _READING_ACCURACY:
        return False
    steps = curves.main[-1].position if curves.unit == "step" else 0
    if is_warming_up(curves) and steps < _STEPS_IN_WARMUP:
        return False
    is_guessing = now > _FREQUENCY_LOSS or (right is not None and right < _GUESSING_ACCURACY)
    if is_guessing:
        return slope == "flat" or steps >= _STEPS_FOR_LEVEL
    # With a small vocabulary the level says less than the shape: at most a quick fall at the start, and then nothing.
    # Without steps, a flat stretch may as well be from the end of a good run.
    shows_the_start = curves.unit != "record" or now > _SMALL_CORPUS_FREQUENCY_LOSS or has_fallen(points)
    return has_long_been_flat and shows_the_start and now > _LOWEST_FREQUENCY_SHARE * trend.initial(points)


def _number_of_classes(curves: Curves, points: list[Point]) -> int | None:
    """Return 2 or 3 if the loss is, and always was, about that of guessing among so many classes."""
    if any(figure.is_masked_lm for figure in curves.losses) or trend.initial(points) > 1.2 * trend.present(points):
        return None
    now = trend.present(points)
    return next((classes for classes in (2, 3) if abs(now / math.log(classes) - 1) < _CHANCE_TOLERANCE), None)


def _plateau(curves: Curves, points: list[Point]) -> Finding:
    now = trend.present(points)
    classes = _number_of_classes(curves, points)
    if classes:
        level = f"the loss of guessing among {classes} classes"
    elif now > _UNIFORM_LOSS:
        level = "about the loss of guessing at random"
    elif now > _FREQUENCY_LOSS:
        level = "about the loss of guessing from word frequencies"
    else:
        level = "about the loss of guessing from word frequencies, for a small corpus or vocabulary"
    message = f"At {curves.place(points[-1])} the loss is {now:.2f} and not falling"
    if (right := accuracy(curves)) is not None:
        message += f", with {right:.0%} accuracy"
    cause, remedy = _suspect(curves, now)
    message += f". That is {level}, so the model is probably not learning. Likeliest cause: {cause}."
    fix = f"{remedy}; or let `maskwright migrate -- OLD COMMAND` give a command that reports a plateau within minutes."
    return Finding("plateau", "warning", message, fix, _step(curves, points[-1]))


def _suspect(curves: Curves, loss: float) -> tuple[str, str]:
    """Return the likeliest cause of a plateau that the log supports, and its remedy."""
    rates = [point.lr for point in curves.training if point.lr is not None and math.isfinite(point.lr)]
    peak = max(rates, default=0)
    warmup = curves.trainer.warmup
    if peak > _HIGH_LR:
        return f"a high learning rate ({peak:.2g})", f"Restart at a learning rate of {peak / 10:.1g}, with {warmup}"
    if 0 < peak < _LOW_LR:
        return f"a low learning rate ({peak:.2g})", "Restart at a learning rate of about 1e-4"
    if loss > _UNIFORM_LOSS:
        cause = "the weights hardly change, or this is a sum of several losses"
        return cause, "Check that the optimizer steps, and that fp16 does not skip every step"
    if _lack_of_warmup(curves):
        return "no warm-up", f"Restart with {warmup}"
    if not rates:
        cause = "no warm-up, or a small batch (the log has no learning rate to tell by)"
        return cause, f"Restart with {warmup} and a larger batch"
    return (
        "too high a learning rate for the batch size",
        "Restart with a third of the learning rate, and a larger batch",
    )


def _lack_of_warmup(curves: Curves) -> str | None:
    """Return the evidence that the run had no warm-up, if there is any."""
    points = [point for point in curves.training if point.lr]
    if len(points) < 2:
        return None
    rates = [point.lr or 0 for point in points]
    if min(rates) == max(rates):
        return f"The learning rate is {rates[0]:.2g} throughout the log, with no sign of a warm-up."
    shows_the_start = points[0].position <= points[-1].position / 10
    if shows_the_start and rates[0] == max(rates):
        return f"The learning rate starts at its peak of {rates[0]:.2g}, with no sign of a warm-up."
    return None


def _has_learned_nothing_yet(curves: Curves, points: list[Point]) -> bool:
    is_young = not _is_old_enough(curves) and curves.unit == "step"
    return is_young and trend.present(points) > _FREQUENCY_LOSS and not has_fallen(points)


def _too_short(curves: Curves, points: list[Point]) -> Finding:
    last = points[-1]
    message = f"Nothing is learned yet at {curves.place(last)}: the loss is {trend.present(points):.2f}"
    if last.pair_accuracy is not None and abs(last.pair_accuracy - 0.5) < 0.1:
        message += f", and sentence pairs are at chance ({last.pair_accuracy:.0%} right)"
    message += (
        ". From scratch that is normal. If the run began from a checkpoint, that was not loaded, or its vocabulary is "
        "not the data's: a pretrained model starts below 4."
    )
    fix = "Train for some thousand steps; or check the checkpoint's path, and the vocabulary."
    return Finding("too-short", "info", message, fix, _step(curves, last))


def _overfitting(curves: Curves) -> Iterator[Finding]:
    """Report a validation loss that rises while the training loss falls, unless the accuracy holds."""
    validation = finite(curves.validation)
    if len(validation) < 2:
        return
    best = min(validation, key=lambda point: point.loss)
    last = validation[-1]
    since_best = [point for point in finite(curves.training) if point.position >= best.position]
    accuracy_holds = last.accuracy is not None and last.accuracy >= (best.accuracy or 0)
    has_risen = last.loss - best.loss > max(_OVERFITTING_RISE, 4 * trend.noise(validation))
    if has_risen and since_best and has_fallen(since_best) and not accuracy_holds:
        message = (
            f"The validation loss rose from {best.loss:.2f} at {curves.place(best)} to {last.loss:.2f}, while the "
            f"training loss fell to {trend.present(since_best):.2f}: the model is learning its data by heart."
        )
        fix = f"Use the checkpoint of {curves.place(best)}, or add data."
        yield Finding("overfitting", "warning", message, fix, _step(curves, last))
