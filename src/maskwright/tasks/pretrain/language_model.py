"""Pretraining on a corpus: masked, causal and translation LM, with or without a sentence-pair objective."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from maskwright.config.schema import ResolvedSettings
from maskwright.data.corpus.audit import log_frequencies
from maskwright.data.corpus.store import Corpus
from maskwright.data.sampling import masking
from maskwright.data.sampling.packing import IGNORE, Layout, Rows
from maskwright.data.sampling.rng import Mixture
from maskwright.data.sampling.streams import pair_objective, streams
from maskwright.model import sampled_softmax
from maskwright.model.attention import gather_positions
from maskwright.model.model import Model
from maskwright.runtime.context import RunContext, Tensors
from maskwright.tasks.pretrain import evaluation, fill_mask
from maskwright.telemetry.events import Eval
from maskwright.training.task import Batch, as_tensors

# Any large number would keep the streams' seeds apart; stored runs depend on this one.
_STREAM_SEED_GAP = 7919
_LEAST_VALIDATION_TOKENS = 16_384


class LanguageModelTask:
    def __init__(self, corpus: Corpus, settings: ResolvedSettings) -> None:
        self.corpus = corpus
        self.settings = settings
        self.labels: list[str] = []
        self.streams = streams(corpus.train, settings, in_pairs=True)
        self.mixture = Mixture([stream.weight for stream in self.streams])
        self.masker = masking.Masker(corpus.vocabulary, settings.objective, corpus.counts)
        self.frequencies = np.exp(log_frequencies(corpus.counts))
        self.lm_objectives = list(dict.fromkeys(stream.objective for stream in self.streams))
        self.pair_objective = pair_objective(settings)

        entropy = float(-(self.frequencies * np.log(self.frequencies)).sum())
        self.loss_weights = dict.fromkeys(self.lm_objectives, 1.0)
        self.chance_loss = entropy * len(self.lm_objectives)
        if self.pair_objective:
            self.loss_weights[self.pair_objective] = 1.0
            self.chance_loss += math.log(2)

    def build_model(self) -> Model:
        return Model(self.settings.model, ["words", "pair"] if self.pair_objective else ["words"])

    def rows_per_epoch(self, seq_len: int) -> float:
        return sum(stream.per_epoch(stream.part, seq_len) for stream in self.streams)

    def batch(self, rows: range, mine: slice, seq_len: int) -> Batch:
        slots = seq_len if "clm" in self.lm_objectives else self.masker.slots(seq_len)
        num_candidates = sampled_softmax.num_candidates(self.settings, len(rows) * slots)
        if num_candidates and num_candidates < len(self.frequencies):
            # The candidates come from the whole update's targets, however it is split between ranks.
            whole = self._rows(np.array(rows), seq_len, slots)
            targets = whole["targets"][whole["targets"] != IGNORE]
            candidates = sampled_softmax.draw(targets, self.frequencies, num_candidates, self.settings.seed, rows.start)
            own = {name: values[mine] for name, values in whole.items()}
        else:
            candidates = {}
            own = self._rows(np.array(rows[mine]), seq_len, slots)
        tokens = int((own["documents"] > 0).sum())
        return Batch(as_tensors(own), self._count_targets(own), tokens, as_tensors(candidates))

    def _rows(self, numbers: np.ndarray, seq_len: int, slots: int) -> Rows:
        """Build these rows, each from the stream that the mixture deals it to."""
        stream_indices, numbers_in_stream = self.mixture(numbers)
        parts = []
        places = []
        for index in np.unique(stream_indices).tolist():
            here = np.flatnonzero(stream_indices == index)
            parts.append(self._stream_rows(index, numbers[here], numbers_in_stream[here], seq_len, slots))
            places.append(here)
        if len(parts) == 1:
            return parts[0]
        order = np.argsort(np.concatenate(places))
        return {name: np.concatenate([part[name] for part in parts])[order] for name in parts[0]}

    def _stream_rows(self, index: int, numbers: np.ndarray, in_stream: np.ndarray, seq_len: int, slots: int) -> Rows:
        """Build rows of one stream, with their targets in `slots` places."""
        settings = self.settings
        vocabulary = self.corpus.vocabulary
        stream = self.streams[index]
        layout = Layout(seq_len, vocabulary.ids, settings.seed + _STREAM_SEED_GAP * index, settings.model.languages)
        rows = stream.make(stream.part, in_stream, layout)
        if stream.objective == "clm":
            rows = masking.next_tokens(rows, vocabulary)
        else:
            rows = self.masker(rows, numbers, settings.seed)
        if spare := slots - rows["targets"].shape[1]:  # masked rows beside causal ones
            rows["targets"] = np.pad(rows["targets"], ((0, 0), (0, spare)), constant_values=IGNORE)
            rows["target_positions"] = np.pad(rows["target_positions"], ((0, 0), (0, spare)))
        rows["objective"] = np.full(len(numbers), self.lm_objectives.index(stream.objective))
        if "clm" in self.lm_objectives:
            rows["causal"] = np.full(len(numbers), stream.objective == "clm")
        return rows

    def _count_targets(self, rows: Rows) -> list[int]:
        per_row = (rows["targets"] != IGNORE).sum(1)
        counts = [int(per_row[rows["objective"] == index].sum()) for index in range(len(self.lm_objectives))]
        if self.pair_objective:
            counts.append(int((rows["pair_labels"] != IGNORE).sum()))
        return counts

    def losses(self, model: Model, rows: Tensors, candidates: Tensors) -> Tensor:
        fast = self.settings.fast
        positions = rows["target_positions"]
        # The pair head reads position 0, which is appended to the targets' positions.
        wanted = F.pad(positions, (0, 1)) if self.pair_objective else positions
        if fast.sparse_output:
            states = model(rows, wanted) if fast.sparse_last_block else gather_positions(model(rows), wanted)
            lm_losses = model.lm_losses(states[:, : positions.shape[1]], rows["targets"], candidates)
        else:
            all_states = model(rows)
            states = gather_positions(all_states, wanted)
            logits = gather_positions(model.lm_logits(all_states), positions)
            lm_losses = sampled_softmax.cross_entropies(logits, rows["targets"])
        row_losses = lm_losses.sum(1)
        sums = [(row_losses * (rows["objective"] == index)).sum() for index in range(len(self.lm_objectives))]
        if self.pair_objective:
            sums.append(F.cross_entropy(model.pair_logits(states[:, -1]), rows["pair_labels"], reduction="sum"))
        return torch.stack(sums)

    def evaluate(self, model: Model, context: RunContext, micro_batch: int, step: int) -> Eval:
        tokens = max(_LEAST_VALIDATION_TOKENS, 4 * self.settings.batch_size * self.settings.seq_len)
        return evaluation.evaluate(model, self.corpus, self.settings, context, micro_batch, step, tokens)

    def samples(self, model: Model, context: RunContext) -> list[dict[str, Any]]:
        return fill_mask.validation_samples(model, self.corpus, self.settings, context)
