"""`compare`: which of several models is best for a task, and whether the difference is more than noise."""

import hashlib
import math
import os
import re
import statistics
import sys
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from maskwright import units
from maskwright.api.finetune import finetune
from maskwright.api.in_memory import InMemory, as_files
from maskwright.api.inputs import keywords_of
from maskwright.api.report import report
from maskwright.api.status import examine
from maskwright.config.request import Overrides, gather
from maskwright.errors import InputError, MaskwrightError, nearest
from maskwright.hf.hub import locate
from maskwright.reporting.formatting import printable
from maskwright.reporting.terminal import SafeStream
from maskwright.results import Candidate, Comparison, Trained
from maskwright.runtime import launchers
from maskwright.storage import files, output_folder
from maskwright.storage.files import StrPath

# Every model also tries its default learning rate times these.
_LR_FACTORS = (1 / 3, 3)
_DIVERGED = ("collapse", "non-finite")
_SIGNIFICANCE = 0.05


@keywords_of("finetune")
def compare(
    models: StrPath | Sequence[StrPath],
    train: StrPath | InMemory,
    valid: StrPath | InMemory | None = None,
    *,
    out: StrPath,
    seeds: int = 3,
    metric: str | None = None,
    compare_random: bool = False,
    config: StrPath | None = None,
    set: Overrides | None = None,
    **settings: Any,
) -> Comparison:
    """Fine-tune each model with several seeds, and compare their scores. Repeating the call resumes it.

    Unless `lr` is given, each model gets the best of three learning rates, chosen with the first seed.
    `metric` is what counts as best, by default the task's first.
    `compare_random` adds the first model's shape with random weights.
    """
    names = [os.fspath(model) for model in ([models] if isinstance(models, str | os.PathLike) else models)]
    if not names or seeds < 1 or len({*names}) < len(names):
        raise InputError("bad-usage", "A comparison takes different models, and at least one seed.", "Correct that.")
    for name in names:
        locate(name, "model")
    settings = {"keep_checkpoints": 1} | gather(settings, config, set)
    seed_range = range(settings.get("seed", 0), settings.get("seed", 0) + seeds)
    starts = {name: (name, settings) for name in names}
    if compare_random:
        starts[f"{names[0]} with random weights"] = (names[0], settings | {"random_weights": True})
    folder = Path(out).expanduser()
    page = folder / "comparison.html"
    results = {}
    with as_files(train, valid, folder, keep=True) as (train, valid), output_folder.created(folder):
        files.require_writable(folder)
        output_folder.OutputFolder(folder, "report").require_own([page.name])
        for name, (model, overrides) in starts.items():
            call = partial(finetune, model, train, valid, set=overrides)
            results[name] = _tune(call, name, folder, settings.get("lr"), seed_range, metric)
    metric = _metric(results[names[0]][0], metric)
    candidates = [_summary(name, runs) for name, runs in results.items()]
    scores = {name: [run.metrics[metric] for run in runs] for name, runs in results.items()}
    best, is_significant, verdict = _judge(scores, metric)
    if launchers.detect().rank == 0:
        report([run for candidate in candidates for run in candidate.runs], out=page)
    first = results[best][0]
    return Comparison(candidates, metric, first.baselines, best, is_significant, verdict, str(page), first.references)


def _metric(run: Trained, requested: str | None) -> str:
    """Return the metric to compare by, for which higher must be better."""
    names = [name for name in run.metrics if name != "mse"]
    if requested and requested not in names:
        raise InputError("bad-setting", f"--metric cannot be {requested!r} for this task.", nearest(requested, names))
    return requested or names[0]


def _tune(
    call: Callable[..., Trained], name: str, folder: Path, lr: float | None, seeds: range, metric: str | None
) -> list[Trained]:
    """Return one run for each seed, at the learning rate that is best with the first."""
    readable = re.sub(r"[^\w.-]+", "-", name).strip("-.")[-40:]
    own = folder / f"{readable}-{hashlib.sha256(os.fsencode(name)).hexdigest()[:6]}"

    def train(lr: float | None, seed: int, is_default: bool) -> Trained:
        rate = "default" if is_default else f"{lr:g}"
        SafeStream(sys.stderr).write(printable(f"\n{name}: learning rate {rate}, seed {seed}") + "\n")
        return call(own / f"lr-{rate}-seed-{seed}", lr=lr, seed=seed)

    first_seed, *other_seeds = seeds
    tried = {lr: train(lr, first_seed, lr is None)}
    metric = _metric(tried[lr], metric)
    for factor in () if lr else _LR_FACTORS:
        other = float(f"{factor * _lr_of(tried[None]):.1g}")
        try:
            tried[other] = train(other, first_seed, False)
        except MaskwrightError as error:
            if error.code not in _DIVERGED:
                raise
    best = max(tried, key=lambda rate: tried[rate].metrics[metric])
    # The default depends on the fitted head, and so might on the seed.
    return [tried[best], *(train(_lr_of(tried[best]), seed, best is None) for seed in other_seeds)]


def _lr_of(run: Trained) -> float:
    """Return the learning rate that a run was started with. Its plan's is lower after a rollback."""
    start = examine(run.out)[0].start
    assert start
    return float(start.settings["lr"])


def _summary(name: str, runs: list[Trained]) -> Candidate:
    metrics = {}
    for metric in runs[0].metrics:
        values = [run.metrics[metric] for run in runs]
        metrics[metric] = {"mean": statistics.fmean(values), "std": statistics.stdev(values) if runs[1:] else 0.0}
    rates = [step.tokens_per_second for run in runs for step in examine(run.out)[0].steps]
    speed = statistics.median([rate for rate in rates if math.isfinite(rate)] or [math.nan])
    return Candidate(name, metrics, _lr_of(runs[0]), speed, [run.out for run in runs])


def _judge(scores: dict[str, list[float]], metric: str) -> tuple[str, bool, str]:
    """Return the best model, whether Welch's t-test sets it apart from the second, and a sentence that says so."""
    from scipy import stats  # slow to import

    best, *others = sorted(scores, key=lambda name: -statistics.fmean(scores[name]))
    seeds = len(scores[best])
    mean = statistics.fmean(scores[best])
    if not others:
        return best, False, f"{best} has a mean {metric} of {mean:.3f} over {units.plural(seeds, 'seed')}."
    second_mean = statistics.fmean(scores[others[0]])
    lead = f"{best} leads {others[0]} by {mean - second_mean:.3f} in {metric}"
    if seeds < 2:
        return best, False, f"{lead}, but one seed cannot tell that from noise."
    spread, second_spread = (max(1e-9, statistics.stdev(scores[name])) for name in (best, others[0]))
    p = stats.ttest_ind_from_stats(mean, spread, seeds, second_mean, second_spread, seeds, equal_var=False).pvalue
    if p < _SIGNIFICANCE:
        return best, True, f"{lead}, which is more than the noise between seeds (p = {p:.2g})."
    return best, False, f"{lead}, which is within the noise between seeds (p = {p:.2g})."
