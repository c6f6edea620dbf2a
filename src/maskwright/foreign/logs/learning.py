"""Finds what is wrong with another trainer's learning: a breakdown, a collapse, overfitting or a plateau."""

import math

from maskwright.foreign.logs import evidence
from maskwright.foreign.logs.curves import Curve, Curves
from maskwright.foreign.logs.evidence import FREQUENCY_LOSS, LOWEST_FREQUENCY_LOSS, LOWEST_FREQUENCY_SHARE
from maskwright.foreign.logs.messages import OVERFLOW_FIX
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
_GO_BACK = "Go back to a checkpoint before that, with a lower learning rate and gradient clipping."


def findings(curves: Curves) -> list[Finding | None]:
    """Return the first fault that holds, and a lack of warm-up that may be its cause."""
    loss = curves.main.finite
    if (fault := _breakdown(curves)) or not loss or (fault := _collapse(curves, loss) or _decline(curves, loss)):
        return [fault]
    fault = _plateau(curves, loss) or _too_short(curves, loss)
    is_stuck = fault and curves.is_old_enough and _guesses_words(curves, loss)
    is_at_risk = curves.trainer.name == "XLM" and loss.present > FREQUENCY_LOSS  # its default has none
    if not ((is_stuck or is_at_risk) and _lacks_warmup(curves)):
        return [fault]
    message = (
        f"The learning rate is at its peak of {max(curves.rates.finite.values):.2g} from the start of the log, with no "
        "sign of a warm-up. Without one, a post-norm model often stays at the word-frequency loss for good."
    )
    return [fault, Finding("no-warmup", "warning", message, f"Restart with {curves.trainer.warmup}")]


def _breakdown(curves: Curves) -> Finding | None:
    """Report a log that ends in losses or gradients that are 0 or not finite, or in a loss scale that only falls."""
    main, norms, scales = curves.main, dict(curves.gradients), curves.last_scales
    lost_losses = main.ending(lambda point: not math.isfinite(point.value))
    overflows = curves.gradients.ending(lambda point: not math.isfinite(point.value))
    zeros = main.ending(lambda point: point.value == 0 and not norms.get(point.position, 0) > 0)
    is_sudden = zeros and (zeros == main or main[-len(zeros) - 1].value > _TINY_LOSS)
    # Under fp16 a few gradients overflow, and their steps are skipped, while the loss scale finds its level.
    is_settling = len(set(scales)) > 1 and scales[-1] > 1 and len(main) < 2
    has_shrunk = scales and max(scales) >= 2**_HALVINGS * scales[-1] > 0
    # A gradient that always was 0 may just not be measured, as in Megatron without clipping.
    flat = curves.gradients.ending(lambda point: point.value == 0)

    def since(stretch: Curve, what: str, code: str = "non-finite", fix: str = OVERFLOW_FIX) -> Finding:
        message = f"{what} from {curves.place(stretch[0])} on: the model no longer learns."
        return Finding(code, "error" if code == "non-finite" else "warning", message, fix, curves.step(stretch[0]))

    if lost_losses:
        return since(lost_losses, "The loss is not finite")
    if overflows and (zeros or scales[-1:] == [1] or (len(overflows) >= _IN_A_ROW and not is_settling)):
        return since(overflows, "The gradient is not finite, whatever the loss says,")
    if is_sudden and zeros[-1].position not in norms:
        return since(zeros, "The loss is exactly 0, which is how the Transformers Trainer logs NaN,")
    if is_sudden and len(zeros) >= min(_IN_A_ROW, len(main)):
        fix = "Check that each batch has something to learn: targets not ignored, several classes, or negatives."
        return since(zeros, "The loss and the gradient are exactly 0", "zero-loss", fix)
    if has_shrunk and (len(curves.training.finite) > 1 or scales[-1] <= 1):
        message = f"The loss scale has fallen from {max(scales):,.10g} to {scales[-1]:,.10g}: every step overflows."
        return Finding("non-finite", "error", message, OVERFLOW_FIX, curves.last_step or None)
    if _IN_A_ROW <= len(flat) < len(curves.gradients.finite) and main.finite and main.finite.present > _TINY_LOSS:
        return since(flat, "The gradient is exactly 0", "plateau")
    return None


def _score_drop(curves: Curves) -> float:
    """Return how far the score is below its best, beyond noise. A training batch's accuracy is too noisy to say."""
    if not curves.scores or (curves.score.is_accuracy and not curves.score.is_validation):
        return 0
    return max(curves.scores.levels) - curves.scores.levels[-1] - 3 * curves.scores.noise


def _score_change(curves: Curves) -> str:
    best = curves.scores.values.index(max(curves.scores.values))
    return f"the score went from {curves.describe_score(best)} to {curves.describe_score().split()[-1]}"


def _collapse(curves: Curves, loss: Curve) -> Finding | None:
    best, now, scores = min(loss.levels), loss.levels[-1], curves.scores
    if scores and scores[-1].position >= loss[-1].position and _score_drop(curves) < _SCORE_DROP:
        # The score outranks a loss that may be a sum over batches which grow, as spaCy's is.
        has_risen = scores[-1].value > scores[0].value + _POOR_RISE and not curves.score.is_accuracy
        if loss.levels[0] > _IMPOSSIBLE_LOSS or has_risen or not evidence.doubt(curves):
            return None
    # Any other high loss that has fallen may be a sum over batches, or a squared error.
    is_too_high = now > _IMPOSSIBLE_LOSS and (curves.is_masked_lm or not loss.has_fallen())
    if now - best > max(_COLLAPSE_RISE, _COLLAPSE_RISE_SHARE * best, 3 * Curve(loss[: len(loss) // 2]).noise):
        score = f"; {_score_change(curves)}" if len(scores) > 1 else ""
        sign = f"was down at {best:.2f}, and is {loss.present:.2f} at {curves.place(loss[-1])}{score}"
    elif is_too_high and len(loss) >= _IN_A_ROW and loss.slope() == "flat":
        sign = f"stays at {now:.4g}, far worse than guessing at random"
    else:
        return None
    return Finding("collapse", "error", f"The loss {sign}: the run has diverged.", _GO_BACK, curves.step(loss[-1]))


def _decline(curves: Curves, loss: Curve) -> Finding | None:
    """Report held-out results that get worse: as overfitting if the training loss has fallen meanwhile."""
    validation, drop = curves.validation.finite, _score_drop(curves)
    best = min(validation, key=lambda point: point.value, default=None)
    has_risen = best and validation[-1].value - best.value > max(_OVERFITTING_RISE, 4 * validation.noise)
    if best and has_risen and (drop > _SCORE_DIP or not evidence.score_proves_learning(curves)):
        change = f"the validation loss rose from {best.value:.2f} to {validation[-1].value:.2f}"
    elif drop > _SCORE_DROP:
        best, change = max(curves.scores, key=lambda point: point.value), _score_change(curves)
    else:
        return None
    since = Curve(point for point in curves.training.finite if point.position >= best.position)
    message, step = f"Since {curves.place(best)}, {change}", curves.step(loss[-1])
    if since and since.has_fallen():
        message += f", while the training loss fell to {since.present:.2f}: the model learns its data by heart."
        fix = f"Use the checkpoint of {curves.place(best)}, or add data."
        return Finding("overfitting", "warning", message, fix, step)
    return Finding("collapse", "warning", f"{message}.", _GO_BACK, step) if drop > 2 * _SCORE_DROP else None


def _plateau(curves: Curves, loss: Curve) -> Finding | None:
    """Report a run that has had its chance, and whose most telling curve has gone nowhere."""
    step = curves.step(loss[-1])
    is_too_early = curves.is_warming_up and (step or 0) < _STEPS_IN_WARMUP
    if is_too_early or evidence.score_proves_learning(curves) or not (sign := _sign_of_standstill(curves, loss)):
        return None
    has_gap = curves.training and (not curves.validation or evidence.validation_lags(curves))
    if has_gap and loss.has_fallen(0.5) and not _may_guess_words(loss):
        message = f"The training loss fell to {loss.present:.2f}, but {sign}."
        return Finding("overfitting", "warning", message, "Check the held-out labels and metric, or add data.", step)
    cause, remedy = _suspect(curves, loss)
    message = f"At {curves.place(loss[-1])} {sign}, so the model is probably not learning. Likeliest cause: {cause}."
    fix = f"{remedy}; or let `maskwright migrate -- OLD COMMAND` give a command that reports a plateau within minutes."
    return Finding("plateau", "warning", message, fix, step)


def _sign_of_standstill(curves: Curves, loss: Curve) -> str | None:
    validation, scores, now = curves.validation.finite, curves.scores, loss.present
    is_falling = loss.slope() == "falling"
    still_improves = len(validation) > 1 and validation.slope() == "falling"
    if curves.is_old_enough and not still_improves:
        classes = evidence.classes_at_chance(curves, loss)
        is_telling = len(loss) >= 2 * _IN_A_ROW and (curves.score.is_accuracy or now < math.log(3.5))
        if classes and (_has_long_been_flat(loss) or (is_telling and not is_falling)):
            return f"the loss stays about {math.log(classes):.2f}, that of guessing among {classes} classes"
        if _guesses_words(curves, loss):
            return f"the loss is {now:.2f} and not falling. That is about the loss of guessing words without context"
    rates = curves.rates.finite.values
    is_spent = curves.is_finished or (rates and rates[-1] < _SPENT_LR_SHARE * max(rates))
    if _spans_the_run(curves, scores, 1 / 2) and (is_spent or not still_improves):
        # A language model's accuracy stays low for a long time while its loss falls.
        is_early = curves.score.is_accuracy and _may_guess_words(loss) and is_falling
        is_poor = scores.present < min(_POOR_SCORE, scores.initial + _POOR_RISE)
        if (is_poor or evidence.is_frozen(curves)) and not is_early and evidence.doubt(curves):
            return f"the score stays at {curves.describe_score()}"
    # Without steps or epochs, a flat stretch may as well be from the end of a good run.
    is_placed = curves.unit != "record"
    if _spans_the_run(curves, validation, 1 / 3) and validation.is_still and (is_placed or _may_guess_words(loss)):
        return f"the validation loss has never moved from {validation[-1].value:.2f}"
    if _spans_the_run(curves, loss, 1 / 10) and loss.is_still and is_placed and evidence.doubt(curves):
        return f"the loss has never moved from {now:.2f}"
    return None


def _spans_the_run(curves: Curves, curve: Curve, share: float) -> bool:
    """Say whether a curve is long enough to judge, and begins within this share of the run."""
    is_long = len(curve) >= _IN_A_ROW and (curves.is_old_enough or curves.unit != "step")
    return is_long and curve[0].position <= share * curve[-1].position


def _has_long_been_flat(loss: Curve) -> bool:
    return loss[0].position <= loss[-1].position / 4 and loss.slope(0.25) == "flat"


def _may_guess_words(loss: Curve) -> bool:
    return LOWEST_FREQUENCY_LOSS <= loss.present < _IMPOSSIBLE_LOSS


def _guesses_words(curves: Curves, loss: Curve) -> bool:
    """Say whether the loss has settled where a language model that only guesses would be."""
    now, slope, accuracy = loss.present, loss.slope(), curves.accuracy
    if slope == "falling" or not _may_guess_words(loss) or (accuracy or 0) >= evidence.READING_ACCURACY:
        return False
    if now > FREQUENCY_LOSS or (accuracy is not None and accuracy < _GUESSING_ACCURACY):
        return slope == "flat" or (curves.step(loss[-1]) or 0) >= _STEPS_FOR_LEVEL
    # With a small vocabulary the level says less than the shape: at most a quick fall at the start, and then nothing.
    shows_the_start = curves.unit != "record" or now > evidence.SMALL_CORPUS_FREQUENCY_LOSS or loss.has_fallen()
    return _has_long_been_flat(loss) and shows_the_start and now > LOWEST_FREQUENCY_SHARE * loss.initial


def _suspect(curves: Curves, loss: Curve) -> tuple[str, str]:
    """Return the likeliest cause of a plateau that the log supports, and its remedy."""
    peak, warmup = max(curves.rates.finite.values, default=0), curves.trainer.warmup
    if peak > _HIGH_LR:
        return f"a high learning rate ({peak:.2g})", f"Restart at a learning rate of {peak / 10:.1g}, with {warmup}"
    if 0 < peak < _LOW_LR:
        return f"a low learning rate ({peak:.2g})", "Restart at a learning rate of about 1e-4"
    if not _guesses_words(curves, loss) or loss.present > _UNIFORM_LOSS:
        remedy = "Check that the optimizer steps and that the labels fit their texts, and try another learning rate"
        return "weights that hardly change, wrong labels, or an unsuitable learning rate", remedy
    if _lacks_warmup(curves):
        return "no warm-up", f"Restart with {warmup}"
    if not peak:
        return "no warm-up, or a small batch (no rate is logged)", f"Restart with {warmup} and a larger batch"
    return "too high a learning rate for the batch size", "Restart with a third of the rate, and a larger batch"


def _lacks_warmup(curves: Curves) -> bool:
    """Say whether the learning rate is constant, or the log shows the run's start and the rate at its peak there."""
    rates = Curve(point for point in curves.rates.finite if point.value)
    if len(rates) < 2:
        return False
    shows_the_start = rates[0].position <= rates[-1].position / 10
    peak = max(rates.values)
    return math.isclose(min(rates.values), peak) or (shows_the_start and rates[0].value == peak)


def _too_short(curves: Curves, loss: Curve) -> Finding | None:
    if curves.is_old_enough or curves.unit != "step" or loss.present <= FREQUENCY_LOSS or loss.has_fallen():
        return None
    message = (
        f"Nothing is learned yet at {curves.place(loss[-1])}: the loss is {loss.present:.2f}. From scratch that is "
        "normal. If the run began from a checkpoint, that was not loaded, or its vocabulary is not the data's."
    )
    fix = "Train for some thousand steps; or check the checkpoint's path, and the vocabulary."
    return Finding("too-short", "info", message, fix, curves.step(loss[-1]))
