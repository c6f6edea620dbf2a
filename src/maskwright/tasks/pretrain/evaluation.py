"""The held-out measure: the loss at fixed `[MASK]` positions, beside guessing from word frequencies."""

import math
from collections import defaultdict
from functools import partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from maskwright.config.schema import Objective, Settings
from maskwright.data.corpus.audit import log_frequencies
from maskwright.data.corpus.store import Corpus
from maskwright.data.sampling import masking
from maskwright.data.sampling.packing import IGNORE, Layout, Rows
from maskwright.data.sampling.streams import Stream, pair_objective, streams
from maskwright.model.model import Model
from maskwright.telemetry.events import Eval
from maskwright.training.task import RunContext, Tensors, as_tensors

_MEASURE = Objective(mask_rate=0.15, mask_keep_random=[1, 0, 0])
# Only a model this close to the baseline is also tried on the wrong context.
_NEAR_BASELINE = 0.4


def evaluate(
    model: Model, corpus: Corpus, settings: Settings, context: RunContext, micro_batch: int, step: int, tokens: float
) -> Eval:
    """On up to `tokens` tokens of the held-out text: the same ones at every step, whatever the run's seed."""
    plain = settings.model_copy(update={"fast": settings.fast.model_copy(update={"unpadded": True})})
    sources = streams(corpus.valid, plain, in_pairs=False)
    totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(5))
    for stream in sources:
        rows = _rows(stream, corpus, settings, max(4096, tokens / len(sources)))
        sums = _sums(model, rows, corpus, _counts(stream, corpus), context, micro_batch)
        by_language = [f"{stream.objective}/{'-'.join(stream.languages)}"] if stream.languages else []
        for name in (stream.objective, *by_language):
            totals[name] += sums
    objectives = {name: _averages(sums) for name, sums in totals.items()}
    if pair := pair_objective(settings):
        objectives |= _pair_scores(pair, model, corpus, settings, context, micro_batch, tokens)
    main = objectives[sources[0].objective]
    return Eval(
        step=step, loss=main["loss"], baseline=main["baseline"], accuracy=main["accuracy"], objectives=objectives
    )


def evaluate_rows(model: Model, rows: Rows, corpus: Corpus, context: RunContext, micro_batch: int) -> dict[str, float]:
    """The same measure on rows that do not come from the corpus's own held-out part."""
    masked = masking.Masker(corpus.vocabulary, _MEASURE, corpus.counts)(rows, np.arange(len(rows["ids"])), 0)
    return _averages(_sums(model, masked, corpus, corpus.counts, context, micro_batch))


def _sums(
    model: Model, rows: Rows, corpus: Corpus, counts: np.ndarray, context: RunContext, micro_batch: int
) -> np.ndarray:
    """Targets, loss, baseline, right answers, and the loss in the wrong context."""
    measure = partial(word_measures, model)
    targets = rows["targets"][rows["targets"] != IGNORE]
    baseline = -log_frequencies(counts)[targets].sum()
    loss, correct = context.add_up(as_tensors(rows), micro_batch, measure)
    wrong = math.nan
    if loss > baseline - _NEAR_BASELINE * len(targets):
        wrong = context.add_up(as_tensors(_wrong_context(rows, corpus)), micro_batch, measure)[0]
    return np.array([len(targets), loss, baseline, correct, wrong])


def word_measures(model: Model, rows: Tensors) -> Tensor:
    logits = model.word_logits(model.encoder(rows, rows["target_positions"]))
    return class_measures(logits.flatten(0, 1), rows["targets"].flatten())


def class_measures(logits: Tensor, labels: Tensor) -> Tensor:
    """The summed loss, and the number of right answers."""
    loss = F.cross_entropy(logits.float(), labels, reduction="sum")
    return torch.stack([loss, (logits.argmax(-1) == labels).sum().float()])


def _averages(sums: np.ndarray) -> dict[str, float]:
    loss, baseline, accuracy, wrong = (sums[1:] / max(1, sums[0])).tolist()
    scores = {"loss": loss, "baseline": baseline, "accuracy": accuracy, "perplexity": math.exp(min(loss, 50))}
    return scores | {"targets": float(sums[0])} | ({} if math.isnan(wrong) else {"wrong_context": wrong})


def _rows(stream: Stream, corpus: Corpus, settings: Settings, tokens: float) -> Rows:
    length = settings.seq_len
    numbers = np.arange(math.ceil(min(stream.per_epoch(stream.part, length), tokens / length)))
    rows = stream.make(stream.part, numbers, Layout(length, corpus.vocabulary.ids, 0, settings.model.languages))
    if stream.objective == "clm":
        return masking.next_tokens(rows, corpus.vocabulary) | {"causal": np.ones(len(numbers), bool)}
    return masking.Masker(corpus.vocabulary, _MEASURE, stream.part.counts)(rows, numbers, 0)


def _counts(stream: Stream, corpus: Corpus) -> np.ndarray:
    """Word counts of the training text in the same language, or of the text itself if there is no training text."""
    group = stream.part.group
    alike = [
        p
        for p in corpus.train
        if (p.group.language, p.group.aligned_language) == (group.language, group.aligned_language)
    ]
    return np.asarray(sum(part.counts for part in alike or corpus.train or corpus.valid))


def _wrong_context(rows: Rows, corpus: Corpus) -> Rows:
    """The same masks and targets among words from elsewhere."""
    ordinary = ~corpus.vocabulary.is_special[rows["ids"]]
    ids = rows["ids"].copy()
    ids[ordinary] = np.roll(ids[ordinary], ordinary.sum() // 2)
    return rows | {"ids": ids}


def _pair_scores(
    name: str, model: Model, corpus: Corpus, settings: Settings, context: RunContext, micro_batch: int, tokens: float
) -> dict[str, dict[str, float]]:
    def measure(rows: Tensors) -> Tensor:
        first = model.encoder(rows, torch.zeros_like(rows["ids"][:, :1]))
        return class_measures(model.pair_logits(first[:, 0]), rows["pair_labels"])

    sources = [stream for stream in streams(corpus.valid, settings, in_pairs=True) if stream.objective == "mlm"]
    count, sums = 0, np.zeros(2)
    for stream in sources:
        rows = _rows(stream, corpus, settings, tokens / len(sources))
        count += int((rows["pair_labels"] != IGNORE).sum())
        sums += context.add_up(as_tensors(rows), micro_batch, measure)
    if not count:
        return {}
    return {name: {"loss": sums[0] / count, "baseline": math.log(2), "accuracy": sums[1] / count, "targets": count}}


def samples(
    model: Model, corpus: Corpus, settings: Settings, context: RunContext, count: int = 8
) -> list[dict[str, Any]]:
    """Held-out passages with one word hidden, and the model's guesses."""
    vocabulary, stream = corpus.vocabulary, streams(corpus.valid, settings, in_pairs=False)[0]
    layout = Layout(settings.seq_len, vocabulary.ids, 0, settings.model.languages)
    rows = stream.make(stream.part, np.arange(count), layout)
    starts_word = vocabulary.word_edges[0]
    whole = starts_word[rows["ids"]] & np.roll(starts_word[rows["ids"]], -1, 1) & ~vocabulary.is_special[rows["ids"]]
    middle = (rows["documents"] > 0).sum(1, keepdims=True) // 2
    positions = (np.abs(np.arange(settings.seq_len) - middle) + settings.seq_len * ~whole).argmin(1)[:, None]
    hidden = rows["ids"].copy()
    np.put_along_axis(hidden, positions, vocabulary.ids["mask"], 1)
    inputs = context.device.to_device(as_tensors(rows | {"ids": hidden, "target_positions": positions}))
    guesses = (
        model.word_logits(model.encoder(inputs, inputs["target_positions"]))[:, 0, : vocabulary.size].topk(3).indices
    )
    decode = vocabulary.tokenizer.decode

    def around(ids: list[int], at: int) -> str:
        edges = [place for place in range(max(0, at - 14), min(len(ids), at + 16)) if starts_word[ids[place]]] or [at]
        return f"{decode(ids[edges[0] : at]).strip()} [MASK] {decode(ids[at + 1 : edges[-1]]).strip()}"

    return [
        {
            "text": around(ids, at),
            "answer": decode([ids[at]]).strip(),
            "guesses": [decode([guess]).strip() for guess in best],
        }
        for ids, (at,), best in zip(rows["ids"].tolist(), positions.tolist(), guesses.tolist(), strict=True)
    ]
