"""Confidence intervals for a fine-tuned model's scores on a test set."""

import math

import numpy as np
from scipy import stats

from maskwright.data.sampling.rng import hashed
from maskwright.tasks.base import Task
from maskwright.tasks.dataset import Dataset

_GROUPS = 40
_LOWEST = {"matthews": -1, "pearson": -1, "spearman": -1}


def intervals(task: Task, data: Dataset, logits: list[np.ndarray]) -> dict[str, list[float]]:
    """Return each metric's 95% interval: Wilson's for an accuracy, and else a jackknife's over random groups."""
    count = len(data.items)
    metrics = task.score(data, data, logits).metrics
    if count < 3:
        return {name: [math.nan, math.nan] for name in metrics}
    groups = min(_GROUPS, count)
    group_of = np.argsort(hashed("jackknife", np.arange(count))) % groups
    rows = list(data.rows)
    partial = [_metrics_of(task, data, rows, logits, group_of != group) for group in range(groups)]
    found = {}
    for name, value in metrics.items():
        error = math.sqrt((groups - 1) * np.var([each[name] for each in partial]))
        margin = float(stats.t.ppf(0.975, groups - 1)) * error
        found[name] = [max(_LOWEST.get(name, 0), value - margin), min(math.inf if name == "mse" else 1, value + margin)]
    for name in {"accuracy", "exact_match"} & metrics.keys():
        found[name] = list(
            map(float, stats.binomtest(round(metrics[name] * count), count).proportion_ci(0.95, "wilson"))
        )
    return found


def _metrics_of(
    task: Task, data: Dataset, rows: list[dict[str, np.ndarray]], logits: list[np.ndarray], kept: np.ndarray
) -> dict[str, float]:
    """Score the items that are `kept`."""
    ends = np.cumsum(data.row_counts)
    subset = Dataset([])
    subset_logits = []
    for index in np.flatnonzero(kept).tolist():
        own = slice(ends[index] - data.row_counts[index], ends[index])
        subset.items.append(data.items[index])
        subset.add(rows[own])
        subset_logits += logits[own]
    return task.score(subset, subset, subset_logits).metrics
