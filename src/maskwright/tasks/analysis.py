"""What a model gets wrong on labelled examples: by class, by confusion, by confidence, and example by example."""

import heapq
from collections import Counter
from typing import Any

import numpy as np

from maskwright.data.sampling.rng import hashed
from maskwright.tasks import calibration
from maskwright.tasks.base import Task
from maskwright.tasks.dataset import Dataset

_SHOWN = 10
# Of a text in the event log.
_LONGEST_TEXT = 300
# Guesses. Labels look permuted if renaming the answers would put this many more right, and this share in all.
_PERMUTED_GAIN = 0.25
_PERMUTED_ACCURACY = 0.6
_FEWEST_ANSWERS = 20


def summary(task: Task, data: Dataset, logits: list[np.ndarray]) -> dict[str, Any]:
    """Return an analysis that is small enough to log with every validation."""
    pairs = list(task.confusions(data, logits))
    bins = reliability(task, data, logits)
    mistakes = worst_mistakes(task, data, logits)
    found = {
        "classes": dict(list(worst_first(task.per_class(data, logits)).items())[:_SHOWN]),
        "confusions": commonest_confusions(pairs),
        "permutation": permutation(pairs),
        "reliability": bins,
        "calibration_error": calibration.expected_error(bins) if bins else None,
        "mistakes": [mistake | {"text": _shortened(mistake["text"])} for mistake in mistakes],
    }
    return {name: value for name, value in found.items() if value not in (None, [], {})}


def worst_first(classes: dict[str, dict[str, float]]) -> dict[str, dict[str, float]]:
    return dict(sorted(classes.items(), key=lambda entry: (entry[1]["f1"], -entry[1]["support"])))


def commonest_confusions(pairs: list[tuple[str, str]]) -> list[dict[str, Any]]:
    counts = Counter((expected, predicted) for expected, predicted in pairs if expected != predicted)
    return [{"expected": pair[0], "predicted": pair[1], "count": count} for pair, count in counts.most_common(_SHOWN)]


def reliability(task: Task, data: Dataset, logits: list[np.ndarray]) -> list[dict[str, float]]:
    return calibration.reliability(*task.confidences(*data.scored(logits))) if task.gives_probabilities else []


def worst_mistakes(task: Task, data: Dataset, logits: list[np.ndarray]) -> list[dict[str, Any]]:
    judged = zip(task.mistakes(data, logits), data.items, strict=True)
    wrong = ((error, shown | {"line": item.line}) for (error, shown), item in judged if error > 0)
    return [shown for _, shown in heapq.nlargest(_SHOWN, wrong, key=lambda mistake: mistake[0])]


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
    return text if len(text) <= _LONGEST_TEXT else f"{text[:_LONGEST_TEXT]}…"
