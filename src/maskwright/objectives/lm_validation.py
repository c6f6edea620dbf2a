"""What a masked LM is judged by: its loss at fixed `[MASK]` positions, beside word frequencies'; and its guesses."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from operator import attrgetter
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
class Validation:
    """Scores models on the same masked rows at every step, whatever the run's seed. All ranks do so together."""

    corpus: Corpus
    settings: Settings
    context: RunContext
    micro_batch: int

    @torch.no_grad()
    def evaluate(self, model: Model, step: int, tokens: float) -> Eval:
        """Score the model on up to `tokens` validation tokens."""
        sources = self._packed_streams()
        totals: dict[str, Counter[str]] = defaultdict(Counter)
        for stream in sources:
            rows = self._masked_rows(stream, max(_LEAST_TOKENS_PER_STREAM, tokens / len(sources)))
            sums = self._measure(model, rows, _token_counts(stream, self.corpus))
            totals[stream.objective].update(sums)
            if stream.languages:
                totals[f"{stream.objective}/{'-'.join(stream.languages)}"].update(sums)
        objectives = {name: _averages(sums) for name, sums in totals.items()}
        # A row has only one pair label, so a longer run is scored on more rows.
        pair_rows = min(_MOST_PAIR_ROWS, _PAIR_ROW_SHARE * step * (self.settings.batch_size or 0))
        pair_tokens = max(tokens, pair_rows * self.settings.seq_len)
        if (pair := pair_objective(self.settings)) and (scores := self._pair_scores(model, pair_tokens)):
            objectives[pair] = scores
        main = objectives[sources[0].objective]
        return Eval(
            step=step, loss=main["loss"], baseline=main["baseline"], accuracy=main["accuracy"], objectives=objectives
        )

    def evaluate_rows(self, model: Model, rows: Rows) -> dict[str, float]:
        """Take the same measure on rows that do not come from the corpus's validation split."""
        masker = masking.Masker(self.corpus.vocabulary, _VALIDATION_MASKING, self.corpus.counts)
        return _averages(self._measure(model, masker(rows, np.arange(len(rows["ids"])), seed=0), self.corpus.counts))

    def rows(self, tokens: float) -> Rows:
        """Return up to `tokens` validation tokens in masked rows, from all streams."""
        sources = self._packed_streams()
        parts = [self._masked_rows(stream, tokens / len(sources)) for stream in sources]
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def _packed_streams(self) -> list[Stream]:
        unpadded = self.settings.fast.model_copy(update={"unpadded": True})
        return streams(self.corpus.valid, self.settings.model_copy(update={"fast": unpadded}), in_pairs=False)

    def _masked_rows(self, stream: Stream, tokens: float) -> Rows:
        vocabulary = self.corpus.vocabulary
        length = self.settings.seq_len
        numbers = np.arange(math.ceil(min(stream.per_epoch(stream.part, length), tokens / length)))
        rows = stream.rows(numbers, length, vocabulary, 0, self.settings.model.languages)
        if stream.objective == "clm":
            return masking.next_tokens(rows, vocabulary) | {"causal": np.ones(len(numbers), bool)}
        return masking.Masker(vocabulary, _VALIDATION_MASKING, stream.part.counts)(rows, numbers, seed=0)

    def _measure(self, model: Model, rows: Rows, counts: np.ndarray) -> dict[str, float]:
        """Return sums over the targets. `wrong_context` is the loss among words from elsewhere, or NaN."""

        def measure(batch: Tensors) -> Tensor:
            logits = model.lm_logits(model(batch, batch["target_positions"]))
            return _loss_and_correct(logits.flatten(0, 1), batch["targets"].flatten())

        targets = rows["targets"][rows["targets"] != IGNORE]
        count = len(targets)
        baseline = float(-log_frequencies(counts)[targets].sum())
        loss, correct = self.context.sum_over_rows(as_tensors(rows), self.micro_batch, measure)
        wrong = math.nan
        if loss > baseline - _NEAR_BASELINE * count:
            moved = _wrong_context(rows, self.corpus)
            wrong, _ = self.context.sum_over_rows(as_tensors(moved), self.micro_batch, measure)
        return {"loss": loss, "baseline": baseline, "accuracy": correct, "wrong_context": wrong, "targets": count}

    def _pair_scores(self, model: Model, tokens: float) -> dict[str, float] | None:
        """Score the sentence-pair objective. Returns None if the validation text has no pairs."""

        def measure(batch: Tensors) -> Tensor:
            return _loss_and_correct(model.outputs(batch, "pair")[:, 0], batch["pair_labels"])

        sources = [each for each in streams(self.corpus.valid, self.settings, in_pairs=True) if each.objective == "mlm"]
        sums = np.zeros(2)
        targets = 0
        for stream in sources:
            rows = self._masked_rows(stream, tokens / len(sources))
            sums += self.context.sum_over_rows(as_tensors(rows), self.micro_batch, measure)
            targets += int((rows["pair_labels"] != IGNORE).sum())
        if not targets:
            return None
        loss, accuracy = (sums / targets).tolist()
        return {"loss": loss, "baseline": math.log(2), "accuracy": accuracy, "targets": targets}


def _averages(sums: Mapping[str, float]) -> dict[str, float]:
    scores = {name: total / max(1, sums["targets"]) for name, total in sums.items()}
    if math.isnan(scores["wrong_context"]):
        del scores["wrong_context"]
    return scores | {"perplexity": math.exp(min(scores["loss"], 50)), "targets": float(sums["targets"])}


def _loss_and_correct(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the summed loss, and the number of right answers."""
    loss = F.cross_entropy(logits.float(), labels, reduction="sum")
    return torch.stack([loss, (logits.argmax(-1) == labels).sum().float()])


def _token_counts(stream: Stream, corpus: Corpus) -> np.ndarray:
    """Return the counts in the training text of the same language; without training text, in the text itself."""
    languages = attrgetter("group.language", "group.aligned_language")
    same_language = [part for part in corpus.train if languages(part) == languages(stream.part)]
    return np.asarray(sum(part.counts for part in same_language or corpus.train or corpus.valid))


def _wrong_context(rows: Rows, corpus: Corpus) -> Rows:
    """Return the same masks and targets among words from elsewhere."""
    ordinary = ~corpus.vocabulary.is_special[rows["ids"]]
    ids = rows["ids"].copy()
    ids[ordinary] = np.roll(ids[ordinary], ordinary.sum() // 2)
    return rows | {"ids": ids}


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
    samples = []
    for row, (position,), best in zip(ids.tolist(), positions.tolist(), logits.topk(3).indices.tolist(), strict=True):
        answer, *guessed = (vocabulary.tokenizer.decode([token]).strip() for token in (row[position], *best))
        samples.append({"text": _excerpt(row, position, vocabulary), "answer": answer, "guesses": guessed})
    return samples


def _excerpt(ids: list[int], position: int, vocabulary: Vocabulary) -> str:
    """Return the whole words around a position, with `[MASK]` in its place."""
    starts_word = vocabulary.word_edges[0]
    nearby = range(max(0, position + 1 - _CONTEXT_TOKENS), min(len(ids), position + 1 + _CONTEXT_TOKENS))
    word_starts = [place for place in nearby if starts_word[ids[place]]] or [position]
    before = vocabulary.tokenizer.decode(ids[word_starts[0] : position]).strip()
    after = vocabulary.tokenizer.decode(ids[position + 1 : word_starts[-1]]).strip()
    return f"{before} [MASK] {after}"
