"""Turns a log's records into curves: chooses among each figure's names, and puts the records in order."""

import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, groupby, pairwise
from statistics import fmean

from maskwright.foreign.logs.curves import Curve, Curves, Point, Unit
from maskwright.foreign.logs.names import Figure, Kind, Trainer
from maskwright.foreign.logs.records import Record

# Guesses. A log that goes back more often than this is out of order, rather than restarted.
_MAX_RESTART_SHARE = 0.2
# Rounded epochs can place records only if this share of them differ.
_MIN_DISTINCT_EPOCH_SHARE = 0.8
# A score this near to chance, as a share of the way to a perfect one, is no better.
_NEAR_CHANCE = 0.05
_LARGEST_POSITION = 1e12
# Larger losses are cut to this, so that their squares stay finite.
_LARGEST_LOSS = 1e30


def curves_of(logged: Iterable[Record], trainer: Trainer) -> Curves:
    """Choose the best name for each figure, and follow it through the records."""
    records = list(_fresh(map(_with_held_out_scores, logged)))
    counts = Counter(figure for record in records for figure in record.figures)

    def best(kind: Kind, is_validation: bool = False) -> set[Figure]:
        return next(iter(_ranked(counts, kind, is_validation)), set())

    # Megatron leaves a NaN loss out, so that its lines may have only a gradient.
    anchors = best("loss") or best("loss", True) or best("grad_norm") or best("skips")
    counter = _step_counter(records, anchors)
    unit, positions = _positions(records, counter, anchors)

    def curve(figures: set[Figure], beside: set[Figure] | None = None) -> Curve:
        points = [
            Point(position, _joint_value(record, found, trainer))
            for record, position in zip(records, positions, strict=True)
            if position is not None and (found := figures & record.figures.keys()) and record.has(beside or figures)
        ]
        return _in_order(points)

    training, validation = curve(best("loss")), curve(best("loss", True))
    main = training or validation
    # A score on the training data does not outrank a validation curve.
    score_names = _ranked(counts, "score", True) or (_ranked(counts, "score", False) if len(validation) < 2 else [])
    score, scores = _telling_score({min(names): curve(names) for names in score_names}, main, trainer)
    skipped = {
        after.position: math.nan
        for before, after in pairwise(curve(best("skips")))
        if unit == "step" and after.value >= after.position - before.position
    }
    last_step = _last_step(records, counter, main)
    return Curves(
        trainer=trainer,
        unit=unit,
        training=training,
        validation=validation,
        logged_scores=scores,
        rates=curve(best("lr"), beside=anchors),
        gradients=Curve(Point(*point) for point in sorted((dict(curve(best("grad_norm"))) | skipped).items())),
        losses=sorted(best("loss") | best("loss", True)),
        score=score,
        last_step=last_step,
        last_scales=_last_scales(records, best("loss")),
        is_finished=_is_finished(records, last_step),
    )


def _with_held_out_scores(record: Record) -> Record:
    """Take a plain `f1` as held-out if it follows a validation loss, or has no training loss beside it."""
    is_held_out = not record.has_training("loss") or record.has_training("runtime")
    figures = {}
    for figure, value in record.figures.items():
        is_held_out |= figure.kind == "loss" and figure.is_validation
        if is_held_out and figure.kind == "score" and not (figure.is_training or figure.is_validation):
            figure = figure._replace(is_validation=True, rank=figure.rank + 1)
        figures[figure] = value
    return Record(figures)


def _fresh(records: Iterable[Record]) -> Iterator[Record]:
    """Drop what is not of the present: the run's mean loss in a closing summary, and a progress bar's old results."""
    last: dict[Figure, float] = {}
    for record in records:
        results = {figure: value for figure, value in record.figures.items() if figure.is_validation}
        is_summary = record.has_training("runtime")
        old = {figure for figure in record.figures if is_summary and figure.name.endswith("train_loss")}
        if results == last and any(figure.name.startswith("bar_of") for figure in record.figures):
            old.update(results)
        last = results or last
        yield Record({figure: value for figure, value in record.figures.items() if figure not in old})


def _ranked(counts: Counter[Figure], kind: Kind, is_validation: bool) -> list[set[Figure]]:
    """Return a kind's regularly logged figures, best-named first. Equals, such as one for each language, are a set."""
    figures = [figure for figure in counts if figure.kind == kind and figure.is_validation == is_validation]
    most = max((counts[figure] for figure in figures), default=0)
    regular = {figure.rank for figure in figures if 2 * counts[figure] >= most}
    # An odd rank is a name's second best, such as its value on the test set, and serves only without the best.
    ranks = sorted(rank for rank in regular if rank % 2 == 0 or rank - 1 not in regular)
    return [{figure for figure in figures if figure.rank == rank} for rank in ranks]


def _telling_score(candidates: dict[Figure, Curve], main: Curve, trainer: Trainer) -> tuple[Figure, Curve]:
    """Return a score that ends at chance, since skewed labels can flatter the others; or else the best-named one."""
    found = {}
    for score, points in candidates.items():
        kept = [point for point in points if not point.value > 100]
        scale = 100 if trainer.counts_percent or any(point.value > 1 for point in kept) else 1
        if kept and main and kept[-1].position >= main[-1].position / 2:
            found[score] = Curve(Point(position, value / scale) for position, value in kept)
    for score, points in found.items():
        # A good model's accuracy may be near 0, if it must get many labels right at once.
        if not score.is_accuracy and score.above_chance(points[-1].value) < _NEAR_CHANCE:
            return score, points
    return next(iter(found.items()), (Figure("score"), Curve()))


def _joint_value(record: Record, figures: set[Figure], trainer: Trainer) -> float:
    """Return the mean of equal figures. A class without examples has a NaN score, which says nothing of the rest."""
    values = [_in_our_units(record.figures[figure], figure, trainer) for figure in figures]
    return fmean([value for value in values if not math.isnan(value) or min(figures).kind != "score"] or values)


def _in_our_units(value: float, figure: Figure, trainer: Trainer) -> float:
    if not math.isfinite(value):
        return math.nan
    if figure.is_perplexity:
        return math.log(max(1, value))
    value = max(-_LARGEST_LOSS, min(value, _LARGEST_LOSS))
    return value * math.log(2) if trainer.counts_bits and figure.kind == "loss" else value


def _steps_in(record: Record) -> dict[str, float]:
    return {
        figure.name: value
        for figure, value in record.figures.items()
        if figure.kind == "step" and 0 <= value < _LARGEST_POSITION and value.is_integer()
    }


def _step_counter(records: Sequence[Record], losses: set[Figure]) -> str:
    """Return the name of the step counter: one that is logged with most losses or, failing that, before most."""
    beside: Counter[str] = Counter()
    since_last_loss: Counter[str] = Counter()
    seen: set[str] = set()
    for record in records:
        seen.update(steps := set(_steps_in(record)))
        if record.has(losses):
            beside.update(steps)
            since_last_loss.update(seen)
            seen.clear()
    ranks = {figure.name: figure.rank for record in records for figure in record.figures}
    num_losses = sum(record.has(losses) for record in records)
    for counts in (beside, since_last_loss):
        if regular := [name for name, count in counts.items() if count >= max(num_losses / 2, min(2, num_losses))]:
            return min(regular, key=lambda name: (ranks[name], -counts[name], name))
    return ""


def _positions(records: list[Record], counter: str, anchors: set[Figure]) -> tuple[Unit, Sequence[float | None]]:
    """Place each record: at its step or else its epoch, if those tell the anchors apart, or else by counting these."""
    steps = _carried(_steps_in(record).get(counter) for record in records)
    epochs = _carried(record.value("epoch") for record in records)
    anchored = [(epochs[index], steps[index]) for index, record in enumerate(records) if record.has(anchors)]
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


def _in_order(points: list[Point]) -> Curve:
    """Return one point for each position, ascending. Ranks are averaged; a restart supersedes what it redoes."""
    merged = _merged(points)
    jumps_back = [after for before, after in pairwise(merged) if after.position < before.position]
    is_out_of_order = len(jumps_back) > max(1, _MAX_RESTART_SHARE * len(merged))
    if is_out_of_order or any(point.position < merged[0].position for point in jumps_back):
        merged = _merged(sorted(points, key=lambda point: point.position))
    kept: list[Point] = []
    for point in merged:
        while kept and kept[-1].position >= point.position:
            kept.pop()
        kept.append(point)
    return Curve(kept)


def _merged(points: list[Point]) -> list[Point]:
    groups = groupby(points, lambda point: point.position)
    return [Point(position, fmean(point.value for point in group)) for position, group in groups]


def _last_step(records: Sequence[Record], counter: str, points: Curve) -> int:
    """Return the step that the run has reached, which may be past its last loss."""
    last_values = {name: step for record in records for name, step in _steps_in(record).items()}
    counters = (counter, "global_step") if points else ("num_updates", "global_step", "step", "iteration")
    last_loss = points[-1].position if points and counter else 0
    return int(max(last_loss, *(last_values.get(name, 0) for name in counters)))


def _last_scales(records: Iterable[Record], training_losses: set[Figure]) -> list[float]:
    scales: list[float] = []
    for record in records:
        if any(math.isfinite(value) for figure, value in record.figures.items() if figure in training_losses):
            scales.clear()
        if (scale := record.value("loss_scale")) is not None:
            scales.append(scale)
    return scales


def _is_finished(records: Sequence[Record], last_step: int) -> bool | None:
    for record in reversed(records):
        if record.has_training("runtime"):
            return True
        if record.has_training("loss"):
            break
    # A trainer_state.json has both; a list of arguments has only the budget.
    has_global_step = any("global_step" in _steps_in(record) for record in records)
    budgets = [budget for record in records if (budget := record.value("max_steps")) and budget > 0]
    return last_step >= budgets[-1] if budgets and has_global_step else None
