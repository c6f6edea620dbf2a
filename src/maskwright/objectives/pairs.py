"""Trains the `embed` task."""

import numpy as np

from maskwright.config.schema import ResolvedSettings
from maskwright.data.sampling.rng import shuffled
from maskwright.errors import InputError
from maskwright.model.model import Model
from maskwright.objectives.contrastive import Contrastive, Example, spread
from maskwright.runtime.context import RunContext
from maskwright.tasks.dataset import Dataset
from maskwright.tasks.embed import Text, identities
from maskwright.tasks.examples import Examples
from maskwright.telemetry.events import Eval
from maskwright.training.objective import ExampleSizes


class Pairs(Contrastive):
    has_noisy_loss = True

    def __init__(self, examples: Examples, settings: ResolvedSettings, context: RunContext) -> None:
        super().__init__(settings, examples.task.vocabulary.ids["pad"], "embed")
        self.data = examples
        self._valid = [_example(examples.valid, index) for index in range(len(examples.valid.items))]
        tokens_per_example = examples.train.lengths.sum() / len(examples.train.items)
        self.sizes = ExampleSizes(tokens_per_example, len(self._valid), len(self._valid))
        self.chance_loss = self.loss_of_guessing(self.examples(range(8 * settings.batch_size)))
        if not self.chance_loss:
            message = f"A batch of {settings.batch_size} from {settings.text[0]} has nothing to contrast a pair with."
            raise InputError("too-small", message, "Give more different pairs, and a --batch-size of 16 or more.")

    def rows_per_epoch(self, seq_len: int) -> float:
        return len(self.data.train.row_counts)

    def examples(self, numbers: range) -> list[Example]:
        indices = shuffled(np.array(numbers), len(self.data.train.row_counts), self.settings.seed, "order")
        return [_example(self.data.train, index) for index in indices.tolist()]

    def evaluate(self, model: Model, context: RunContext, micro_batch: int, step: int) -> Eval:
        vectors = self.embed(model, self._valid, context)
        return self.data.validation(
            list(np.concatenate(vectors)),
            step=step,
            loss=self.mean_loss(vectors, self._valid),
            baseline=self.loss_of_guessing(self._valid),
            vector_spread=spread(vectors),
        )


def _example(data: Dataset, index: int) -> Example:
    item = data.items[index]
    rows = data.rows[index * len(item.texts) : (index + 1) * len(item.texts)]
    return Example([Text(row["ids"], int(row["unpooled"][0])) for row in rows], identities(item), item.score)
