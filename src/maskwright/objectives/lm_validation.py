"""Validation of a masked LM: the loss at fixed `[MASK]` positions, beside guessing from word frequencies."""

import math
from collections import defaultdict
from dataclasses import astuple, dataclass
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from maskwright.config.schema import ObjectiveSettings, Settings
from maskwright.data.corpus.audit import log_frequencies
from maskwright.data.corpus.store import Corpus
from maskwright.data.sampling import masking
from maskwright.data.sampling.packing import IGNORE, Rows
from maskwright.data.sampling.streams import Stream, pair_objective, streams
from maskwright.model.model import Model
from maskwright.runtime.context import RunContext, Tensors
from maskwright.telemetry.events import Eval
from maskwright.training.objective import as_tensors

_VALIDATION_MASKING = ObjectiveSettings(mask_rate=0.15, mask_keep_random=[1, 0, 0])
_LEAST_TOKENS_PER_STREAM = 4096
# Only a model this close to the baseline, in nats, is also tried on the wrong context.
_NEAR_BASELINE = 0.4
# Of the rows trained on so far. The most give an accuracy to about one point.
_PAIR_ROW_SHARE = 0.01
_MOST_PAIR_ROWS = 2048


@dataclass(frozen=True)
class _Sums:
    """Measures summed over targets."""

    targets: float = 0.0
    loss: float = 0.0
    baseline: float = 0.0
    correct: float = 0.0
    # The loss among words from elsewhere; NaN where it was not measured.
    wrong_context: float = 0.0

    def __add__(self, other: "_Sums") -> "_Sums":
        return _Sums(*(ours + theirs for ours, theirs in zip(astuple(self), astuple(other), strict=True)))

    def averages(self) -> dict[str, float]:
        count = max(1, self.targets)
        scores = {
            "loss": self.loss / count,
            "baseline": self.baseline / count,
            "accuracy": self.correct / count,
            "perplexity": math.exp(min(self.loss / count, 50)),
            "targets": float(self.targets),
        }
        if not math.isnan(self.wrong_context):
            scores["wrong_context"] = self.wrong_context / count
        return scores


@torch.no_grad()
def evaluate(
    model: Model, corpus: Corpus, settings: Settings, context: RunContext, micro_batch: int, step: int, tokens: float
) -> Eval:
    """Score the model on up to `tokens` validation tokens: the same ones at every step, whatever the run's seed."""
    sources = _packed_streams(corpus, settings)
    totals: dict[str, _Sums] = defaultdict(_Sums)
    for stream in sources:
        rows = _masked_rows(stream, corpus, settings, max(_LEAST_TOKENS_PER_STREAM, tokens / len(sources)))
        sums = _measure(model, rows, corpus, _token_counts(stream, corpus), context, micro_batch)
        totals[stream.objective] += sums
        if stream.languages:
            totals[f"{stream.objective}/{'-'.join(stream.languages)}"] += sums
    objectives = {name: sums.averages() for name, sums in totals.items()}
    pair = pair_objective(settings)
    # A row has only one pair label, so a longer run is scored on more rows.
    pair_rows = min(_MOST_PAIR_ROWS, _PAIR_ROW_SHARE * step * (settings.batch_size or 0))
    pair_tokens = max(tokens, pair_rows * settings.seq_len)
    if pair and (scores := _pair_scores(model, corpus, settings, context, micro_batch, pair_tokens)):
        objectives[pair] = scores
    main = objectives[sources[0].objective]
    return Eval(
        step=step, loss=main["loss"], baseline=main["baseline"], accuracy=main["accuracy"], objectives=objectives
    )


def validation_rows(corpus: Corpus, settings: Settings, tokens: float) -> Rows:
    """Return up to `tokens` validation tokens in masked rows, from all streams."""
    sources = _packed_streams(corpus, settings)
    parts = [_masked_rows(stream, corpus, settings, tokens / len(sources)) for stream in sources]
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def _packed_streams(corpus: Corpus, settings: Settings) -> list[Stream]:
    unpadded = settings.model_copy(update={"fast": settings.fast.model_copy(update={"unpadded": True})})
    return streams(corpus.valid, unpadded, in_pairs=False)


def evaluate_rows(model: Model, rows: Rows, corpus: Corpus, context: RunContext, micro_batch: int) -> dict[str, float]:
    """Take the same measure on rows that do not come from the corpus's validation split."""
    masker = masking.Masker(corpus.vocabulary, _VALIDATION_MASKING, corpus.counts)
    masked = masker(rows, np.arange(len(rows["ids"])), seed=0)
    return _measure(model, masked, corpus, corpus.counts, context, micro_batch).averages()


def _measure(
    model: Model, rows: Rows, corpus: Corpus, counts: np.ndarray, context: RunContext, micro_batch: int
) -> _Sums:
    measure = partial(_lm_loss_and_correct, model)
    targets = rows["targets"][rows["targets"] != IGNORE]
    baseline = float(-log_frequencies(counts)[targets].sum())
    loss, correct = context.sum_over_rows(as_tensors(rows), micro_batch, measure)
    wrong_context = math.nan
    if loss > baseline - _NEAR_BASELINE * len(targets):
        wrong_context, _ = context.sum_over_rows(as_tensors(_wrong_context(rows, corpus)), micro_batch, measure)
    return _Sums(len(targets), loss, baseline, correct, wrong_context)


def _lm_loss_and_correct(model: Model, rows: Tensors) -> Tensor:
    logits = model.lm_logits(model(rows, rows["target_positions"]))
    return _loss_and_correct(logits.flatten(0, 1), rows["targets"].flatten())


def _pair_loss_and_correct(model: Model, rows: Tensors) -> Tensor:
    return _loss_and_correct(model.outputs(rows, "pair")[:, 0], rows["pair_labels"])


def _loss_and_correct(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the summed loss, and the number of right answers."""
    loss = F.cross_entropy(logits.float(), labels, reduction="sum")
    return torch.stack([loss, (logits.argmax(-1) == labels).sum().float()])


def _masked_rows(stream: Stream, corpus: Corpus, settings: Settings, tokens: float) -> Rows:
    length = settings.seq_len
    numbers = np.arange(math.ceil(min(stream.per_epoch(stream.part, length), tokens / length)))
    rows = stream.rows(numbers, length, corpus.vocabulary, 0, settings.model.languages)
    if stream.objective == "clm":
        return masking.next_tokens(rows, corpus.vocabulary) | {"causal": np.ones(len(numbers), bool)}
    return masking.Masker(corpus.vocabulary, _VALIDATION_MASKING, stream.part.counts)(rows, numbers, seed=0)


def _token_counts(stream: Stream, corpus: Corpus) -> np.ndarray:
    """Return the counts in the training text of the same language; without training text, in the text itself."""
    group = stream.part.group
    same_language = [
        part
        for part in corpus.train
        if part.group.language == group.language and part.group.aligned_language == group.aligned_language
    ]
    return np.asarray(sum(part.counts for part in same_language or corpus.train or corpus.valid))


def _wrong_context(rows: Rows, corpus: Corpus) -> Rows:
    """Return the same masks and targets among words from elsewhere."""
    ordinary = ~corpus.vocabulary.is_special[rows["ids"]]
    ids = rows["ids"].copy()
    ids[ordinary] = np.roll(ids[ordinary], ordinary.sum() // 2)
    return rows | {"ids": ids}


def _pair_scores(
    model: Model, corpus: Corpus, settings: Settings, context: RunContext, micro_batch: int, tokens: float
) -> dict[str, float] | None:
    """Score the sentence-pair objective. Returns None if the validation text has no pairs."""
    sources = [stream for stream in streams(corpus.valid, settings, in_pairs=True) if stream.objective == "mlm"]
    total = _Sums()
    for stream in sources:
        rows = _masked_rows(stream, corpus, settings, tokens / len(sources))
        loss, correct = context.sum_over_rows(as_tensors(rows), micro_batch, partial(_pair_loss_and_correct, model))
        total += _Sums(targets=int((rows["pair_labels"] != IGNORE).sum()), loss=loss, correct=correct)
    if not total.targets:
        return None
    return {
        "loss": total.loss / total.targets,
        "baseline": math.log(2),
        "accuracy": total.correct / total.targets,
        "targets": int(total.targets),
    }
