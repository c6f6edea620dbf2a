"""Contrastive pretraining on unlabelled documents: two random crops of one document are a pair."""

from collections.abc import Sequence

import numpy as np

from maskwright.config.schema import ResolvedSettings
from maskwright.data.corpus.store import Corpus, Partition
from maskwright.data.sampling.rng import Mixture, shuffled, uniform
from maskwright.errors import InputError
from maskwright.model.model import Model
from maskwright.objectives.contrastive import Contrastive, Example, spread
from maskwright.runtime.context import RunContext
from maskwright.tasks.embed import Embed, Text, identity, ranks, unit
from maskwright.telemetry.events import Eval

_VALIDATION_PAIRS = 256
# Documents that start with the same tokens are taken for copies.
_IDENTIFYING_TOKENS = 256


class Crops(Contrastive):
    def __init__(self, corpus: Corpus, settings: ResolvedSettings, context: RunContext) -> None:
        super().__init__(settings, corpus.vocabulary.ids["pad"], "contrastive")
        self.corpus = corpus
        task = Embed([], corpus.vocabulary, settings)
        # A crop goes after the prompt in each: [CLS], any prompt, [SEP].
        self._frames = [task.tokenized([""], role)[0] for role in ("query", "document")]
        self._valid = self._pairs(corpus.valid, np.arange(_VALIDATION_PAIRS), seed=0)
        self.chance_loss = self.loss_of_guessing(self.examples(range(settings.batch_size)))
        if not (self.chance_loss and self.loss_of_guessing(self._valid)):
            message = f"{settings.text[0]} has too few documents to train on or to hold out: others are the negatives."
            raise InputError("too-small", message, "Give hundreds of documents, and see --documents and --batch-size.")

    def rows_per_epoch(self, seq_len: int) -> float:
        return sum(map(self._pairs_per_epoch, self.corpus.train))

    def examples(self, numbers: range) -> list[Example]:
        return self._pairs(self.corpus.train, np.array(numbers), self.settings.seed)

    def _pairs_per_epoch(self, part: Partition) -> int:
        return max(1, part.num_tokens // self.settings.embedding.passage_tokens[1], part.num_documents)

    def _pairs(self, parts: Sequence[Partition], numbers: np.ndarray, seed: int) -> list[Example]:
        mixture = Mixture([part.num_tokens * part.group.weight for part in parts])
        part_indices, in_part = mixture(numbers)
        pairs: dict[int, Example] = {}
        for index in np.unique(part_indices).tolist():
            here = np.flatnonzero(part_indices == index)
            pairs.update(zip(here.tolist(), self._pairs_of(parts[index], in_part[here], seed), strict=True))
        return [pairs[place] for place in range(len(numbers))]

    def _pairs_of(self, part: Partition, numbers: np.ndarray, seed: int) -> list[Example]:
        """Crop twice near each anchor. An epoch draws one anchor from each equal stretch of the tokens."""
        per_epoch = self._pairs_per_epoch(part)
        fractions = (shuffled(numbers, per_epoch, seed, "order") + uniform(seed, "anchor", numbers)) / per_epoch
        anchors = part.documents[0] + (fractions * part.num_tokens).astype(np.int64).clip(max=part.num_tokens - 1)
        documents = np.searchsorted(part.documents, anchors, "right") - 1
        draws = uniform(seed, "crops", numbers[:, None], np.arange(4)).reshape(-1, 2, 2)
        embedding = self.settings.embedding
        # In a long document, crops from far apart would have little in common.
        reach = self.settings.seq_len
        pairs = []
        for anchor, document, draw in zip(anchors, documents, draws, strict=True):
            start, end = part.documents[document : document + 2]
            first = max(start, min(anchor - reach // 2, end - reach))
            window = part.tokens[first : min(end, first + reach)]
            lengths = (embedding.query_tokens, embedding.passage_tokens)
            crops = [self._crop(window, *each) for each in zip(self._frames, lengths, draw, strict=True)]
            source = identity(part.tokens[start : min(end, start + _IDENTIFYING_TOKENS)].tobytes())
            pairs.append(Example(crops, [source, source]))
        return pairs

    def _crop(self, window: np.ndarray, frame: Text, lengths: list[int], draw: np.ndarray) -> Text:
        least, most = lengths
        length = min(least + int(draw[0] * (most - least + 1)), len(window), self.settings.seq_len - len(frame.ids))
        start = int(draw[1] * (len(window) - length + 1))
        place = len(frame.ids) - len(self.corpus.vocabulary.frame[1])
        return Text(np.insert(frame.ids, place, window[start : start + length]), frame.unpooled)

    def evaluate(self, model: Model, context: RunContext, micro_batch: int, step: int) -> Eval:
        """Score how often a short crop is nearest to its own long one, among those of all validation documents."""
        vectors = self.embed(model, self._valid, context)
        found, candidates = ranks(unit(vectors), np.array([example.identities for example in self._valid]))
        accuracy = float(np.mean(found == 1))
        return Eval(
            step=step,
            loss=self.mean_loss(vectors, self._valid),
            baseline=self.loss_of_guessing(self._valid),
            accuracy=accuracy,
            metrics={"accuracy": accuracy},
            trivial_metrics={"accuracy": float(np.mean(1 / candidates))},
            vector_spread=spread(vectors),
        )
