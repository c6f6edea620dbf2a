"""Finds whether long texts give their label in their first or their last sentence, as a headline or a verdict does.

One sentence is a hundredth of such a text's mean. With a few hundred examples, an encoder memorises the rest long
before it finds that sentence. So a sentence that says more than the whole is read once more, by itself.
"""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from maskwright.data.readers.tables import Labelled
from maskwright.data.sampling.rng import hashed
from maskwright.tasks.examples import Examples
from maskwright.tasks.windows import key_sentence

# Guesses. It takes so many long texts, and this share of all; and a head's loss must fall to this share of the whole's.
_LEAST_TEXTS = 30
_LEAST_SHARE = 0.25
_CLEARLY_LOWER = 0.8
_MOST_TEXTS = 500


def choose(examples: Examples, whole_loss: float, head_loss: Callable[[Examples, str], float]) -> str | None:
    """Return which sentence it is, if either. `head_loss` fits a head on the frozen encoder, as gave `whole_loss`."""
    train = examples.train
    long = np.flatnonzero(np.array(train.row_counts) > 1)
    if len(long) < max(_LEAST_TEXTS, _LEAST_SHARE * len(train.row_counts)):
        return None
    items = [train.items[index] for index in long[np.argsort(hashed("key sentence", long))[:_MOST_TEXTS]]]
    losses = {}
    for which in ("first", "last"):
        sentences = examples.task.encode([_shortened(item, which) for item in items])
        losses[which] = head_loss(examples._replace(train=sentences), f"the texts' {which} sentences")
    best = min(losses, key=losses.__getitem__)
    return best if losses[best] < _CLEARLY_LOWER * whole_loss else None


def _shortened(item: Labelled, which: str) -> Labelled:
    if item.pair and len(item.pair) > len(item.text):
        return replace(item, pair=item.pair[key_sentence(item.pair, which)])
    return replace(item, text=item.text[key_sentence(item.text, which)])
