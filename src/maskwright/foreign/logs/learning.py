"""Finds what is wrong with another trainer's learning: a breakdown, a collapse, overfitting or a plateau."""

import math
from itertools import takewhile

from maskwright.foreign.logs import evidence, trend
from maskwright.foreign.logs.assembly import Curves, Point, finite
from maskwright.foreign.logs.evidence import FREQUENCY_LOSS, LOWEST_FREQUENCY_LOSS
from maskwright.telemetry.events import Finding

# Guessing evenly gives 9 nats with 8,000 pieces, and 15 with more pieces than any vocabulary has.
_UNIFORM_LOSS = 9.0
_IMPOSSIBLE_LOSS = 15.0
# The others are guesses. Always answering the commonest word is right less often than this.
_GUESSING_ACCURACY = 0.1
_POOR_SCORE, _POOR_RISE = 0.2, 0.05
# How long a run must be to be judged by its level alone; and while it still warms up.
_STEPS_FOR_LEVEL = 2000
_STEPS_IN_WARMUP = 5000
_COLLAPSE_RISE, _COLLAPSE_RISE_SHARE = 1.0, 0.3
_OVERFITTING_RISE = 0.15
# A score has dropped by the first, or by the second if the validation loss has risen too.
_SCORE_DROP, _SCORE_DIP = 0.05, 0.02
_HALVINGS = 6
# A loss below this may have been rounded to 0, and so may its gradient.
_TINY_LOSS = 0.05
# Fewer points in a row may be chance.
_IN_A_ROW = 3
_HIGH_LR = 1e-3
_LOW_LR = 1e-6
# A run whose rate has decayed to this share of its peak is as good as over.
_SPENT_LR_SHARE = 0.1

_GO_BACK = "Go back to a checkpoint before that, with a lower learning rate"


def findings(curves: Curves) -> list[Finding]:
    """Return the first fault that holds, and a lack of warm-up that may be its cause."""
    points = finite(curves.main)
    fault = _breakdown(curves) or _scale_collapse(curves) or _no_gradient(curves, points)
    if fault or not points or (fault := _collapse(curves, points) or _decline(curves, points)):
        return [fault] if fault else []
    fault = _plateau(curves, points) or _too_short(curves, points)
    found = [fault] if fault else []
    is_stuck = fault and curves.is_old_enough and _guesses_words(curves, points)
    is_at_risk = curves.trainer.name == "XLM" and trend.present(points) > FREQUENCY_LOSS  # its default has none
    if (is_stuck or is_at_risk) and (sign := _lack_of_warmup(curves)):
        message = f"{sign} Without one, a post-norm model often stays at the word-frequency loss for good."
        found.append(Finding("no-warmup", "warning", message, f"Restart with {curves.trainer.warmup}"))
    return found


def is_warming_up(curves: Curves) -> bool:
    return len(curves.rates) > 1 and curves.rates[-1].value > curves.rates[-2].value


def _step(curves: Curves, point: Point) -> int | None:
    return int(point.position) if curves.unit == "step" else None


def _may_guess_words(points: list[Point]) -> bool:
    return LOWEST_FREQUENCY_LOSS <= trend.present(points) < _IMPOSSIBLE_LOSS


def _breakdown(curves: Curves) -> Finding | None:
    """Report a log that ends in losses or gradients that are not finite, or in losses of 0."""
    points, norms = curves.main, dict(curves.gradients)
    losses = list(takewhile(lambda point: not math.isfinite(point.value), reversed(points)))
    gradients = list(takewhile(lambda point: not math.isfinite(point.value), reversed(curves.gradients)))
    zeros = list(takewhile(lambda point: point.value == 0 and not norms.get(point.position, 0) > 0, reversed(points)))
    is_sudden = bool(zeros) and (len(zeros) == len(points) or points[-len(zeros) - 1].value > _TINY_LOSS)
    # Under fp16 a few gradients overflow, and their steps are skipped, while the loss scale finds its level.
    scales = curves.last_scales
    is_settling = len(set(scales)) > 1 and scales[-1] > 1 and len(points) < 2
    if losses:
        first, what = losses[-1], "The loss is not finite"
    elif gradients and (zeros or scales[-1:] == [1] or (len(gradients) >= _IN_A_ROW and not is_settling)):
        first, what = gradients[-1], "The gradient is not finite, whatever the loss says,"
    elif is_sudden and zeros[0].position not in norms:
        first, what = zeros[-1], "The loss is exactly 0, which is how the Transformers Trainer logs NaN,"
    elif is_sudden and len(zeros) >= min(_IN_A_ROW, len(points)):
        message = (
            f"The loss and the gradient are exactly 0 from {curves.place(zeros[-1])} on: there is nothing to learn."
        )
        fix = "Check that each batch has targets that are not ignored, more than one class, or negatives to rank."
        return Finding("zero-loss", "warning", message, fix, _step(curves, zeros[-1]))
    else:
        return None
    message = f"{what} from {curves.place(first)} on: the model no longer learns."
    return Finding("non-finite", "error", message, f"{_GO_BACK}, and bf16 in place of fp16.", _step(curves, first))


def _scale_collapse(curves: Curves) -> Finding | None:
    """Report an fp16 loss scale that only falls. At the start of a run that is normal, until it reaches 1."""
    scales = curves.last_scales
    has_trained = len(finite(curves.training)) > 1
    if not (scales and max(scales) >= 2**_HALVINGS * scales[-1] > 0 and (has_trained or scales[-1] <= 1)):
        return None
    message = (
        f"The loss scale has fallen from {max(scales):,.10g} to {scales[-1]:,.10g}, and no step follows: every "
        "gradient overflows, so every step is skipped."
    )
    return Finding("non-finite", "error", message, f"{_GO_BACK}, and bf16 in place of fp16.", curves.last_step or None)


def _no_gradient(curves: Curves, points: list[Point]) -> Finding | None:
    """Report a gradient that has become 0. One that always was may just not be measured, as in Megatron unclipped."""
    zeros = list(takewhile(lambda point: point.value == 0, reversed(curves.gradients)))
    if not (_IN_A_ROW <= len(zeros) < len(finite(curves.gradients)) and points and trend.present(points) > _TINY_LOSS):
        return None
    message = f"The gradient is exactly 0 from {curves.place(zeros[-1])} on: the model no longer learns."
    return Finding("plateau", "warning", message, f"{_GO_BACK}, and bf16 in place of fp16.", _step(curves, zeros[-1]))


def _score_drop(curves: Curves) -> float:
    """Return how far the score is below its best, beyond noise. A training batch's accuracy is too noisy to say."""
    if not curves.scores or (curves.score and curves.score.is_accuracy and not curves.score.is_validation):
        return 0
    levels = trend.levels(curves.scores)
    return max(levels) - levels[-1] - 3 * trend.noise(curves.scores)


def _collapse(curves: Curves, points: list[Point]) -> Finding | None:
    levels = trend.levels(points)
    best, now = min(levels), levels[-1]
    if curves.scores and curves.scores[-1].position >= points[-1].position and _score_drop(curves) < _SCORE_DROP:
        # The score outranks a loss that may be a sum over batches which grow, as spaCy's is.
        has_risen = curves.scores[-1].value > curves.scores[0].value + _POOR_RISE
        if levels[0] > _IMPOSSIBLE_LOSS or (has_risen and curves.accuracy is None) or not evidence.doubt(curves):
            return None
    where = curves.place(points[-1])
    # Any other high loss that has fallen may be a sum over batches, or a squared error.
    is_too_high = now > _IMPOSSIBLE_LOSS and (curves.is_masked_lm or not trend.has_fallen(points))
    if now - best > max(_COLLAPSE_RISE, _COLLAPSE_RISE_SHARE * best, 3 * trend.noise(points[: len(points) // 2])):
        message = f"The loss was down at {best:.2f}, and is {trend.present(points):.2f} at {where}"
        message += f"; {_score_change(curves)}" if len(curves.scores) > 1 else ""
        message += ": the run has diverged."
    elif is_too_high and len(points) >= _IN_A_ROW and trend.slope(points, 0.5) == "flat":
        message = f"The loss is {now:.4g} at {where}, far worse than guessing at random, and is not falling."
    else:
        return None
    return Finding("collapse", "error", message, f"{_GO_BACK} and gradient clipping.", _step(curves, points[-1]))


def _score_change(curves: Curves) -> str:
    values = [point.value for point in curves.scores]
    best, last = (evidence.describe_score(curves, index) for index in (values.index(max(values)), -1))
    return f"the score went from {best} to {last.split()[-1]}"


def _decline(curves: Curves, points: list[Point]) -> Finding | None:
    """Report held-out results that get worse: as overfitting if the training loss has fallen meanwhile."""
    validation, drop = finite(curves.validation), _score_drop(curves)
    best = min(validation, key=lambda point: point.value, default=None)
    has_risen = best and validation[-1].value - best.value > max(_OVERFITTING_RISE, 4 * trend.noise(validation))
    if best and has_risen and (drop > _SCORE_DIP or not evidence.score_proves_learning(curves)):
        change = f"the validation loss rose from {best.value:.2f} to {validation[-1].value:.2f}"
    elif drop > _SCORE_DROP:
        best, change = max(curves.scores, key=lambda point: point.value), _score_change(curves)
    else:
        return None
    since = [point for point in finite(curves.training) if point.position >= best.position]
    message, step = f"Since {curves.place(best)}, {change}", _step(curves, points[-1])
    if since and trend.has_fallen(since):
        message += f", while the training loss fell to {trend.present(since):.2f}: the model learns its data by heart."
        return Finding(
            "overfitting", "warning", message, f"Use the checkpoint of {curves.place(best)}, or add data.", step
        )
    return Finding("collapse", "warning", f"{message}.", f"{_GO_BACK}.", step) if drop > 2 * _SCORE_DROP else None


def _plateau(curves: Curves, points: list[Point]) -> Finding | None:
    """Report a run that has had its chance, and whose most telling curve has gone nowhere."""
    if is_warming_up(curves) and (curves.unit != "step" or points[-1].position < _STEPS_IN_WARMUP):
        return None
    sign = None if evidence.score_proves_learning(curves) else _sign_of_standstill(curves, points)
    if not sign:
        return None
    step = _step(curves, points[-1])
    has_gap = curves.training and not evidence.validation_keeps_up(curves)
    if has_gap and trend.has_fallen(points, 0.5) and not _may_guess_words(points):
        message = f"The training loss fell to {trend.present(points):.2f}, but {sign}."
        return Finding(
            "overfitting", "warning", message, "Check the held-out labels and the metric; or add data.", step
        )
    cause, remedy = _suspect(curves, points)
    message = f"At {curves.place(points[-1])} {sign}, so the model is probably not learning. Likeliest cause: {cause}."
    fix = f"{remedy}; or let `maskwright migrate -- OLD COMMAND` give a command that reports a plateau within minutes."
    return Finding("plateau", "warning", message, fix, step)


def _sign_of_standstill(curves: Curves, points: list[Point]) -> str | None:
    validation, scores, now = finite(curves.validation), curves.scores, trend.present(points)
    # Without steps or epochs, a flat stretch may as well be from the end of a good run.
    is_placed = curves.unit != "record"
    still_improves = len(validation) > 1 and trend.slope(validation, 0.5) == "falling"
    if curves.is_old_enough and not still_improves:
        classes = evidence.classes_at_chance(curves, points)
        is_telling = len(points) >= 2 * _IN_A_ROW and (curves.accuracy is not None or now < math.log(3.5))
        if classes and (_has_long_been_flat(points) or (is_telling and trend.slope(points, 0.5) != "falling")):
            return f"the loss stays about {math.log(classes):.2f}, that of guessing among {classes} classes"
        if _guesses_words(curves, points):
            return f"the loss is {now:.2f} and not falling. That is about the loss of guessing words without context"
    rates = [point.value for point in finite(curves.rates)]
    is_spent = curves.is_finished or (rates and rates[-1] < _SPENT_LR_SHARE * max(rates))
    if _spans_the_run(curves, scores, 1 / 2) and (is_spent or not still_improves):
        # A language model's accuracy stays low for a long time while its loss falls.
        is_early = curves.accuracy is not None and _may_guess_words(points) and trend.slope(points, 0.5) == "falling"
        is_poor = trend.present(scores) < min(_POOR_SCORE, trend.initial(scores) + _POOR_RISE)
        if (is_poor or evidence.is_frozen(curves)) and not is_early and evidence.doubt(curves):
            return f"the score stays at {evidence.describe_score(curves)}"
    if (
        _spans_the_run(curves, validation, 1 / 3)
        and trend.is_still(validation)
        and (is_placed or _may_guess_words(points))
    ):
        return f"the validation loss has never moved from {validation[-1].value:.2f}"
    if _spans_the_run(curves, points, 1 / 10) and trend.is_still(points) and is_placed and evidence.doubt(curves):
        return f"the loss has never moved from {now:.2f}"
    return None


def _spans_the_run(curves: Curves, points: list[Point], share: float) -> bool:
    """Say whether a curve is long enough to judge, and begins within this share of the run."""
    is_long = len(points) >= _IN_A_ROW and (curves.is_old_enough or curves.unit != "step")
    return is_long and points[0].position <= share * points[-1].position


def _has_long_been_flat(points: list[Point]) -> bool:
    return points[0].position <= points[-1].position / 4 and trend.slope(points, 0.25) == "flat"


def _guesses_words(curves: Curves, points: list[Point]) -> bool:
    """Say whether the loss has settled where a language model that only guesses would be."""
    now, slope, accuracy = trend.present(points), trend.slope(points, 0.5), curves.accuracy
    if slope == "falling" or not _may_guess_words(points) or (accuracy or 0) >= evidence.READING_ACCURACY:
        return False
    if now > FREQUENCY_LOSS or (accuracy is not None and accuracy < _GUESSING_ACCURACY):
        return slope == "flat" or (curves.unit == "step" and points[-1].position >= _STEPS_FOR_LEVEL)
    # With a small vocabulary the level says less than the shape: at most a quick fall at the start, and then nothing.
    shows_the_start = curves.unit != "record" or now > evidence.SMALL_CORPUS_FREQUENCY_LOSS or trend.has_fallen(points)
    return (
        _has_long_been_flat(points)
        and shows_the_start
        and now > evidence.LOWEST_FREQUENCY_SHARE * trend.initial(points)
    )


def _suspect(curves: Curves, points: list[Point]) -> tuple[str, str]:
    """Return the likeliest cause of a plateau that the log supports, and its remedy."""
    peak = max((point.value for point in finite(curves.rates)), default=0)
    warmup = curves.trainer.warmup
    if peak > _HIGH_LR:
        return f"a high learning rate ({peak:.2g})", f"Restart at a learning rate of {peak / 10:.1g}, with {warmup}"
    if 0 < peak < _LOW_LR:
        return f"a low learning rate ({peak:.2g})", "Restart at a learning rate of about 1e-4"
    if not _guesses_words(curves, points) or trend.present(points) > _UNIFORM_LOSS:
        cause = "weights that hardly change, wrong labels, or an unsuitable learning rate"
        return (
            cause,
            "Check that the optimizer steps and that the labels fit their texts, and try another learning rate",
        )
    if _lack_of_warmup(curves):
        return "no warm-up", f"Restart with {warmup}"
    if not peak:
        return "no warm-up, or a small batch (no rate is logged)", f"Restart with {warmup} and a larger batch"
    return "too high a learning rate for the batch size", "Restart with a third of the rate, and a larger batch"


def _lack_of_warmup(curves: Curves) -> str | None:
    """Return the evidence that the run had no warm-up, if there is any."""
    points = [point for point in curves.rates if point.value]
    if len(points) < 2:
        return None
    rates = [point.value for point in points]
    if math.isclose(min(rates), max(rates)):
        return f"The learning rate is {rates[0]:.2g} throughout the log, with no sign of a warm-up."
    shows_the_start = points[0].position <= points[-1].position / 10
    if shows_the_start and rates[0] == max(rates):
        return f"The learning rate starts at its peak of {rates[0]:.2g}, with no sign of a warm-up."
    return None


def _too_short(curves: Curves, points: list[Point]) -> Finding | None:
    now = trend.present(points)
    if curves.is_old_enough or curves.unit != "step" or now <= FREQUENCY_LOSS or trend.has_fallen(points):
        return None
    message = (
        f"Nothing is learned yet at {curves.place(points[-1])}: the loss is {now:.2f}. From scratch that is normal. If "
        "the run began from a checkpoint, that was not loaded, or its vocabulary is not the data's."
    )
    fix = "Train for some thousand steps; or check the checkpoint's path, and the vocabulary."
    return Finding("too-short", "info", message, fix, _step(curves, points[-1]))
