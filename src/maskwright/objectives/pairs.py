"""Runs the `embed` task in the trainer."""

import numpy as np
from torch import Tensor

from maskwright.config.schema import ResolvedSettings
from maskwright.data.sampling.rng import shuffled
from maskwright.errors import InputError
from maskwright.model.model import Model
from maskwright.objectives.contrastive import Contrastive, Example, spread
from maskwright.objectives.packed_texts import Text
from maskwright.runtime.context import RunContext
from maskwright.tasks import analysis
from maskwright.tasks.dataset import Dataset
from maskwright.tasks.examples import Examples
from maskwright.telemetry.events import Eval
from maskwright.training.objective import ExampleSizes


class Pairs(Contrastive):
    def __init__(self, examples: Examples, settings: ResolvedSettings) -> None:
        task, train, valid, *_ = examples
        super().__init__(settings, task.vocabulary.ids["pad"], "embed")
        self.task = task
        self.train = train
        self.valid = valid
        self._valid_examples = [_example(valid, index) for index in range(len(valid.row_counts))]
        self.chance_loss = self.loss_of_guessing(self.examples(range(8 * settings.batch_size)))
        if not self.chance_loss:
            message = f"A batch of {settings.batch_size} from {settings.text[0]} has nothing to contrast a pair with."
            raise InputError("too-small", message, "Give more different pairs, and a --batch-size of 16 or more.")

    @property
    def sizes(self) -> ExampleSizes:
        examples = len(self.valid.row_counts)
        return ExampleSizes(self.train.lengths.sum() / len(self.train.row_counts), examples, examples)

    def closing_weights(self, model: Model, context: RunContext, epochs: float) -> dict[str, Tensor]:
        return {}

    def refitted_head(self, model: Model, context: RunContext) -> dict[str, Tensor]:
        return {}

    def rows_per_epoch(self, seq_len: int) -> float:
        return len(self.train.row_counts)

    def examples(self, numbers: range) -> list[Example]:
        indices = shuffled(np.array(numbers), len(self.train.row_counts), self.settings.seed, "order")
        return [_example(self.train, index) for index in indices.tolist()]

    def evaluate(self, model: Model, context: RunContext, micro_batch: int, step: int) -> Eval:
        vectors = self.embed(model, self._valid_examples, context)
        by_row = list(vectors.reshape(-1, vectors.shape[2]))
        scores = self.task.score(self.train, self.valid, by_row)
        return Eval(
            step=step,
            loss=self.mean_loss(vectors, self._valid_examples),
            baseline=self.loss_of_guessing(self._valid_examples),
            accuracy=next(iter(scores.metrics.values())),
            metrics=scores.metrics,
            trivial_metrics=scores.trivial,
            vector_spread=spread(vectors),
            analysis=analysis.summary(self.task, self.valid, by_row),
        )


def _example(data: Dataset, index: int) -> Example:
    columns = data.row_counts[0]
    rows = data.rows[index * columns : (index + 1) * columns]
    score = float(rows[0]["labels"][0])
    identities = [int(row["identity"].view(np.int64)[0]) for row in rows]
    return Example([Text.of(row) for row in rows], identities, None if np.isnan(score) else score)
