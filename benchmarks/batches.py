"""How fast one core builds batches. To keep an H100 busy, a small model needs 5 million tokens a second."""

import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from common import made_up_corpus, table

from maskwright import recipes
from maskwright.config.request import make_settings, resolved
from maskwright.data.corpus.store import open_corpus
from maskwright.objectives.language_model import LanguageModel

TOKENS_PER_BATCH = 65_536
CHOICES = {"model.vocab_size": 30_522, "model.max_positions": 1024, "batch_size": 64, "lr": 1e-3}


def rates(out: Path) -> Iterator[list[object]]:
    corpus = open_corpus(made_up_corpus(out, 30_522))
    for name in ("modern", "roberta", "xlm", "bert", "albert"):
        recipe = recipes.load(name)
        row = [f"`{name}`"]
        task = LanguageModel(corpus, resolved(make_settings(recipe.sized("base")), CHOICES), context=None)
        task.batch(range(1), slice(None), 128)  # the first batch also makes tables of the vocabulary
        for length in (128, 512, 1024):
            rows, began = TOKENS_PER_BATCH // length, time.process_time()
            tokens = sum(task.batch(range(n * rows, (n + 1) * rows), slice(None), length).tokens for n in range(10))
            row.append(f"{tokens / (time.process_time() - began) / 1e6:.1f}")
        yield row


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        table(["Million tokens/s", "Length 128", "512", "1,024"], rates(Path(scratch)))
