"""Turns a log's records into a training curve and a validation curve, in nats and in order."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby, pairwise
from typing import Literal

from maskwright.health.other_logs.names import Figure, Kind, Trainer
from maskwright.health.other_logs.records import Record

Unit = Literal["step", "epoch", "record"]

# Guesses. A log that goes back more often than this is out of order, rather than restarted.
_MAX_RESTART_SHARE = 0.2
# Rounded epochs can place records only if this share of them differ.
_MIN_DISTINCT_EPOCH_SHARE = 0.8
_LARGEST_POSITION = 1e12
# Larger losses are cut to this, so that their squares stay finite.
_LARGEST_LOSS = 1e30


@dataclass(frozen=True, slots=True)
class Point:
    """A loss, and what was logged with it. None is a figure that was not logged; NaN is one that was logged as NaN."""

    position: float
    loss: float
    epoch: float | None = None
    lr: float | None = None
    grad_norm: float | None = None
    accuracy: float | None = None
    pair_accuracy: float | None = None


@dataclass(frozen=True)
class Curves:
    """What a log says about learning. Positions count `unit`s."""

    trainer: Trainer
    unit: Unit
    training: list[Point]
    validation: list[Point]
    # The names that the losses were read from.
    losses: list[Figure]
    # The furthest step that is mentioned, or 0.
    last_step: int
    # The loss scales since the last finite training loss.
    last_scales: list[float]
    # Whether the log says that its budget is spent; None if it says nothing of that.
    is_finished: bool | None

    @property
    def main(self) -> list[Point]:
        """The training curve or, without one, the validation curve."""
        return self.training or self.validation

    def place(self, point: Point) -> str:
        """Return where a point is, as `step 1,200`."""
        return f"{self.unit} {point.position:,.10g}"


def from_records(records: Sequence[Record], trainer: Trainer) -> Curves:
    """Choose the best names for the step and the losses, and follow them through the records."""
    records = [_without_run_mean(record) for record in records]
    training_losses = _best_losses(records, is_validation=False)
    validation_losses = _best_losses(records, is_validation=True)
    counter = _step_counter(records, training_losses or validation_losses)
    training, validation = _points(records, counter, training_losses, validation_losses, trainer)
    unit: Unit = "step"
    if not counter:
        unit, training, validation = _by_epoch_if_possible(training, validation)
    elif _restarts_each_epoch(training):
        training, validation = _counted_through(training, validation)
    training = _in_order(training)
    validation = _in_order(validation) if unit != "record" and (counter or not training) else validation
    last_step = _last_step(records, counter, training or validation)
    return Curves(
        trainer=trainer,
        unit=unit,
        training=training,
        validation=validation,
        losses=sorted({*training_losses, *validation_losses}),
        last_step=last_step,
        last_scales=_last_scales(records, training_losses),
        is_finished=_is_finished(records, last_step),
    )


def _value(record: Record, kind: Kind, is_validation: bool | None = None) -> float | None:
    """Return the mean of the record's best-named figures of a kind, such as one accuracy for each language."""
    found = [
        figure for figure in record.figures if figure.kind == kind and is_validation in (None, figure.is_validation)
    ]
    if not found:
        return None
    best = min(figure.rank for figure in found)
    return _mean([record.figures[figure] for figure in found if figure.rank == best])


def _mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)  # unlike fmean, this gives NaN for inf - inf


def _without_run_mean(record: Record) -> Record:
    """Return the record without the `train_loss` of the Trainer's closing summary, which is the whole run's mean."""
    if _value(record, "runtime", is_validation=False) is None:
        return record
    kept = {figure: value for figure, value in record.figures.items() if not figure.name.endswith("train_loss")}
    return Record(kept, record.end)


def _best_losses(records: Iterable[Record], is_validation: bool) -> set[Figure]:
    """Return the best-named losses among those that are logged regularly."""
    counts = Counter(
        figure
        for record in records
        for figure in record.figures
        if figure.kind == "loss" and figure.is_validation == is_validation
    )
    most = max(counts.values(), default=0)
    best = min((figure.rank for figure, count in counts.items() if 2 * count >= most), default=None)
    return {figure for figure in counts if figure.rank == best}


def _steps_in(record: Record) -> dict[str, float]:
    return {
        figure.name: value
        for figure, value in record.figures.items()
        if figure.kind == "step" and 0 <= value < _LARGEST_POSITION and value.is_integer()
    }


def _step_counter(records: Iterable[Record], losses: set[Figure]) -> str | None:
    """Return the name of the step counter: one that is logged with most losses or, failing that, before most."""
    beside: Counter[str] = Counter()
    since_last_loss: Counter[str] = Counter()
    ranks: dict[str, int] = {}
    seen: set[str] = set()
    num_losses = 0
    for record in records:
        steps = _steps_in(record)
        seen.update(steps)
        ranks |= {figure.name: figure.rank for figure in record.figures if figure.name in steps}
        if not losses.isdisjoint(record.figures):
            num_losses += 1
            beside.update(steps.keys())
            since_last_loss.update(seen)
            seen.clear()
    enough = max(num_losses / 2, min(2, num_losses))
    for counts in (beside, since_last_loss):
        if regular := [name for name, count in counts.items() if count >= enough]:
            return min(regular, key=lambda name: (ranks[name], -counts[name], name))
    return None


def _points(
    records: Iterable[Record],
    counter: str | None,
    training_losses: set[Figure],
    validation_losses: set[Figure],
    trainer: Trainer,
) -> tuple[list[Point], list[Point]]:
    """Return the two curves in the log's order. A record without a step or an epoch takes the last one before it."""
    training: list[Point] = []
    validation: list[Point] = []
    step = None
    epoch = None
    for record in records:
        step = _steps_in(record).get(counter or "", step)
        own_epoch = _value(record, "epoch")
        if own_epoch is not None and 0 <= own_epoch < _LARGEST_POSITION:
            epoch = own_epoch
        has_training_loss = not training_losses.isdisjoint(record.figures)
        if counter and step is None and has_training_loss:  # prose above the log, or half a line
            continue
        if has_training_loss:
            position = step if step is not None else len(training) + 1
            training.append(_point(record, position, epoch, training_losses, trainer))
        if not validation_losses.isdisjoint(record.figures) and not (counter and step is None and training_losses):
            position = step if step is not None else len(training) or len(validation) + 1
            point = _point(record, position, epoch, validation_losses, trainer)
            # XLM prints each result twice, and a progress bar shows the last one until there is another.
            is_repeat = bool(validation) and math.isclose(validation[-1].loss, point.loss, rel_tol=1e-7)
            if is_repeat and not counter:
                validation[-1] = replace(_fullest([validation[-1], point]), position=validation[-1].position)
            elif not (is_repeat and has_training_loss):
                validation.append(point)
    return training, validation


def _point(record: Record, position: float, epoch: float | None, losses: set[Figure], trainer: Trainer) -> Point:
    found = {figure: value for figure, value in record.figures.items() if figure in losses}
    is_validation = next(iter(found)).is_validation
    accuracy = _value(record, "accuracy", is_validation)
    if accuracy is not None and (accuracy > 1 or trainer.name == "XLM"):
        accuracy /= 100
    return Point(
        position=position,
        loss=_mean([_nats(value, figure, trainer) for figure, value in found.items()]),
        epoch=epoch,
        lr=_value(record, "lr"),
        grad_norm=_value(record, "grad_norm"),
        accuracy=accuracy,
        pair_accuracy=_value(record, "pair_accuracy", is_validation),
    )


def _nats(value: float, figure: Figure, trainer: Trainer) -> float:
    if not math.isfinite(value):
        return math.nan
    if figure.is_perplexity:
        return math.log(max(1, value))
    value = max(-_LARGEST_LOSS, min(value, _LARGEST_LOSS))
    return value * math.log(2) if trainer.counts_bits else value


def _by_epoch_if_possible(training: list[Point], validation: list[Point]) -> tuple[Unit, list[Point], list[Point]]:
    """Place the points of a log without steps at their epochs, if those tell them apart."""
    main = training or validation
    epochs = {point.epoch for point in main}
    if not main or None in epochs or len(epochs) < _MIN_DISTINCT_EPOCH_SHARE * len(main):
        return "record", training, validation

    def placed(points: list[Point]) -> list[Point]:
        return [replace(point, position=point.epoch or 0) for point in points]

    return "epoch", placed(training), placed(validation)


def _restarts_each_epoch(points: list[Point]) -> bool:
    return any(
        before.epoch is not None and (after.epoch or 0) >= before.epoch + 1 and after.position < before.position
        for before, after in pairwise(points)
    )


def _counted_through(training: list[Point], validation: list[Point]) -> tuple[list[Point], list[Point]]:
    """Return the curves with steps counted from the start of the run, where the log counts within each epoch."""
    steps_per_epoch = max(point.position for point in training)
    first_epoch = min(1, *(int(point.epoch or 0) for point in training))

    def placed(points: list[Point]) -> list[Point]:
        return [
            replace(point, position=point.position + max(0, int(point.epoch or 0) - first_epoch) * steps_per_epoch)
            for point in points
        ]

    return placed(training), placed(validation)


def _in_order(points: list[Point]) -> list[Point]:
    """Return one point for each position, ascending. Ranks are averaged; a restart supersedes what it redoes."""
    merged = _merged(points)
    jumps_back = [after for before, after in pairwise(merged) if after.position < before.position]
    is_out_of_order = len(jumps_back) > max(1, _MAX_RESTART_SHARE * len(merged))
    if is_out_of_order or any(point.position < merged[0].position for point in jumps_back):
        return _merged(sorted(points, key=lambda point: point.position))
    kept: list[Point] = []
    for point in merged:
        while kept and kept[-1].position >= point.position:
            kept.pop()
        kept.append(point)
    return kept


def _merged(points: list[Point]) -> list[Point]:
    groups = (list(group) for _, group in groupby(points, lambda point: point.position))
    return [
        replace(_fullest(group), loss=_mean([point.loss for point in group])) if len(group) > 1 else group[0]
        for group in groups
    ]


def _fullest(points: list[Point]) -> Point:
    """Return the last of the points that have an accuracy, or else the last of all."""
    return max(reversed(points), key=lambda point: point.accuracy is not None)


def _last_step(records: Sequence[Record], counter: str | None, points: list[Point]) -> int:
    """Return the step that the run has reached, which may be past its last loss."""
    last_values: dict[str, float] = {}
    for record in records:
        last_values |= _steps_in(record)
    if points and not counter:
        return int(last_values.get("global_step", 0))
    counters = (counter, "global_step") if points else ("num_updates", "global_step", "step", "iteration")
    reached = [last_values.get(name or "", 0) for name in counters]
    return int(max(reached + [point.position for point in points[-1:]]))


def _last_scales(records: Iterable[Record], training_losses: set[Figure]) -> list[float]:
    scales: list[float] = []
    for record in records:
        if any(math.isfinite(value) for figure, value in record.figures.items() if figure in training_losses):
            scales.clear()
        scale = _value(record, "loss_scale")
        if scale is not None and scale not in scales[-1:]:
            scales.append(scale)
    return scales


def _is_finished(records: Sequence[Record], last_step: int) -> bool | None:
    for record in reversed(records):
        if _value(record, "runtime", is_validation=False) is not None:
            return True
        if _value(record, "loss", is_validation=False) is not None:
            break
    # A trainer_state.json has both; a list of arguments has only the budget.
    has_global_step = any("global_step" in _steps_in(record) for record in records)
    budgets = [budget for record in records if (budget := _value(record, "max_steps")) and budget > 0]
    return last_step >= budgets[-1] if budgets and has_global_step else None
