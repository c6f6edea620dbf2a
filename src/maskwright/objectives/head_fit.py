"""Fits a model's output layer on the features of its frozen encoder.

A random head spends the first steps dragging the encoder about, and with many classes never recovers. See Kumar et al.,
"Fine-Tuning can Distort Pretrained Features and Underperform Out-of-Distribution" (2022).
"""

import math
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from maskwright.data.sampling.packing import IGNORE
from maskwright.data.sampling.rng import hashed
from maskwright.model.model import Model
from maskwright.runtime.context import RunContext
from maskwright.tasks.batches import by_length, collate
from maskwright.tasks.dataset import Dataset
from maskwright.training.objective import as_tensors

if TYPE_CHECKING:
    from maskwright.objectives.supervised import Supervised

# The head is fitted on at most so many rows and tokens, or on more if that leaves a class with too few.
_MOST_ROWS = 2000
_MOST_TOKENS = 100_000
_ROWS_PER_CLASS = 15
# After a short run, it is fitted again on so many rows a class and so many tokens, if that is a larger sample.
_CLOSING_ROWS_PER_CLASS = 150
_CLOSING_TOKENS = 200_000
_MOST_EPOCHS_FOR_CLOSING = 2
_MOST_TARGETS = 30_000
_FIRST_OF_EACH_CLASS = 4
_CHUNK_ROWS = 512
_BATCH_ROWS = 32
# Features are centred and scaled to this length, so that a penalty means the same for every encoder.
_LENGTH = 16
# Features that vary by less than this share of their mean are scaled less: one step would throw such a head far off.
_LEAST_SPREAD = 0.05
# The search for the L2 penalty starts at the first over the number of outputs, and moves by the second as a factor.
_FIRST_PENALTY = 600
_PENALTY_STEP = 4
_PENALTIES = (1, 3000)
_ITERATIONS = 40
# Classes this unequal are weighted to count alike, unless that costs more than this much accuracy.
_UNEQUAL = 3
_ACCURACY_FOR_BALANCE = 0.015
# A row's features under each pooling, and its labels.
_OfRow = tuple[list[np.ndarray], np.ndarray]


class Features(NamedTuple):
    """What the output layer reads for each target [targets, width], and the targets' labels."""

    values: Tensor
    labels: Tensor

    def select(self, which: Tensor) -> "Features":
        return Features(self.values[which], self.labels[which])


class Layer(NamedTuple):
    weight: Tensor
    bias: Tensor
    # On rows that it was not fitted on: the mean loss, and the factor on the logits that gave it.
    loss: float = math.nan
    logit_scale: float = 1.0

    def logits(self, features: Features) -> Tensor:
        return F.linear(features.values, self.weight, self.bias)


def is_small(lengths: np.ndarray, classes: int) -> bool:
    """Say whether a head is fitted on all rows of these lengths."""
    return _affordable(lengths, classes) == len(lengths)


def sample(objective: "Supervised") -> list[int]:
    """Return the rows to fit on before training."""
    order = _random_order(objective)
    rows: list[int] = order[: _affordable(objective.train.example_lengths[order], len(objective.labels))].tolist()
    return rows


def closing(objective: "Supervised", model: Model, context: RunContext, epochs: float) -> Layer | None:
    """Return a head for the trained encoder; None unless the classes are so many that the first sample was thin.

    Such a head lags behind the encoder in a short run. After a longer one it is better than a new fit.
    """
    if round(epochs) > _MOST_EPOCHS_FOR_CLOSING:
        return None
    data = objective.train
    order = _random_order(objective)
    lengths = data.example_lengths[order]
    count = min(_CLOSING_ROWS_PER_CLASS * len(objective.labels), _rows_within(lengths, _CLOSING_TOKENS))
    if not _has_classes(objective, data.targets) or count < 2 * _affordable(lengths, len(objective.labels)):
        return None
    context.log.beat("fitting the head again")
    (known,) = features(objective, model, data, context, [model.config.mean_pooling], order[:count].tolist())
    # The encoder has trained on all of these, so none can choose a penalty.
    penalty = _usual_penalty(objective)
    train, held_out = divided(objective, known)
    if balanced := _are_unequal(objective, known.labels):
        plain, weighted = (_fit(objective, train, penalty, each) for each in (False, True))
        balanced = _balance_is_cheap(plain, weighted, held_out)
    return context.world.broadcast_object(_fit(objective, known, penalty, balanced))


@torch.no_grad()
def features(
    objective: "Supervised",
    model: Model,
    data: Dataset,
    context: RunContext,
    mean_poolings: Sequence[bool],
    chosen: Sequence[int] | None = None,
    deadline: float = math.inf,
) -> list[Features]:
    """Return the features of these examples, or of all, under each pooling. The ranks share the work.

    Once the monotonic clock has passed `deadline`, the later ones are left out.
    """
    device = context.device
    edges = data.example_edges
    is_first = np.isin(np.arange(len(data.rows)), edges)

    def compute(batch: list[int]) -> dict[int, _OfRow]:
        examples = [data.rows[row] for row in batch]
        arrays = collate(examples, objective.task, objective.settings.language, device.kind == "xla")
        computed = model.label_features(device.to_device(as_tensors(arrays)), mean_poolings)
        values = [each.float().cpu().numpy() for each in computed]
        context.advance(int(is_first[batch].sum()) * context.replicas.size if context.log.activity.total else 0)
        labels = arrays["labels"][:, : values[0].shape[1]]
        is_target = (labels != IGNORE).reshape(*labels.shape[:2], -1).all(2)
        return {
            row: ([each[at, is_target[at]] for each in values], labels[at, is_target[at]])
            for at, row in enumerate(batch)
        }

    def of_example(rows: range, by_row: dict[int, _OfRow]) -> _OfRow:
        """The output layer is linear, so the mean of the windows' features gives the mean of their logits."""
        if len(rows) == 1:
            return by_row[rows[0]]
        weights = np.array(data.weights[rows.start : rows.stop])
        by_pooling = zip(*(by_row[row][0] for row in rows), strict=True)
        return [np.average(each, 0, weights) for each in by_pooling], by_row[rows[0]][1]

    chosen = range(len(edges) - 1) if chosen is None else chosen
    lengths = data.lengths
    found = []
    for start in range(0, len(chosen), _CHUNK_ROWS):
        chunk = [range(edges[index], edges[index + 1]) for index in chosen[start : start + _CHUNK_ROWS]]
        by_row = context.by_row(compute, by_length([row for rows in chunk for row in rows], lengths, _BATCH_ROWS))
        found += [of_example(rows, by_row) for rows in chunk]
        is_enough = sum(len(labels) for _, labels in found) >= _MOST_TARGETS
        if context.world.broadcast_object(is_enough or time.monotonic() > deadline):
            break
    all_labels = torch.from_numpy(np.concatenate([labels for _, labels in found]))
    by_pooling = zip(*(values for values, _ in found), strict=True)
    return [Features(torch.from_numpy(np.concatenate(values)), all_labels) for values in by_pooling]


def refitted(objective: "Supervised", model: Model, context: RunContext) -> Layer:
    """Return the model's calibrated head, moved by what the held-out rows add to the training rows.

    A fit from nothing would lose what the head has learned together with the encoder.
    """
    pooling = [model.config.mean_pooling]
    (known,), (held_out,) = (
        features(objective, model, data, context, pooling) for data in (objective.train, objective.valid)
    )
    layer = model.get_submodule(str(model.output_layer)).state_dict()
    own = scored(objective, Layer(layer["weight"].cpu(), layer["bias"].cpu()), held_out)
    scale = own.logit_scale if objective.settings.calibrate else 1.0
    start = Layer(scale * own.weight, scale * own.bias)
    # Without their gradient at the start, the training rows only hold the head where it is.
    with torch.enable_grad():
        logits = start.logits(known).requires_grad_()
        (slopes,) = torch.autograd.grad(_loss(objective, logits, known.labels), logits)
    everything = joined(known, held_out)
    offsets = start.logits(everything)

    def loss(changes: Tensor) -> Tensor:
        return _loss(objective, offsets + changes, everything.labels) - (slopes * changes[: len(slopes)]).sum()

    change = _minimise(loss, everything.values, len(objective.labels), _usual_penalty(objective))
    return context.world.broadcast_object(Layer(start.weight + change.weight, start.bias + change.bias))


def joined(*parts: Features) -> Features:
    return Features(*(torch.cat(tensors) for tensors in zip(*parts, strict=True)))


def divided(objective: "Supervised", everything: Features) -> tuple[Features, Features]:
    """Return three quarters to fit on, which have every class, and a quarter to choose by."""
    count = len(everything.labels)
    is_held_out = np.arange(count) >= 3 * count // 4
    if _has_classes(objective, labels := everything.labels.numpy()):
        is_held_out = (np.argsort(np.argsort(labels, kind="stable")) % 4 == 3) & (_rank_in_class(labels) > 0)
    if is_held_out.all() or not is_held_out.any():
        return everything, everything
    return everything.select(torch.from_numpy(~is_held_out)), everything.select(torch.from_numpy(is_held_out))


def scored(objective: "Supervised", head: Layer, held_out: Features) -> Layer:
    """Return the head with its calibrated loss on these features."""
    task = objective.task
    logits = head.logits(held_out)
    scale = task.logit_scale(logits.numpy(), held_out.labels.numpy()) if task.gives_probabilities else 1.0
    return head._replace(loss=mean_loss(objective, scale * logits, held_out.labels), logit_scale=scale)


def mean_loss(objective: "Supervised", logits: Tensor, labels: Tensor) -> float:
    return float(_loss(objective, logits, labels)) / max(1, labels.numel())


def loss_from_dropout(objective: "Supervised", head: Layer, clean: Features, noisy: Features, rate: float) -> float:
    """Return what dropout adds to a head's mean loss. `noisy` is the start of `clean`, with dropout in the encoder."""
    is_kept = torch.rand(noisy.values.shape, generator=torch.Generator().manual_seed(0)) >= rate
    with_dropout = head.logits(noisy._replace(values=noisy.values * is_kept / (1 - rate)))
    without = head.logits(clean)[: len(noisy.labels)]
    return mean_loss(objective, with_dropout, noisy.labels) - mean_loss(objective, without, noisy.labels)


def first_try(objective: "Supervised", train: Features, held_out: Features) -> Layer:
    """Fit once, at the usual penalty."""
    return scored(objective, _fit(objective, train, _usual_penalty(objective), balanced=False), held_out)


def fit(objective: "Supervised", train: Features, held_out: Features, beat: Callable[[], None]) -> Layer:
    """Choose the penalty and the classes' weights on the held-out features, and then fit on those too."""

    def attempt(penalty: float, balanced: bool = False) -> Layer:
        beat()
        return scored(objective, _fit(objective, train, penalty, balanced), held_out)

    penalty = _usual_penalty(objective)
    best = attempt(penalty)
    for factor in (_PENALTY_STEP, 1 / _PENALTY_STEP):
        start = penalty
        while (
            _PENALTIES[0] <= penalty * factor <= _PENALTIES[1] and (other := attempt(penalty * factor)).loss < best.loss
        ):
            best, penalty = other, penalty * factor
        if penalty != start:
            break
    balanced = False
    if _are_unequal(objective, train.labels):
        other = attempt(penalty, balanced=True)
        if balanced := _balance_is_cheap(best, other, held_out):
            best = other
    final = _fit(objective, joined(train, held_out), penalty, balanced)
    return best._replace(weight=final.weight, bias=final.bias)


def _fit(objective: "Supervised", data: Features, penalty: float, balanced: bool) -> Layer:
    loss = partial(_loss, objective, labels=data.labels)
    if balanced:
        class_weights = 1 / data.labels.bincount(minlength=len(objective.labels)).clamp(min=1)
        class_weights /= class_weights[data.labels].mean()
        loss = partial(F.cross_entropy, target=data.labels, weight=class_weights, reduction="sum")
    return _minimise(loss, data.values, len(objective.labels), penalty)


@torch.enable_grad()
def _minimise(loss: Callable[[Tensor], Tensor], values: Tensor, outputs: int, penalty: float) -> Layer:
    """Return the layer whose logits minimise a summed loss, plus the L2 penalty on its weight."""
    centre = values.mean(0)
    values = values - centre
    scale = _LENGTH / max(1e-3, _LEAST_SPREAD * float(centre.norm()), float(values.square().sum(1).mean().sqrt()))
    values *= scale
    weight = torch.zeros(outputs, values.shape[1], requires_grad=True)
    bias = torch.zeros(outputs, requires_grad=True)
    optimizer = torch.optim.LBFGS([weight, bias], max_iter=_ITERATIONS, history_size=10, line_search_fn="strong_wolfe")

    def objective() -> Tensor:
        optimizer.zero_grad()
        total = (loss(F.linear(values, weight, bias)) + penalty / 2 * weight.square().sum()) / len(values)
        total.backward()
        return total.detach()

    optimizer.step(objective)
    on_features = scale * weight.detach()
    return Layer(on_features, bias.detach() - on_features @ centre)


def _loss(objective: "Supervised", logits: Tensor, labels: Tensor) -> Tensor:
    return objective.loss(logits[:, None], {"labels": labels[:, None]})


def _usual_penalty(objective: "Supervised") -> float:
    return max(_PENALTY_STEP, _FIRST_PENALTY / len(objective.labels))


def _has_classes(objective: "Supervised", labels: np.ndarray) -> bool:
    """Say whether each row has one of several classes."""
    return objective.task.head == "sequence" and labels.ndim == 1 and labels.dtype.kind == "i"


def _are_unequal(objective: "Supervised", labels: Tensor) -> bool:
    if not _has_classes(objective, labels.numpy()):
        return False
    _, counts = labels.unique(return_counts=True)
    return bool(counts.max() >= _UNEQUAL * counts.min())


def _balance_is_cheap(plain: Layer, weighted: Layer, held_out: Features) -> bool:
    def accuracy(head: Layer) -> float:
        return float((head.logits(held_out).argmax(1) == held_out.labels).float().mean())

    return accuracy(weighted) >= accuracy(plain) - _ACCURACY_FOR_BALANCE


def _rank_in_class(labels: np.ndarray) -> np.ndarray:
    """Return how many earlier rows have each row's label."""
    order = np.argsort(labels, kind="stable")
    ranks = np.empty(len(labels), int)
    ranks[order] = np.arange(len(labels)) - np.searchsorted(labels[order], labels[order])
    return ranks


def _random_order(objective: "Supervised") -> np.ndarray:
    """Return the training rows in a random order that begins with a few of each class."""
    order = np.argsort(hashed("head", np.arange(len(objective.train.example_lengths))))
    if _has_classes(objective, targets := objective.train.targets):
        order = order[np.argsort(_rank_in_class(targets[order]) >= _FIRST_OF_EACH_CLASS, kind="stable")]
    return order


def _affordable(lengths: np.ndarray, classes: int) -> int:
    return min(len(lengths), max(min(_MOST_ROWS, _rows_within(lengths, _MOST_TOKENS)), _ROWS_PER_CLASS * classes))


def _rows_within(lengths: np.ndarray, tokens: int) -> int:
    return int(np.searchsorted(lengths.cumsum(), tokens, "right"))
