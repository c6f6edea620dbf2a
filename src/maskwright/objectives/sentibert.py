"""SentiBERT's pretraining (Yin et al., 2020): masked LM that favours opinion words, beside phrase sentiment."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from maskwright.config.schema import ResolvedSettings, Settings
from maskwright.data.corpus.store import Corpus, is_corpus
from maskwright.data.readers import text
from maskwright.data.readers.sources import find_sources
from maskwright.data.readers.trees import UNLABELLED, Tree, opinion_words, read_trees
from maskwright.data.sampling.masking import Masker
from maskwright.data.sampling.packing import IGNORE
from maskwright.data.sampling.rng import uniform
from maskwright.errors import InputError
from maskwright.model import heads
from maskwright.model.attention import gather_positions
from maskwright.model.model import Model
from maskwright.objectives.lm_validation import Validation
from maskwright.objectives.supervised import Supervised, count_targets
from maskwright.runtime.context import RunContext, Tensors
from maskwright.tasks.batches import collate
from maskwright.tasks.dataset import PackedRows
from maskwright.tasks.examples import Examples
from maskwright.tasks.phrases import LABELS, Phrases
from maskwright.telemetry.events import Eval
from maskwright.telemetry.log import Log
from maskwright.training.objective import Batch, Cost, as_tensors

_VALIDATION_SHARE = 0.05
_TREES_FOR_MLM_VALIDATION = 512


class SentiBert(Supervised):
    has_noisy_loss = False

    def __init__(self, corpus: Corpus, settings: ResolvedSettings, context: RunContext) -> None:
        task = Phrases(LABELS[settings.classes], corpus.vocabulary, settings)
        train, valid = _split_trees(settings)
        examples = Examples(task, task.encode(train), task.encode(valid), held_out=[], sample=[])
        super().__init__(examples, settings, context)
        self.heads = ["words", "phrases"]
        self.corpus = corpus
        self.loss_weights = {"mlm": 1.0, "phrases": 1.0}
        self.phrase_chance_loss = self.chance_loss
        self.chance_loss += corpus.index["audit"]["baseline"]
        self.masker = Masker(corpus.vocabulary, settings.objective, corpus.counts)

        lexicon = settings.objective.lexicon
        opinions = opinion_words(Path(lexicon).expanduser()) if lexicon else set()
        rows = self.train.rows
        self.train.rows = PackedRows()
        for tree, row in zip(train, rows, strict=True):
            is_opinion = np.array([word.lower() in opinions for word in tree.words])
            self.train.rows.append(row | {"opinion": is_opinion[row["words"]]})
        if opinions:
            share = np.concatenate([row["opinion"][1:-1] for row in self.train.rows]).mean()
            context.log.note(f"The lexicon has {len(opinions):,} opinion words, which make {share:.0%} of the tokens.")

    @classmethod
    def cost(cls, settings: Settings, seq_len: int) -> Cost:
        return Cost(scored_share=settings.objective.mask_rate)

    def batch(self, rows: range, mine: slice, seq_len: int) -> Batch:
        own, count = self.rows(rows, mine)
        boost = np.where(own["opinion"], self.settings.objective.lexicon_boost, 1.0)
        own = self.masker(own, np.array(rows[mine][: len(boost)]), self.settings.seed, boost)
        own["targets"][count:] = IGNORE
        targets = [count_targets(own["targets"]), count_targets(own["labels"])]
        return Batch(as_tensors(own), targets, int(own["documents"][:count].sum()))

    def losses(self, model: Model, rows: Tensors, candidates: Tensors) -> Tensor:
        states = model(rows)
        logits = model.lm_logits(gather_positions(states, rows["target_positions"]))
        mlm_loss = F.cross_entropy(logits.flatten(0, 1), rows["targets"].flatten(), reduction="sum")
        phrase_loss = self.loss(model.head(heads.Phrases).logits(states, rows).float(), rows)
        return torch.stack([mlm_loss, phrase_loss])

    def evaluate(self, model: Model, context: RunContext, micro_batch: int, step: int) -> Eval:
        result = super().evaluate(model, context, micro_batch, step)
        phrases = {"loss": result.loss, "baseline": self.phrase_chance_loss, "accuracy": result.accuracy}
        rows = collate(self.valid.rows[:_TREES_FOR_MLM_VALIDATION], self.task, None, self.fixed_shapes)
        mlm = Validation(self.corpus, self.settings, context, micro_batch).evaluate_rows(model, rows)
        objectives = {"mlm": mlm, "phrases": phrases}
        return replace(
            result, loss=mlm["loss"], baseline=mlm["baseline"], accuracy=mlm["accuracy"], objectives=objectives
        )


def _split_trees(settings: Settings) -> tuple[list[Tree], list[Tree]]:
    """Return the training and validation trees. Without `valid`, a hash of their words chooses the second."""
    trees = _read_trees(settings.text, settings)
    if settings.valid:
        return trees, _read_trees([settings.valid], settings)
    draws = [float(uniform(" ".join(tree.words))[0]) for tree in trees]
    threshold = sorted(draws)[int(_VALIDATION_SHARE * len(draws))]
    train = [tree for tree, draw in zip(trees, draws, strict=True) if draw > threshold]
    valid = [tree for tree, draw in zip(trees, draws, strict=True) if draw <= threshold]
    if not train:
        raise InputError("too-small", f"{settings.text[0]} has too few trees to hold any out.", "Give more trees.")
    return train, valid


def _read_trees(names: list[str], settings: Settings) -> list[Tree]:
    fix = "Name files with one bracketed tree a line, like (3 (2 very) (3 good))."
    if is_corpus(Path(names[0])):
        raise InputError("corpus-layout", f"{names[0]} is a prepared corpus, which keeps no trees.", fix)
    trees: list[Tree] = []
    for source in find_sources(names, None, Log()):
        file = text.inspect(source, settings)
        if file.format != "trees":
            raise InputError("corpus-layout", f"The phrases objective needs trees, and {source.path} holds none.", fix)
        trees += read_trees(file)
    if all(phrase.label == UNLABELLED for tree in trees for phrase in tree.phrases):
        raise InputError("corpus-layout", f"No phrase in {names[0]} has a sentiment from 0 to 4.", fix)
    return trees
