"""Scores and times several models of one task side by side, on the CPU, as `maskwright.load` runs them."""

import math
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch

from maskwright.data.sampling.rng import hashed
from maskwright.health.tradeoff import int8_refusal
from maskwright.hf import stock
from maskwright.hf.description import Description
from maskwright.hf.load import Pretrained, task_head
from maskwright.inference.onnx_backend import open_onnx
from maskwright.inference.predictor import CPU_ROWS, Predictor
from maskwright.runtime import matmul
from maskwright.runtime.context import RankContext
from maskwright.tasks.dataset import Dataset, chunks
from maskwright.telemetry.events import Tradeoff

_K = TypeVar("_K")
_ROUNDS = 3
# On many, a small model would wait for Python, and its shape would depend on the machine that trains it.
_MOST_THREADS = 2
# A round has as many texts as the first model gets through in this time.
_ROUND_SECONDS = 1.0
_SINGLE_TEXTS = 12
# After a call, onnxruntime's threads keep their cores busy for less than this.
_SPINNING_SECONDS = 0.2


class Entrant(NamedTuple):
    predictor: Predictor
    num_bytes: int
    # For the held-out items, if they are known already.
    predictions: list[Any] | None = None


class HeldOut(NamedTuple):
    items: list[Any]
    has_labels: bool
    # By default the task's main one on these items.
    metric: str | None = None
    are_fitted: bool = False


def on_cpu(source: Description) -> Predictor:
    return Predictor(source, source.settings({"device": "cpu"}))


def in_torch(source: Pretrained, predictions: list[Any] | None = None) -> Entrant:
    with torch.device("meta"):
        outline = stock.model_class(source.config)(source.config, [task_head(source.task)], len(source.labels))
    return Entrant(on_cpu(source), sum(weight.nbytes for weight in outline.parameters()), predictions)


def in_int8(export: Path) -> Entrant:
    model = open_onnx(str(export), _threads())
    assert model
    return Entrant(on_cpu(model), model.path.stat().st_size)


def measure(entrants: Mapping[str, Entrant], held_out: HeldOut, context: RankContext) -> Tradeoff:
    """Compare each model with the first. One named `int8` comes last, and is judged against the one before it."""
    items, has_labels, metric, are_fitted = held_out
    first = next(iter(entrants.values())).predictor
    task = first.codec
    data = Dataset(items)
    predictions = {name: list(entrant.predictions or []) for name, entrant in entrants.items()}
    context.stage("comparing the models on the held-out examples", len(items))
    for chunk in task.chunks(items):
        data.extend(task.encode(chunk))
        for name, (predictor, _, known) in entrants.items():
            if not known:
                encoded = predictor.codec.encode(chunk)
                predictions[name] += predictor.run(predictor.codec, encoded, lambda _: context.advance())
        context.advance(len(chunk))

    context.stage("timing the models")
    predictors = {name: entrant.predictor for name, entrant in entrants.items()}
    texts = timing_sample(first, items, _ROUND_SECONDS)
    in_batches = seconds_for_each_text(predictors, [texts], context.advance)
    alone = seconds_for_each_text(
        predictors, [[text] for text in texts[:: math.ceil(len(texts) / _SINGLE_TEXTS)]], context.advance
    )
    reference = next(iter(predictions.values()))
    metric = (metric or next(iter(task.score(data, data, reference)))) if has_labels else None
    models = {
        name: {
            "score": task.score(data, data, predictions[name])[metric] if metric else math.nan,
            "agreement": task.agreement(predictions[name], reference),
            "milliseconds": 1000 * alone[name],
            "texts_per_second": 1 / in_batches[name],
            "megabytes": entrant.num_bytes / 1e6,
        }
        for name, entrant in entrants.items()
    }
    event = Tradeoff(metric=metric, examples=len(items), are_fitted=are_fitted, threads=_threads(), models=models)
    *_, original, last = entrants
    if last != "int8":
        return event
    agreement = task.agreement(predictions[last], predictions[original])
    return replace(event, int8_refusal=int8_refusal(event, original, agreement))


def timing_sample(predictor: Predictor, items: Sequence[Any], seconds: float) -> list[Any]:
    """Return as many of the items as the model gets through in so many seconds, shortest first.

    They are whole batches of a long call. A random few would be padded more, which flatters a smaller model.
    """
    task = predictor.codec
    shuffled = (items[index] for index in np.argsort(hashed("timing", np.arange(len(items)))))
    texts = next(chunks(task.item(task.texts(item)[0]) if task.head == "embedding" else item for item in shuffled))
    data = task.encode(texts)
    order = np.argsort([sum(lengths) for lengths in data.by_item(data.lengths)], kind="stable")
    batches = [[texts[index] for index in order[at : at + CPU_ROWS]] for at in range(0, len(texts), CPU_ROWS)]
    each = seconds_for_each_text({0: predictor}, [batches[len(batches) // 2]], lambda: None, rounds=1)[0]
    count = min(len(batches), math.ceil(seconds / each / CPU_ROWS))
    return [text for at in range(count) for text in batches[int((at + 0.5) * len(batches) / count)]]


def seconds_for_each_text(
    predictors: Mapping[_K, Predictor], calls: list[list[Any]], beat: Callable[[], None], rounds: int = _ROUNDS
) -> dict[_K, float]:
    """Time each model on these calls' items. They take turns, since a shared machine's speed drifts."""
    timings: dict[_K, list[float]] = {key: [] for key in predictors}
    with _as_served():
        for _ in range(rounds):
            for key, predictor in predictors.items():
                answer = partial(_answers, predictor)
                answer(calls[0][:2])
                began = time.perf_counter()
                count = sum(len(answer(items)) for items in calls)
                timings[key].append((time.perf_counter() - began) / count)
                time.sleep(_SPINNING_SECONDS if predictor.backend == "onnx" else 0)
                beat()
    return {key: statistics.median(each) for key, each in timings.items()}


def _threads() -> int:
    return min(_MOST_THREADS, torch.get_num_threads())


@contextmanager
def _as_served() -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(_threads())
    try:
        with matmul.default_products():
            yield
    finally:
        torch.set_num_threads(before)


def _answers(predictor: Predictor, items: list[Any]) -> list[dict[str, Any]]:
    task = predictor.codec
    return list(map(task.answer, items, predictor.run(task, task.encode(items))))
