"""A tagger's objective: the usual one, which ends by trading its precision against its recall."""

import math

import numpy as np
from torch import Tensor

from maskwright.config.schema import ResolvedSettings
from maskwright.data.readers.tag_schemes import OUTSIDE
from maskwright.model.model import Model
from maskwright.objectives.supervised import Supervised
from maskwright.runtime.context import RunContext
from maskwright.tasks.examples import Examples

# What is tried on the logit of `O`, given at least so many entities to judge by. Guesses.
_SHIFTS = np.linspace(-1.5, 1.5, 7)
_LEAST_ENTITIES = 100
_MOST_NOISE = 0.02
_VALIDATION_ROWS = 32


class Tags(Supervised):
    def __init__(self, examples: Examples, settings: ResolvedSettings, context: RunContext) -> None:
        super().__init__(examples, settings, context)
        self._entities = sum(len(item.spans) for item in self.valid.items)
        if settings.tagging > 1:
            # F1 by exact span jumps about by this much, and a tagger goes on gaining after its loss has stopped.
            noise = min(_MOST_NOISE, 0.5 / math.sqrt(max(1, self._entities)))
            self.sizes = self.sizes._replace(noise_at_the_end=noise)

    def closing_weights(self, model: Model, context: RunContext, epochs: float) -> dict[str, Tensor]:
        """Shift the logit of `O` to where F1 on the validation set is highest.

        The likeliest tags are not those with the best F1: they miss rare entities, and give too many broken ones.
        """
        settings = self.settings
        if settings.tagging == 1 or not settings.fit_head or OUTSIDE not in self.labels:
            return {}
        if self._entities < _LEAST_ENTITIES:
            return {}
        outputs, loss = self.validation_outputs(model.eval(), context, _VALIDATION_ROWS)
        if not math.isfinite(loss):
            return {}
        is_outside = np.array(self.labels) == OUTSIDE
        scores = []
        for shift in _SHIFTS:
            context.log.beat("weighing precision against recall")
            predictions = self.task.decode(self.valid, [logits + shift * is_outside for logits in outputs])
            scores.append(self.task.score(self.train, self.valid, predictions)["f1"])
        bias = model.state_dict()[name := f"{model.output_layer}.bias"].clone()
        bias[self.labels.index(OUTSIDE)] += best_shift(scores)
        return {name: bias}


def best_shift(scores: list[float]) -> float:
    """Return the top of a parabola through the scores, which a single lucky one moves little. Level ones give 0."""
    tried = np.linspace(_SHIFTS[0], _SHIFTS[-1], 31)
    smooth = np.polyval(np.polyfit(_SHIFTS, scores, 2), tried)
    return float(tried[np.argmax(smooth - 1e-4 * abs(tried))])
