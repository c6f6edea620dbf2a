"""Says whether another trainer's log shows that the model has learned.

It holds no baseline, so levels and changes stand in for one. The task's score outranks the validation loss, and that
outranks the training loss. The thresholds are guesses, tried by benchmarks/trainer_logs.py and in the tests.
"""

import math
import statistics

from maskwright.foreign.logs.curves import Curve, Curves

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
_LEVELS_AND_RISES = ((0.3, 0.1), (0.55, 0.03), (0.8, 0.01))
_HIGH_SCORE, _FITTED_SHARE = 0.7, 0.3
_FAIR_SCORE = 0.5
# Unlike an accuracy, an F1 or a ranking's score is fair at this level after this rise.
_MODEST_SCORE, _MODEST_RISE = 0.3, 0.05
# A score counts for so much more if it is known to be above chance.
_KNOWN_CHANCE_WEIGHT = 1.25
_VALIDATION_FALL = 0.02
# How near the loss is to ln(classes), and the accuracy to 1/classes, at chance.
_CHANCE_NATS, _CHANCE_RATIO = 0.03, 1.3


def doubt(curves: Curves) -> str | None:
    """Return what the log leaves unknown, or None if it shows that the model has learned."""
    loss, validation, scores = curves.main.finite, curves.validation.finite, curves.scores
    if not loss:
        return "Some logged losses would settle it."
    if curves.gradients and not math.isfinite(curves.gradients[-1].value):
        return "The last gradient is not finite; later steps would show whether it was only an overflow."
    if score_proves_learning(curves):
        return None
    if curves.validation and not math.isfinite(curves.validation[-1].value):
        return "The last validation loss is not finite, so it is unknown how the model does on other data."
    if scores and not _score_is_fair(curves):
        return "The log does not show that this score beats guessing; a clear rise would, or the trivial answer's."
    if not _is_below_guessing(curves, validation if len(validation) > 1 else loss):
        return "A loss that goes on falling, well below that of guessing (for a masked LM, 5 to 8), would settle it."
    if len(validation) < 2 and not loss.has_fallen():
        return "The log shows no clear fall of the loss; a longer part of it would settle it."
    has_followed = validation.has_fallen(_VALIDATION_FALL) if len(validation) > 1 else not validation_lags(curves)
    return None if has_followed else "The validation loss shows no clear fall; a rising held-out score would settle it."


def validation_lags(curves: Curves) -> bool:
    """Say whether there is a last validation loss, and it is nearer to the training loss's start than to its end."""
    loss = curves.main.finite
    return any(not value < (loss.initial + loss.present) / 2 for value in curves.validation.values[-1:])


def score_proves_learning(curves: Curves) -> bool:
    loss = curves.main.finite
    if not curves.scores or is_frozen(curves) or classes_at_chance(curves, loss):
        return False
    now, rise = _level_and_rise(curves)
    is_high = now >= _HIGH_SCORE and loss.has_fallen(_FITTED_SHARE)
    return is_high or any(now >= level and rise >= least for level, least in _LEVELS_AND_RISES)


def _score_is_fair(curves: Curves) -> bool:
    now, rise = _level_and_rise(curves)
    if curves.score.is_accuracy:
        has_many_classes = curves.is_masked_lm or curves.main.finite.initial > _MANY_CLASSES_LOSS
        fair = READING_ACCURACY if has_many_classes else _FAIR_SCORE
    else:
        fair = _MODEST_SCORE if rise >= _MODEST_RISE else _FAIR_SCORE
    return now >= fair and curves.scores.present >= curves.scores.initial and not is_frozen(curves)


def _level_and_rise(curves: Curves) -> tuple[float, float]:
    scores = curves.scores
    weight = 1 if curves.score.chance is None else _KNOWN_CHANCE_WEIGHT
    return weight * scores.present, scores.present - scores.initial - 2 * scores.noise


def is_frozen(curves: Curves) -> bool:
    """Say whether a score with room to rise stays the same, as it does when the model gives one answer to all.

    The model may take the first quarter of the run to find that answer. If the loss falls on after that, it has rather
    learned all that a small test can show.
    """
    start = curves.scores[-1].position / 4
    late, losses = (part.ending(lambda point: point.position > start) for part in (curves.scores, curves.main.finite))
    has_settled = len(late) > 2 and losses and not losses.has_fallen(_FITTED_SHARE)
    values = (late if has_settled else curves.scores).values
    return len(values) > 1 and max(values) - min(values) < 0.001 and values[0] < 0.99


def classes_at_chance(curves: Curves, loss: Curve) -> int | None:
    """Return the number of classes among which the model guesses, if the accuracy or a steady loss bears that out."""
    late = loss.values[len(loss) // 2 :]
    level = statistics.fmean(late)
    if curves.is_masked_lm or not 0.5 < level < SMALL_CORPUS_FREQUENCY_LOSS:
        return None
    classes = round(math.exp(level))
    if abs(level - math.log(classes)) > _CHANCE_NATS + 2 * loss.noise / math.sqrt(len(late)):
        return None
    if curves.score.is_accuracy:
        return classes if curves.scores.present * classes < _CHANCE_RATIO else None
    # From ln 4 on, a masked LM's loss may be there by coincidence, and from ln 6 on nearly every loss is near one.
    return classes if classes <= 5 and not loss.has_fallen(0.2 if classes <= 3 else 0.05) else None


def _is_below_guessing(curves: Curves, loss: Curve) -> bool:
    now, first = loss.present, curves.main.finite.initial
    if classes_at_chance(curves, loss):
        return False
    if now < LOWEST_FREQUENCY_LOSS or (curves.accuracy or 0) >= READING_ACCURACY:
        return True
    began_trained = first < SMALL_CORPUS_FREQUENCY_LOSS
    keeps_falling = curves.is_old_enough and loss.slope() == "falling"
    has_far_fallen = now < LOWEST_FREQUENCY_SHARE * first
    return now < SMALL_CORPUS_FREQUENCY_LOSS and (began_trained or keeps_falling or has_far_fallen)
