"""The objectives of embedding models: labelled `Pairs`, and `Crops` of unlabelled documents."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from maskwright.config.schema import ResolvedSettings
from maskwright.data.corpus.store import Corpus, Partition
from maskwright.data.sampling.packing import Rows
from maskwright.data.sampling.rng import Mixture, shuffled, uniform
from maskwright.errors import InputError
from maskwright.model.heads import finished, pool
from maskwright.model.model import Model
from maskwright.runtime.context import RunContext, Tensors
from maskwright.tasks import packer
from maskwright.tasks.batches import by_length
from maskwright.tasks.dataset import Dataset
from maskwright.tasks.embed import Embed, Text, are_right, identities, identity, ranks, unit
from maskwright.tasks.examples import Examples
from maskwright.telemetry.events import Eval
from maskwright.training.objective import Batch, CoupledObjective, ExampleSizes, as_tensors

# Short texts are packed into rows of this length: long enough to leave little padding, and still cheap to attend over.
_LEAST_ROW = 64
_TEXTS_PER_PASS = 64
_VALIDATION_PAIRS = 256
# Documents that start with the same tokens are taken for copies.
_IDENTIFYING_TOKENS = 256


class Example(NamedTuple):
    """A text, its match and any negatives; or two texts and the `score` of their likeness."""

    texts: list[Text]
    # For each text, a number that its duplicates share.
    identities: list[int]
    score: float | None = None


class Contrastive(CoupledObjective):
    """Text c of example e has the number e × columns + c. Vectors are [examples, columns, width]."""

    heads = ("embedding",)
    valid: list[Example]

    def __init__(self, settings: ResolvedSettings, pad_id: int, loss_name: str) -> None:
        self.settings = settings
        self.pad_id = pad_id
        self.loss_weights = {loss_name: 1.0}

    @abstractmethod
    def examples(self, numbers: range) -> list[Example]:
        """Return the training examples that have these row numbers."""

    def batch(self, rows: range, mine: slice, seq_len: int) -> Batch:
        examples = self.examples(rows)
        columns = len(examples[0].texts)
        own = [text for example in examples[mine] for text in example.texts]
        first = columns * range(len(rows))[mine].start
        packed = self._packed(own, range(first, first + len(own)), self.fixed_shapes)
        tokens = sum(len(text.ids) for text in own)
        return Batch(as_tensors(packed), [len(own) // columns], tokens, shared=_shared(examples))

    def _packed(self, texts: Sequence[Text], numbers: Sequence[int], fixed_shape: bool = False) -> Rows:
        """Pack texts into rows. `texts` [rows, slots] then holds their numbers, and -1 in empty slots."""
        settings = self.settings
        sizes = [len(text.ids) for text in texts]
        if settings.model.traits.is_stock:  # its attention cannot keep texts apart
            arrangement = packer.first_fit(sizes, max(sizes), slots=1)
        elif fixed_shape:
            arrangement = packer.fixed(sizes, settings.seq_len, len(texts))
        else:
            arrangement = packer.first_fit(sizes, 8 * math.ceil(max(*sizes, _LEAST_ROW) / 8))
        examples = [
            {"ids": text.ids, "is_pooled": np.arange(len(text.ids)) >= text.unpooled, "texts": np.array(number)}
            for text, number in zip(texts, numbers, strict=True)
        ]
        rows = packer.pack(examples, arrangement, self.pad_id, by_slot=["texts"])
        rows["owners"] = rows["documents"] * rows.pop("is_pooled")
        rows["languages"] = np.full_like(rows["ids"], settings.model.language_id(settings.language))
        return rows

    def layout(self, shared: Tensors) -> torch.Size:
        return shared["identities"].shape

    def vectors(self, model: Model, rows: Tensors) -> Tensor:
        return pool(model(rows), rows["owners"], rows["texts"].shape[1], self.settings.embedding.pooling)

    def example_losses(self, vectors: Tensor, shared: Tensors) -> Tensor:
        temperature = self.settings.embedding.temperature
        if "scores" in shared:
            return _ordering_losses(vectors, shared["scores"], temperature)
        return _ranking_losses(vectors, shared["identities"], temperature)

    @abstractmethod
    def scored(self, vectors: np.ndarray, **measured: Any) -> Eval:
        """Score the validation examples' vectors. `measured` has the event's other fields."""

    def evaluate(self, model: Model, context: RunContext, micro_batch: int, step: int) -> Eval:
        texts = [text for example in self.valid for text in example.texts]

        def embed(numbers: list[int]) -> dict[int, np.ndarray]:
            rows = self._packed([texts[number] for number in numbers], numbers)
            slots = self.vectors(model, context.device.to_device(as_tensors(rows))).cpu().numpy()
            is_text = rows["texts"] >= 0
            return dict(zip(rows["texts"][is_text].tolist(), slots[is_text], strict=True))

        lengths = np.array([len(text.ids) for text in texts])
        found = context.by_row(embed, by_length(range(len(texts)), lengths, _TEXTS_PER_PASS))
        pooled = torch.from_numpy(np.stack([found[number] for number in range(len(texts))]))
        flat = finished(pooled, self.settings.embedding).numpy()
        vectors = flat.reshape(len(self.valid), -1, flat.shape[1])
        return self.scored(
            vectors,
            step=step,
            loss=self.mean_loss(vectors, self.valid),
            baseline=self.loss_of_guessing(self.valid),
            # One less the mean cosine between the vectors: 0 if they have collapsed into one.
            vector_spread=float(np.concatenate(unit(vectors)).var(0).sum()),
        )

    def mean_loss(self, vectors: np.ndarray, examples: Sequence[Example]) -> float:
        """Return the loss over batches of the training size."""
        size = self.settings.batch_size
        parts = [slice(start, start + size) for start in range(0, len(examples), size)]
        sums = [self.example_losses(torch.from_numpy(vectors[part]), _shared(examples[part])).sum() for part in parts]
        return math.fsum(map(float, sums)) / len(examples)

    def loss_of_guessing(self, examples: Sequence[Example]) -> float:
        """Return the loss of a model that gives every text the same vector."""
        return self.mean_loss(np.ones((len(examples), len(examples[0].texts), 1), np.float32), examples)


def _shared(examples: Sequence[Example]) -> dict[str, Tensor]:
    shared = {"identities": torch.tensor([example.identities for example in examples])}
    if examples[0].score is not None:
        shared["scores"] = torch.tensor([example.score for example in examples])
    return shared


def _ranking_losses(vectors: Tensor, identities: Tensor, temperature: float) -> Tensor:
    """Return each example's InfoNCE loss, with in-batch negatives (Henderson et al., 2017)."""
    vectors = F.normalize(vectors, dim=-1)
    candidates = vectors[:, 1:].transpose(0, 1).flatten(0, 1)
    is_left_out = are_right(identities).fill_diagonal_(False)
    logits = (vectors[:, 0] @ candidates.T / temperature).masked_fill(is_left_out, -torch.inf)
    return F.cross_entropy(logits, torch.arange(len(logits), device=logits.device), reduction="none")


def _ordering_losses(vectors: Tensor, scores: Tensor, temperature: float) -> Tensor:
    """Return CoSENT's loss (Huang et al., 2024) once for each pair: their cosines should be ordered as their scores."""
    cosines = F.cosine_similarity(vectors[:, 0], vectors[:, 1]) / temperature
    excesses = (cosines[:, None] - cosines).masked_fill(scores[:, None] >= scores, -torch.inf)
    return F.pad(excesses.flatten(), (0, 1)).logsumexp(0).expand(len(vectors))


class Pairs(Contrastive):
    """Trains the `embed` task."""

    has_noisy_loss = True

    def __init__(self, examples: Examples, settings: ResolvedSettings, context: RunContext) -> None:
        super().__init__(settings, examples.task.vocabulary.ids["pad"], "embed")
        self.data = examples
        self.valid = [_example(examples.valid, index) for index in range(len(examples.valid.items))]
        tokens_per_example = examples.train.lengths.sum() / len(examples.train.items)
        self.sizes = ExampleSizes(tokens_per_example, len(self.valid), len(self.valid))
        self.chance_loss = self.loss_of_guessing(self.examples(range(8 * settings.batch_size)))
        if not self.chance_loss:
            message = f"A batch of {settings.batch_size} from {settings.text[0]} has nothing to contrast a pair with."
            raise InputError("too-small", message, "Give more different pairs, and a --batch-size of 16 or more.")

    def rows_per_epoch(self, seq_len: int) -> float:
        return len(self.data.train.row_counts)

    def examples(self, numbers: range) -> list[Example]:
        indices = shuffled(np.array(numbers), len(self.data.train.row_counts), self.settings.seed, "order")
        return [_example(self.data.train, index) for index in indices.tolist()]

    def scored(self, vectors: np.ndarray, **measured: Any) -> Eval:
        return self.data.validation(list(np.concatenate(vectors)), **measured)


def _example(data: Dataset, index: int) -> Example:
    item = data.items[index]
    rows = data.rows[index * len(item.texts) : (index + 1) * len(item.texts)]
    return Example([Text(row["ids"], int(row["unpooled"][0])) for row in rows], identities(item), item.score)


class Crops(Contrastive):
    """Contrastive pretraining: two random crops of one document are a pair."""

    def __init__(self, corpus: Corpus, settings: ResolvedSettings, context: RunContext) -> None:
        super().__init__(settings, corpus.vocabulary.ids["pad"], "contrastive")
        self.corpus = corpus
        task = Embed([], corpus.vocabulary, settings)
        # A crop goes after the prompt in each: [CLS], any prompt, [SEP].
        self._frames = [task.tokenized([""], role)[0] for role in ("query", "document")]
        self.valid = self._pairs(corpus.valid, np.arange(_VALIDATION_PAIRS), seed=0)
        self.chance_loss = self.loss_of_guessing(self.examples(range(settings.batch_size)))
        if not (self.chance_loss and self.loss_of_guessing(self.valid)):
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

    def scored(self, vectors: np.ndarray, **measured: Any) -> Eval:
        """Score how often a short crop is nearest to its own long one, among those of all validation documents."""
        found, candidates = ranks(unit(vectors), np.array([example.identities for example in self.valid]))
        accuracy = float(np.mean(found == 1))
        by_chance = {"accuracy": float(np.mean(1 / candidates))}
        return Eval(accuracy=accuracy, metrics={"accuracy": accuracy}, trivial_metrics=by_chance, **measured)
