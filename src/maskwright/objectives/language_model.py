"""Pretraining on a corpus: masked, causal and translation LM, with or without a sentence-pair objective."""

import math
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from maskwright.config.schema import ResolvedSettings, Settings
from maskwright.data.corpus.audit import log_frequencies
from maskwright.data.corpus.store import Corpus
from maskwright.data.sampling import masking
from maskwright.data.sampling.masking import repeat_labels
from maskwright.data.sampling.packing import IGNORE, Rows
from maskwright.data.sampling.rng import Mixture
from maskwright.data.sampling.streams import pair_objective, streams
from maskwright.model import sampled_softmax
from maskwright.model.heads import Repeats, SentencePair
from maskwright.model.model import Model
from maskwright.objectives import pooled
from maskwright.objectives.lm_validation import Validation, validation_samples
from maskwright.runtime.context import RunContext, Tensors
from maskwright.telemetry.events import Eval
from maskwright.training.objective import Batch, Cost, Objective, as_tensors

# Any large number would keep the streams' seeds apart; stored runs depend on this one.
_STREAM_SEED_GAP = 7919
_LEAST_VALIDATION_TOKENS = 16_384


class LanguageModel(Objective):
    """The language-model objectives, and beside them repeat detection and the pooled loss.

    Masked LM gives a small model little reason to compare distant tokens, which is what tasks on pairs of texts need.
    Repeat detection asks each token whether it occurs again, as the token-document relation task of Sun et al.,
    "ERNIE 2.0" (2020) does. It reads the first layer, so that every later one can use the answer.
    """

    auxiliary_losses = ("repeats", "pooled")
    heads: list[str]

    def __init__(self, corpus: Corpus, settings: ResolvedSettings, context: RunContext) -> None:
        self.corpus = corpus
        self.settings = settings
        self.heads = ["words"]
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
            self.heads.append("pair")
        # The only layer of a model is also its last, which works at the targets alone.
        if settings.objective.repeat_weight and settings.model.depth > 1:
            self.loss_weights["repeats"] = settings.objective.repeat_weight
            self.heads.append("repeats")
        if settings.objective.pooled_weight:
            self.loss_weights["pooled"] = settings.objective.pooled_weight
        self.pooled_weights = pooled.token_weights(self.frequencies, corpus.vocabulary.is_special)
        self.validation_tokens = max(_LEAST_VALIDATION_TOKENS, 4 * settings.batch_size * settings.seq_len)

    @classmethod
    def cost(cls, settings: Settings, seq_len: int) -> Cost:
        predicted = 1.0 if "clm" in settings.objective.names else settings.objective.mask_rate
        read = predicted + pooled.WINDOW_SHARE * bool(settings.objective.pooled_weight)
        return Cost(read_share=read, scored_share=predicted)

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
        own = self.add_targets(own, np.array(rows[mine]))
        counts = self.count_targets(own)
        tokens = int((own["documents"] > 0).sum())
        return Batch(as_tensors(own), [counts[name] for name in self.loss_weights], tokens, as_tensors(candidates))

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
        seed = settings.seed + _STREAM_SEED_GAP * index
        rows = stream.rows(in_stream, seq_len, vocabulary, seed, settings.model.languages)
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

    def add_targets(self, rows: Rows, numbers: np.ndarray) -> Rows:
        """Add the targets that follow from the masked rows."""
        if "repeats" in self.heads:
            rows = rows | {"repeat_labels": repeat_labels(rows, self.corpus.vocabulary)}
        if "pooled" in self.loss_weights:
            rows = rows | pooled.windows(rows, numbers, self.settings.seed, self.pooled_weights)
        return rows

    def count_targets(self, rows: Rows) -> dict[str, int]:
        per_row = (rows["targets"] != IGNORE).sum(1)
        counts = {name: int(per_row[rows["objective"] == index].sum()) for index, name in enumerate(self.lm_objectives)}
        if self.pair_objective:
            counts[self.pair_objective] = int((rows["pair_labels"] != IGNORE).sum())
        if "repeats" in self.heads:
            counts["repeats"] = int((rows["repeat_labels"] != IGNORE).sum())
        return counts | {"pooled": len(per_row)}

    def losses(self, model: Model, rows: Tensors, candidates: Tensors) -> Tensor:
        targets = rows["target_positions"]
        window = rows.get("window_positions", targets[:, :0])
        # The pair head reads position 0, which comes last.
        wanted = F.pad(torch.cat([targets, window], 1), (0, int("pair" in self.heads)))
        first, states = model.encode(rows, wanted)
        row_losses = model.lm_losses(states[:, : targets.shape[1]], rows["targets"], candidates).sum(1)
        lm_objectives = self.loss_weights.keys() & {"mlm", "clm", "tlm"}
        sums = [(row_losses * (rows["objective"] == index)).sum() for index in range(len(lm_objectives))]
        if "pair" in self.heads:
            logits = model.head(SentencePair).logits(states[:, -1])
            sums.append(F.cross_entropy(logits, rows["pair_labels"], reduction="sum"))
        if "repeats" in self.heads:
            sums.append(binary_loss(model.head(Repeats).logits(first), rows["repeat_labels"]))
        if "pooled" in self.loss_weights:
            sums.append(pooled.loss(states.narrow(1, targets.shape[1], window.shape[1]), model.encoder.words, rows))
        return torch.stack(sums)

    def evaluate(self, model: Model, context: RunContext, micro_batch: int, step: int) -> Eval:
        validation = Validation(self.corpus, self.settings, context, micro_batch)
        return validation.evaluate(model, step, self.validation_tokens)

    def samples(self, model: Model, context: RunContext) -> list[dict[str, Any]]:
        return validation_samples(model, self.corpus, self.settings, context)


def binary_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Return the binary cross-entropy, summed over the labels that are not `IGNORE`."""
    losses = F.binary_cross_entropy_with_logits(logits.float(), labels.clamp(min=0).float(), reduction="none")
    return (losses * (labels != IGNORE)).sum()
