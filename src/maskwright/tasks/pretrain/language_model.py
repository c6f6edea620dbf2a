"""Pretraining on a corpus: masked, causal and translation LM, with or without a sentence-pair objective."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from maskwright.config.schema import Settings
from maskwright.data.corpus.audit import log_frequencies
from maskwright.data.corpus.store import Corpus
from maskwright.data.sampling import masking
from maskwright.data.sampling.packing import IGNORE, Layout, Rows
from maskwright.data.sampling.rng import Mixture
from maskwright.data.sampling.streams import pair_objective, streams
from maskwright.model.attention import gather_positions
from maskwright.model.model import Model
from maskwright.tasks.pretrain import evaluation, sampled_softmax
from maskwright.telemetry.events import Eval
from maskwright.training.task import Batch, RunContext, Tensors, as_tensors


class LanguageModelTask:
    def __init__(self, corpus: Corpus, settings: Settings) -> None:
        self.corpus, self.settings = corpus, settings
        self.streams = streams(corpus.train, settings, in_pairs=True)
        self.mixture = Mixture([stream.weight for stream in self.streams])
        self.masker = masking.Masker(corpus.vocabulary, settings.objective, corpus.counts)
        self.word_objectives = list(dict.fromkeys(stream.objective for stream in self.streams))
        self.pair = pair_objective(settings)
        self.objectives = [*self.word_objectives, *([self.pair] if self.pair else [])]
        self.heads = ["words", "pair"] if self.pair else ["words"]
        self.frequencies = np.exp(log_frequencies(corpus.counts))
        entropy = float(-(self.frequencies * np.log(self.frequencies)).sum())
        self.chance_loss = entropy * len(self.word_objectives) + math.log(2) * bool(self.pair)

    def rows_per_epoch(self, seq_len: int) -> float:
        return sum(stream.per_epoch(stream.part, seq_len) for stream in self.streams)

    def batch(self, rows: range, mine: slice, seq_len: int) -> Batch:
        slots = seq_len if "clm" in self.word_objectives else self.masker.slots(seq_len)
        candidates = sampled_softmax.num_candidates(self.settings, len(rows) * slots)
        shortcuts = {}
        if candidates and candidates < len(self.frequencies):
            # The candidates come from the whole update's targets, however it is split between ranks.
            whole = self._rows(np.array(rows), seq_len, slots)
            targets = whole["targets"][whole["targets"] != IGNORE]
            shortcuts = sampled_softmax.draw(targets, self.frequencies, candidates, self.settings.seed, rows.start)
            own = {name: values[mine] for name, values in whole.items()}
        else:
            own = self._rows(np.array(rows[mine]), seq_len, slots)
        per_row = (own["targets"] != IGNORE).sum(1)
        counts = [int(per_row[own["objective"] == index].sum()) for index in range(len(self.word_objectives))]
        counts += [int((own["pair_labels"] != IGNORE).sum())] if self.pair else []
        return Batch(as_tensors(own), counts, int((own["documents"] > 0).sum()), as_tensors(shortcuts))

    def _rows(self, numbers: np.ndarray, seq_len: int, slots: int) -> Rows:
        vocabulary, settings = self.corpus.vocabulary, self.settings
        which, turns = self.mixture(numbers)
        pieces, places = [], []
        for index in np.unique(which).tolist():
            stream, here = self.streams[index], np.flatnonzero(which == index)
            layout = Layout(seq_len, vocabulary.ids, settings.seed + 7919 * index, settings.model.languages)
            rows = stream.make(stream.part, turns[here], layout)
            if stream.objective == "clm":
                rows = masking.next_tokens(rows, vocabulary)
            else:
                rows = self.masker(rows, numbers[here], settings.seed)
                if spare := slots - rows["targets"].shape[1]:
                    for name, filler in (("targets", IGNORE), ("target_positions", 0)):
                        rows[name] = np.pad(rows[name], ((0, 0), (0, spare)), constant_values=filler)
            rows["objective"] = np.full(len(here), self.word_objectives.index(stream.objective))
            if "clm" in self.word_objectives:
                rows["causal"] = np.full(len(here), stream.objective == "clm")
            pieces.append(rows)
            places.append(here)
        if len(pieces) == 1:
            return pieces[0]
        order = np.argsort(np.concatenate(places))
        return {name: np.concatenate([piece[name] for piece in pieces])[order] for name in pieces[0]}

    def losses(self, model: Model, rows: Tensors, shortcuts: Tensors) -> Tensor:
        fast, positions, targets = self.settings.fast, rows["target_positions"], rows["targets"]
        wanted = F.pad(positions, (0, 1)) if self.pair else positions  # the pair head reads position 0
        if not fast.sparse_output:
            every_state = model.encoder(rows)
            states, losses = (
                gather_positions(every_state, wanted),
                _each_loss(gather_positions(model.word_logits(every_state), positions), targets),
            )
        else:
            states = (
                model.encoder(rows, wanted) if fast.sparse_last_block else gather_positions(model.encoder(rows), wanted)
            )
            losses = model.encoder.compiled(_sparse_losses)(model, states[:, : positions.shape[1]], targets, shortcuts)
        sums = [(losses.sum(1) * (rows["objective"] == index)).sum() for index in range(len(self.word_objectives))]
        if self.pair:
            sums.append(F.cross_entropy(model.pair_logits(states[:, -1]), rows["pair_labels"], reduction="sum"))
        return torch.stack(sums)

    def evaluate(self, model: Model, context: RunContext, micro_batch: int, step: int) -> Eval:
        tokens = max(16_384, 4 * (self.settings.batch_size or 0) * self.settings.seq_len)
        return evaluation.evaluate(model, self.corpus, self.settings, context, micro_batch, step, tokens)

    def samples(self, model: Model, context: RunContext) -> list[dict[str, Any]]:
        return evaluation.samples(model, self.corpus, self.settings, context)


def _sparse_losses(model: Model, states: Tensor, targets: Tensor, shortcuts: Tensors) -> Tensor:
    if not shortcuts:
        return _each_loss(model.word_logits(states), targets)
    places = torch.where(targets == IGNORE, IGNORE, shortcuts["place"][targets.clamp(min=0)])
    losses = _each_loss(model.word_logits(states, shortcuts["candidates"], shortcuts["correction"]), places)
    return sampled_softmax.on_full_scale(losses, places, shortcuts["correction"])


def _each_loss(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="none").view_as(targets)


def adjacent_tokens(corpus: Corpus, limit: int = 4_000_000) -> np.ndarray:
    """Pairs [N, 2] from stretches spread evenly over the training text."""
    tokens, stretch = corpus.train[0].tokens, 16_384
    if len(tokens) <= limit:
        return np.stack([tokens[:-1], tokens[1:]], 1)
    starts = np.linspace(0, len(tokens) - stretch, limit // stretch).astype(np.int64)
    sample = np.stack([tokens[start : start + stretch] for start in starts])
    return np.stack([sample[:, :-1].ravel(), sample[:, 1:].ravel()], 1)
