"""Holds out validation examples from a training file."""

from collections import Counter, defaultdict
from typing import Any

import numpy as np

from maskwright.data.sampling.rng import hashed
from maskwright.tasks.finetune.base import SupervisedTask

# Guesses. The most give an accuracy to about a point.
_SHARE = 0.1
_MOST_ITEMS = 5000


def split(items: list[Any], task: type[SupervisedTask]) -> tuple[list[Any], list[Any]]:
    """Return the training and the validation items: balanced by stratum, with duplicates together, for any seed."""
    groups = _duplicate_groups(items, task)
    strata = [task.stratum(items[group[0]]) for group in groups]
    draws = hashed("holdout", np.arange(len(groups))).tolist()
    groups_left = Counter(strata)
    # With few strata, they are classes, and training must see each.
    keeps_one = len(groups_left) <= len(groups) / 2
    share = min(_SHARE, _MOST_ITEMS / len(items))
    held_out: set[int] = set()
    seen = 0
    for index in sorted(range(len(groups)), key=lambda index: (strata[index], draws[index])):
        group = groups[index]
        seen += len(group)
        is_due = len(held_out) + len(group) / 2 <= share * seen
        if is_due and not (keeps_one and groups_left[strata[index]] == 1):
            held_out.update(group)
            groups_left[strata[index]] -= 1
    return [item for at, item in enumerate(items) if at not in held_out], [items[at] for at in sorted(held_out)]


def _duplicate_groups(items: list[Any], task: type[SupervisedTask]) -> list[list[int]]:
    """Return the items' indices in groups that are linked by equal keys, apart from case and spaces."""
    from scipy.cluster.hierarchy import DisjointSet  # slow to import

    linked = DisjointSet(range(len(items)))
    first_with_key: dict[str, int] = {}
    for index, item in enumerate(items):
        for key in task.keys(item):
            linked.merge(index, first_with_key.setdefault(" ".join(key.casefold().split()), index))
    groups = defaultdict(list)
    for index in range(len(items)):
        groups[linked[index]].append(index)
    return list(groups.values())
