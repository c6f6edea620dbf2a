"""Turns a log's records into curves, in order: of the losses in nats, the task's score, the rate and the gradient."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, groupby, pairwise
from typing import Literal, NamedTuple

from maskwright.foreign.logs.names import Figure, Kind, Trainer
from maskwright.foreign.logs.records import Record

Unit = Literal["step", "epoch", "record"]

# Guesses. A log that goes back more often than this is out of order, rather than restarted.
_MAX_RESTART_SHARE = 0.2
# Rounded epochs can place records only if this share of them differ.
_MIN_DISTINCT_EPOCH_SHARE = 0.8
# How long a run must be for a flat curve to count: in steps or, where the log has none, in logged losses.
_STEPS, _STEPS_IF_FINISHED = 200, 100
_TRAINING_RECORDS, _VALIDATION_RECORDS = 6, 3
# A score this near to chance, as a share of the way to a perfect one, is no better.
_NEAR_CHANCE = 0.05
_LARGEST_POSITION = 1e12
# Larger losses are cut to this, so that their squares stay finite.
_LARGEST_LOSS = 1e30


class Point(NamedTuple):
    position: float
    value: float


@dataclass(frozen=True)
class Curves:
    """What a log says about learning. Positions count `unit`s."""

    trainer: Trainer
    unit: Unit
    training: list[Point]
    validation: list[Point]
    # At most 1. They are held-out scores if there are any, and are left out if they date from the run's first half.
    logged_scores: list[Point]
    rates: list[Point]
    # Not finite where every step since the last record was skipped, which trainers do after an overflow.
    gradients: list[Point]
    # The names that the losses and the scores were read from.
    losses: list[Figure]
    score: Figure | None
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

    @cached_property
    def scores(self) -> list[Point]:
        return [Point(position, _above_chance(value, self.score)) for position, value in self.logged_scores]

    @property
    def is_masked_lm(self) -> bool:
        return any(figure.is_masked_lm for figure in self.losses)

    @property
    def accuracy(self) -> float | None:
        return self.scores[-1].value if self.scores and self.score and self.score.is_accuracy else None

    @property
    def is_old_enough(self) -> bool:
        if self.unit == "step":
            return self.main[-1].position >= (_STEPS_IF_FINISHED if self.is_finished else _STEPS)
        return len(self.main) >= (_TRAINING_RECORDS if self.training else _VALIDATION_RECORDS)

    def place(self, point: Point) -> str:
        """Return where a point is, as `step 1,200`."""
        return f"{self.unit} {point.position:,.10g}"


def finite(points: Sequence[Point]) -> list[Point]:
    return [point for point in points if math.isfinite(point.value)]


def _above_chance(value: float, score: Figure | None) -> float:
    """Return a score as a share of the way from chance to 1. NaN, as from one answer to all, counts as 0."""
    chance = (score and score.chance) or 0
    return (value - chance) / (1 - chance) if value > chance else 0


def from_records(records: Sequence[Record], trainer: Trainer) -> Curves:
    """Choose the best name for each figure, and follow it through the records."""
    records = list(_without_stale_results(_with_held_out_scores(_without_run_mean(record)) for record in records))
    training_losses, validation_losses = (_best(records, "loss", is_validation) for is_validation in (False, True))
    gradients, skips = _best(records, "grad_norm"), _best(records, "skips")
    # Megatron leaves a NaN loss out, so that its lines may have only a gradient.
    anchors = training_losses or validation_losses or gradients or skips
    counter = _step_counter(records, anchors)
    unit, positions = _positions(records, counter, anchors)

    def curve(figures: set[Figure], beside: set[Figure] | None = None) -> list[Point]:
        return _in_order([
            Point(position, _joint_value(record, found, trainer))
            for record, position in zip(records, positions, strict=True)
            if position is not None and (found := figures & record.figures.keys()) and record.has(beside or figures)
        ])  # fmt: skip

    training, validation = curve(training_losses), curve(validation_losses)
    main = training or validation
    # A score on the training data does not outrank a validation curve.
    score_names = _ranked(records, "score", True) or (_ranked(records, "score") if len(validation) < 2 else [])
    score, scores = _telling_score({min(names): curve(names) for names in score_names}, main, trainer)
    skipped = {
        after.position: math.nan
        for before, after in pairwise(curve(skips))
        if unit == "step" and after.value >= after.position - before.position
    }
    last_step = _last_step(records, counter, main)
    return Curves(
        trainer=trainer,
        unit=unit,
        training=training,
        validation=validation,
        logged_scores=scores,
        rates=curve(_best(records, "lr"), beside=anchors),
        gradients=[Point(*point) for point in sorted((dict(curve(gradients)) | skipped).items())],
        losses=sorted({*training_losses, *validation_losses}),
        score=score,
        last_step=last_step,
        last_scales=_last_scales(records, training_losses),
        is_finished=_is_finished(records, last_step),
    )


def _telling_score(
    candidates: dict[Figure, list[Point]], main: list[Point], trainer: Trainer
) -> tuple[Figure | None, list[Point]]:
    """Return a score that ends at chance, since skewed labels can flatter the others; or else the best-named one."""
    found = []
    for score, points in candidates.items():
        kept = [point for point in points if not point.value > 100]
        scale = 100 if trainer.counts_percent or any(point.value > 1 for point in kept) else 1
        if kept and main and kept[-1].position >= main[-1].position / 2:
            found.append((score, [Point(position, value / scale) for position, value in kept]))
    # A good model's accuracy may be near 0, if it must get many labels right at once.
    failed = [
        (s, points) for s, points in found if not s.is_accuracy and _above_chance(points[-1].value, s) < _NEAR_CHANCE
    ]
    return (failed or found)[0] if found else (None, [])


def _value(record: Record, kind: Kind, is_validation: bool | None = None) -> float | None:
    """Return the record's best-named figure of a kind."""
    found = [
        figure for figure in record.figures if figure.kind == kind and is_validation in (None, figure.is_validation)
    ]
    return record.figures[min(found, key=lambda figure: figure.rank)] if found else None


def _mean(values: Sequence[float]) -> float:
    return sum(values) / len(values)  # unlike fmean, this gives NaN for inf - inf


def _joint_value(record: Record, figures: set[Figure], trainer: Trainer) -> float:
    """Return the mean of equal figures. A class without examples has a NaN score, which says nothing of the rest."""
    values = [_in_our_units(record.figures[figure], figure, trainer) for figure in figures]
    return _mean([value for value in values if not math.isnan(value) or min(figures).kind != "score"] or values)


def _without_run_mean(record: Record) -> Record:
    """Return the record without the `train_loss` of the Trainer's closing summary, which is the whole run's mean."""
    if _value(record, "runtime", is_validation=False) is None:
        return record
    kept = {figure: value for figure, value in record.figures.items() if not figure.name.endswith("train_loss")}
    return Record(kept, record.end)


def _with_held_out_scores(record: Record) -> Record:
    """Take a plain `f1` as held-out if it follows a validation loss, or has no training loss beside it."""
    is_held_out = _value(record, "loss", is_validation=False) is None
    figures = {}
    for figure, value in record.figures.items():
        is_held_out |= figure.kind == "loss" and figure.is_validation
        is_plain_score = figure.kind == "score" and not (figure.is_training or figure.is_validation)
        held_out = figure._replace(is_validation=True, rank=figure.rank + 1) if is_plain_score else figure
        figures[held_out if is_held_out else figure] = value
    return Record(figures, record.end)


def _without_stale_results(records: Iterable[Record]) -> Iterator[Record]:
    """Drop the last validation's results from a progress bar, which shows them until there are others."""
    last: dict[Figure, float] = {}
    for record in records:
        results = {figure: value for figure, value in record.figures.items() if figure.is_validation}
        is_stale = results == last and any(figure.name.startswith("bar_of") for figure in record.figures)
        last = results or last
        yield Record({key: value for key, value in record.figures.items() if key not in last}) if is_stale else record


def _best(records: Iterable[Record], kind: Kind, is_validation: bool = False) -> set[Figure]:
    return next(iter(_ranked(records, kind, is_validation)), set())


def _ranked(records: Iterable[Record], kind: Kind, is_validation: bool = False) -> list[set[Figure]]:
    """Return a kind's regularly logged figures, best-named first. Equals, such as one for each language, are a set."""
    counts = Counter(
        figure
        for record in records
        for figure in record.figures
        if figure.kind == kind and figure.is_validation == is_validation
    )
    most = max(counts.values(), default=0)
    regular = {figure.rank for figure, count in counts.items() if 2 * count >= most}
    # An odd rank is a name's second best, such as its value on the test set, and serves only without the best.
    ranks = sorted(rank for rank in regular if rank % 2 == 0 or rank - 1 not in regular)
    return [{figure for figure in counts if figure.rank == rank} for rank in ranks]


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
        if record.has(losses):
            num_losses += 1
            beside.update(steps.keys())
            since_last_loss.update(seen)
            seen.clear()
    enough = max(num_losses / 2, min(2, num_losses))
    for counts in (beside, since_last_loss):
        if regular := [name for name, count in counts.items() if count >= enough]:
            return min(regular, key=lambda name: (ranks[name], -counts[name], name))
    return None


def _positions(records: list[Record], counter: str | None, anchors: set[Figure]) -> tuple[Unit, Sequence[float | None]]:
    """Place each record: at its step or else its epoch, if those tell the anchors apart, or else by counting these."""
    steps = _carried(_steps_in(record).get(counter or "") for record in records)
    epochs = _carried(_value(record, "epoch") for record in records)
    anchored = [
        (epoch, step) for epoch, step, record in zip(epochs, steps, records, strict=True) if record.has(anchors)
    ]
    if counter:
        known = [(int(epoch), step) for epoch, step in anchored if epoch is not None and step is not None]
        length = max((step for _, step in known), default=0)
        # A progress bar that has not been drawn again also repeats a step, but not the highest at each new epoch.
        turns = [(before[1], after[1]) for before, after in pairwise(known) if after[0] > before[0]]
        if sum(after < before or after == before == length for before, after in turns) <= len(turns) / 2:
            return "step", steps
        # The log counts its steps within each epoch.
        first = min(1, *(epoch for epoch, _ in known))
        earlier = [max(0, int(epoch or 0) - first) * length for epoch in epochs]
        return "step", [None if step is None else step + before for step, before in zip(steps, earlier, strict=True)]
    distinct = {epoch for epoch, _ in anchored}
    if anchored and None not in distinct and len(distinct) >= _MIN_DISTINCT_EPOCH_SHARE * len(anchored):
        return "epoch", epochs
    return "record", [count or None for count in accumulate(int(record.has(anchors)) for record in records)]


def _carried(counts: Iterable[float | None]) -> list[float | None]:
    """Give a record without a count the last one before it. Prose above the log, or half a line, has none."""
    last = None
    return [last := count if count is not None and 0 <= count < _LARGEST_POSITION else last for count in counts]


def _in_our_units(value: float, figure: Figure, trainer: Trainer) -> float:
    if not math.isfinite(value):
        return math.nan
    if figure.is_perplexity:
        return math.log(max(1, value))
    value = max(-_LARGEST_LOSS, min(value, _LARGEST_LOSS))
    return value * math.log(2) if trainer.counts_bits and figure.kind == "loss" else value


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
    groups = groupby(points, lambda point: point.position)
    return [Point(position, _mean([point.value for point in group])) for position, group in groups]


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
        if scale is not None:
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
