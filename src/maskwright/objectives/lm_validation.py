"""What a masked LM is judged by: its loss at fixed `[MASK]` positions, beside word frequencies'; and its guesses."""

import math
from collections import defaultdict
from dataclasses import astuple, dataclass
from functools import partial
from typing import Any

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
from maskwright.data.tokenizer.vocabulary import Vocabulary
from maskwright.errors import InputError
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
_SAMPLES = 8
_MOST_LANGUAGES = 30
# Shown on each side of a sample's hidden word.
_CONTEXT_TOKENS = 15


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


@torch.no_grad()
def guesses(
    model: Model, vocabulary: Vocabulary, text: str, top: int, language: str | None
) -> list[list[tuple[str, float]]]:
    """Return the likeliest tokens for each `[MASK]` in the text, with their probabilities."""
    ids = torch.tensor([vocabulary.tokenizer.encode(text.replace("[MASK]", vocabulary.token("mask"))).ids])
    positions = (ids[0] == vocabulary.ids["mask"]).nonzero().T
    if not positions.numel():
        raise InputError("bad-input", "The text has no [MASK].", 'Write it like "The capital of France is [MASK]."')
    if ids.numel() > model.config.max_positions:
        message = f"The text has {ids.numel()} tokens; the model reads {model.config.max_positions}."
        raise InputError("bad-input", message, "Shorten it.")
    inputs = {"ids": ids, "languages": torch.full_like(ids, model.config.language_id(language))}
    probabilities = model.lm_logits(model(inputs, positions))[0].softmax(-1)[:, : vocabulary.size]
    best = probabilities.topk(min(max(1, top), vocabulary.size))
    return [
        list(zip(map(vocabulary.text_of, tokens), chances, strict=True))
        for tokens, chances in zip(best.indices.tolist(), best.values.tolist(), strict=True)
    ]


def validation_samples(model: Model, corpus: Corpus, settings: Settings, context: RunContext) -> list[dict[str, Any]]:
    """Return validation passages of each language with one word hidden, with the word and the three best guesses."""
    sources = streams(corpus.valid, settings, in_pairs=False)
    same_objective = [stream for stream in sources if stream.objective == sources[0].objective]
    by_language = {tuple(stream.languages): stream for stream in same_objective}
    each = max(1, _SAMPLES // len(by_language))
    chosen = list(by_language.values())[:_MOST_LANGUAGES]
    return [sample for stream in chosen for sample in _samples(model, stream, each, corpus, settings, context)]


def _samples(
    model: Model, stream: Stream, count: int, corpus: Corpus, settings: Settings, context: RunContext
) -> list[dict[str, Any]]:
    vocabulary = corpus.vocabulary
    rows = stream.rows(np.arange(count), settings.seq_len, vocabulary, 0, settings.model.languages)
    ids = rows["ids"]

    # Hide the word nearest to the middle that is a single token.
    starts_word = vocabulary.word_edges[0][ids]
    is_whole_word = starts_word & np.roll(starts_word, -1, 1) & ~vocabulary.is_special[ids]
    middle = (rows["documents"] > 0).sum(1, keepdims=True) // 2
    distances = np.abs(np.arange(settings.seq_len) - middle)
    positions = np.where(is_whole_word, distances, distances + settings.seq_len).argmin(1, keepdims=True)
    masked = ids.copy()
    np.put_along_axis(masked, positions, vocabulary.ids["mask"], 1)

    inputs = context.device.to_device(as_tensors(rows | {"ids": masked, "target_positions": positions}))
    logits = model.lm_logits(model(inputs, inputs["target_positions"]))[:, 0, : vocabulary.size]
    decode = vocabulary.tokenizer.decode
    return [
        {
            "text": _excerpt(row, position, vocabulary),
            "answer": decode([row[position]]).strip(),
            "guesses": [decode([token]).strip() for token in best],
        }
        for row, position, best in zip(
            ids.tolist(), positions[:, 0].tolist(), logits.topk(3).indices.tolist(), strict=True
        )
    ]


def _excerpt(ids: list[int], position: int, vocabulary: Vocabulary) -> str:
    """Return the whole words around a position, with `[MASK]` in its place."""
    starts_word = vocabulary.word_edges[0]
    nearby = range(max(0, position + 1 - _CONTEXT_TOKENS), min(len(ids), position + 1 + _CONTEXT_TOKENS))
    word_starts = [place for place in nearby if starts_word[ids[place]]] or [position]
    before = vocabulary.tokenizer.decode(ids[word_starts[0] : position]).strip()
    after = vocabulary.tokenizer.decode(ids[position + 1 : word_starts[-1]]).strip()
    return f"{before} [MASK] {after}"
