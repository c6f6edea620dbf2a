"""Says whether another trainer's log shows that the model has learned.

It holds no baseline, so levels and changes stand in for one. The task's score outranks the validation loss, and that
outranks the training loss. The thresholds are guesses, tried by benchmarks/trainer_logs.py and in the tests.
"""

import math
import statistics

from maskwright.health.other_logs import trend
from maskwright.health.other_logs.curves import Curves, Point, finite

# Guessing from word frequencies gives 6 to 8 nats on natural text with the usual vocabularies, and 5 on a small corpus.
FREQUENCY_LOSS = 6.0
SMALL_CORPUS_FREQUENCY_LOSS = 5.0
# No text's word-frequency loss is below this many nats, or below this share of an untrained model's loss.
LOWEST_FREQUENCY_LOSS = 3.5
LOWEST_FREQUENCY_SHARE = 0.6
# A model that reads passes this accuracy, if its loss shows that it chooses among many words or classes.
READING_ACCURACY = 0.15
_MANY_CLASSES_LOSS = 1.5
# A score proves learning at one of these levels after that rise; or a high one, once the training loss has fallen so
# far. A fair one does not prove it, but lets the loss do so.
_LEVELS_AND_RISES = ((0.3, 0.1), (0.55, 0.03))
_HIGH_SCORE, _FITTED_SHARE = 0.7, 0.3
_FAIR_SCORE = 0.5
_VALIDATION_FALL = 0.02
# How near the loss is to ln(classes), and the accuracy to 1/classes, at chance.
_CHANCE_NATS, _CHANCE_RATIO = 0.03, 1.3


def doubt(curves: Curves) -> str | None:
    """Return what the log leaves unknown, or None if it shows that the model has learned."""
    main, validation, scores = finite(curves.main), finite(curves.validation), curves.scores
    if not main:
        return "Some logged losses would settle it."
    if curves.gradients and not finite(curves.gradients[-1:]):
        return "The last gradient is not finite; later steps would show whether it was only an overflow."
    if score_proves_learning(curves):
        return None
    if curves.validation and not finite(curves.validation[-1:]):
        return "The last validation loss is not finite, so it is unknown how the model does on other data."
    judged = validation if len(validation) > 1 else main
    if scores:
        now = trend.present(scores)
        has_many_classes = curves.is_masked_lm or trend.initial(main) > _MANY_CLASSES_LOSS
        fair = READING_ACCURACY if curves.accuracy is not None and has_many_classes else _FAIR_SCORE
        if now < fair or now < trend.initial(scores) or is_frozen(scores):
            return "The log does not show that this score beats guessing; a clear rise would, or the trivial answer's."
    if not _is_below_guessing(curves, judged):
        return "A loss that goes on falling, well below that of guessing (for a masked LM, 5 to 8), would settle it."
    if judged is validation:
        has_fallen = trend.has_fallen(validation, _VALIDATION_FALL)
    elif not trend.has_fallen(main):
        return "The log shows no clear fall of the loss; a longer part of it would settle it."
    else:
        has_fallen = not validation or validation[0].value < (trend.initial(main) + trend.present(main)) / 2
    return None if has_fallen else "The validation loss shows no clear fall; a rising held-out score would settle it."


def score_proves_learning(curves: Curves) -> bool:
    scores, main = curves.scores, finite(curves.main)
    if not scores or is_frozen(scores) or classes_at_chance(curves, main):
        return False
    now = trend.present(scores)
    rise = now - trend.initial(scores) - 2 * trend.noise(scores)
    is_high = now >= _HIGH_SCORE and trend.has_fallen(main, _FITTED_SHARE)
    return is_high or any(now >= level and rise >= least for level, least in _LEVELS_AND_RISES)


def is_frozen(scores: list[Point]) -> bool:
    """Say whether a score with room to rise is always the same, as it is when the model gives one answer to all."""
    values = [point.value for point in scores]
    return len(values) > 1 and max(values) - min(values) < 0.001 and values[0] < 0.99


def describe_score(curves: Curves, value: float) -> str:
    return f"{curves.score.name} {value:.2f}" if curves.score and curves.accuracy is None else f"accuracy {value:.0%}"


def classes_at_chance(curves: Curves, points: list[Point]) -> int | None:
    """Return the number of classes among which the model guesses, if the accuracy or a steady loss bears that out."""
    late = [point.value for point in points[len(points) // 2 :]]
    level = statistics.fmean(late)
    if curves.is_masked_lm or not 0.5 < level < SMALL_CORPUS_FREQUENCY_LOSS:
        return None
    classes = round(math.exp(level))
    if abs(level - math.log(classes)) > _CHANCE_NATS + 2 * trend.noise(points) / math.sqrt(len(late)):
        return None
    if curves.accuracy is not None:
        return classes if trend.present(curves.scores) * classes < _CHANCE_RATIO else None
    # From ln 4 on, a masked LM's loss may be there by coincidence, and from ln 6 on nearly every loss is near one.
    return classes if classes <= 5 and not trend.has_fallen(points, 0.2 if classes <= 3 else 0.05) else None


def _is_below_guessing(curves: Curves, points: list[Point]) -> bool:
    now = trend.present(points)
    first = trend.initial(finite(curves.main))
    if classes_at_chance(curves, points):
        return False
    if now < LOWEST_FREQUENCY_LOSS or (curves.accuracy or 0) >= READING_ACCURACY:
        return True
    began_trained = first < SMALL_CORPUS_FREQUENCY_LOSS
    keeps_falling = curves.is_old_enough and trend.slope(points, 0.5) == "falling"
    return now < SMALL_CORPUS_FREQUENCY_LOSS and (
        began_trained or keeps_falling or now < LOWEST_FREQUENCY_SHARE * first
    )
