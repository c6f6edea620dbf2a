"""What a model gets wrong on labelled examples: by class, by confusion, by confidence, and example by example."""

import heapq
from collections import Counter
from typing import Any

import numpy as np

from maskwright.data.sampling.rng import hashed
from maskwright.tasks import metrics
from maskwright.tasks.base import LONGEST_SHOWN, Marks, Task
from maskwright.tasks.dataset import Dataset

_SHOWN = 10
# Guesses. Labels look permuted if renaming the answers would put this many more right, and this share in all.
_PERMUTED_GAIN = 0.25
_PERMUTED_ACCURACY = 0.6
_FEWEST_ANSWERS = 20


def summary(task: Task, data: Dataset, predictions: list[Any], *, in_full: bool = False) -> dict[str, Any]:
    """Return an analysis that, unless it is `in_full`, is small enough to log with every validation."""
    marks = list(zip(map(task.expected, data.items), map(task.given, predictions), strict=True))
    pairs = [pair for expected, given in marks for pair in task.confusions(expected, given)]
    confused = Counter((expected, given) for expected, given in pairs if expected != given).most_common(_SHOWN)
    bins = metrics.reliability(*np.array(list(task.confidences(data, predictions))).reshape(-1, 2).T)
    judged = zip(task.mistakes(data, predictions), data.items, strict=True)
    wrong = ((error, shown | {"line": item.line}) for (error, shown), item in judged if error > 0)
    mistakes = [shown for _, shown in heapq.nlargest(_SHOWN, wrong, key=lambda mistake: mistake[0])]
    found = {
        "classes": dict(_worst_first(marks)[: None if in_full else task.classes_shown]),
        "confusions": [{"expected": pair[0], "predicted": pair[1], "count": count} for pair, count in confused],
        "permutation": permutation(pairs),
        "reliability": bins,
        "calibration_error": metrics.expected_error(bins) if bins else None,
        "mistakes": mistakes if in_full else [each | {"text": _shortened(each["text"])} for each in mistakes],
    }
    return {name: value for name, value in found.items() if value not in (None, [], {})}


def _worst_first(marks: list[tuple[Marks, Marks]]) -> list[tuple[str, dict[str, float]]]:
    """Return each class's precision, recall, F1 and support, given each item's expected and given classes."""
    right = Counter(name for expected, given in marks for name, _ in expected & given)
    support = Counter(name for expected, _ in marks for name, _ in expected)
    guesses = Counter(name for _, given in marks for name, _ in given)
    classes = {
        name: metrics.matches(right[name], support[name], guesses[name]) | {"support": support[name]}
        for name in sorted(support | guesses)
    }
    return sorted(classes.items(), key=lambda entry: (entry[1]["f1"], -entry[1]["support"]))


def permutation(pairs: list[tuple[str, str]]) -> dict[str, Any] | None:
    """Return the renaming of the answers that would make most of them right, if they are not so already.

    Some renaming fits any few answers, so each half of them is judged by the one that the other half gives.
    """
    if len(pairs) < _FEWEST_ANSWERS:
        return None
    pairs = [pairs[index] for index in np.argsort(hashed("halves", np.arange(len(pairs))))]
    right = 0
    for chosen, judged in ((pairs[::2], pairs[1::2]), (pairs[1::2], pairs[::2])):
        names = _best_renaming(chosen)
        right += sum(names.get(predicted) == expected for expected, predicted in judged)
    accuracy = right / len(pairs)
    gain = accuracy - sum(expected == predicted for expected, predicted in pairs) / len(pairs)
    # Giving the commonest label is a renaming of any constant answer.
    commonest = max(Counter(expected for expected, _ in pairs).values()) / len(pairs)
    if gain < _PERMUTED_GAIN or accuracy < max(_PERMUTED_ACCURACY, (1 + commonest) / 2):
        return None
    renamed = [[predicted, expected] for predicted, expected in _best_renaming(pairs).items() if predicted != expected]
    return {"accuracy": accuracy, "renamed": sorted(renamed)[:_SHOWN]}


def _best_renaming(pairs: list[tuple[str, str]]) -> dict[str, str]:
    """Match each answer with the label that it most often stands for, the commonest first and one to one."""
    # A tagger's missed and invented entities are no swap of `O` with their kind.
    names = {"O": "O"}
    taken = {"O"}
    for (expected, predicted), _ in Counter(pairs).most_common():
        if predicted not in names and expected not in taken:
            names[predicted] = expected
            taken.add(expected)
    return names


def _shortened(text: str) -> str:
    return text if len(text) <= LONGEST_SHOWN else f"{text[:LONGEST_SHOWN]}…"
