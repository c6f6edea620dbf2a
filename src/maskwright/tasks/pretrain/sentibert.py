"""SentiBERT's pretraining: masked LM that favours opinion words, beside the sentiment of every phrase."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from maskwright.config.schema import Settings
from maskwright.data.corpus.store import Corpus, is_corpus
from maskwright.data.readers import format_of
from maskwright.data.readers.lexicon import opinion_words
from maskwright.data.readers.sources import find_sources
from maskwright.data.readers.trees import UNLABELLED, Tree, read_trees
from maskwright.data.sampling import masking
from maskwright.data.sampling.packing import IGNORE
from maskwright.data.sampling.rng import uniform
from maskwright.errors import InputError
from maskwright.model.attention import gather_positions
from maskwright.model.model import Model
from maskwright.tasks.finetune.base import SupervisedAdapter, collate, count_targets, label_loss
from maskwright.tasks.finetune.phrases import LABELS, Phrases, phrase_logits
from maskwright.tasks.pretrain import evaluation
from maskwright.telemetry.events import Eval
from maskwright.telemetry.log import Log
from maskwright.training.task import Batch, RunContext, Tensors, as_tensors

_HELD_OUT_SHARE = 0.05


class SentiBertTask(SupervisedAdapter):
    def __init__(self, corpus: Corpus, settings: Settings, context: RunContext) -> None:
        problem, (train, valid) = Phrases(LABELS[settings.classes], corpus.vocabulary, settings), _trees(settings)
        fixed = context.device.kind == "xla"
        super().__init__(
            problem, problem.encode(train), problem.encode(valid), settings, corpus.vocabulary.ids["pad"], fixed
        )
        self.corpus, self.objectives = corpus, ["mlm", "phrases"]
        self.phrase_chance = self.chance_loss
        self.chance_loss += corpus.index["audit"]["baseline"]
        self.masker = masking.Masker(corpus.vocabulary, settings.objective, corpus.counts)
        opinions = opinion_words(Path(settings.objective.lexicon).expanduser()) if settings.objective.lexicon else set()
        for tree, row in zip(train, self.train.rows, strict=True):
            row["opinion"] = np.array([word.lower() in opinions for word in tree.words])[row["words"]]
        if opinions:
            share = np.concatenate([row["opinion"][1:-1] for row in self.train.rows]).mean()
            context.log.note(f"The lexicon has {len(opinions):,} opinion words, which make {share:.0%} of the tokens.")

    def batch(self, rows: range, mine: slice, seq_len: int) -> Batch:
        own = self.rows(rows, mine)
        boost = np.where(own["opinion"], self.settings.objective.lexicon_boost, 1.0)
        own = self.masker(own, np.array(rows[mine]), self.settings.seed, boost)
        targets = [int((own["targets"] != IGNORE).sum()), count_targets(own)]
        return Batch(as_tensors(own), targets, int(own["documents"].sum()))

    def losses(self, model: Model, rows: Tensors, shortcuts: Tensors) -> Tensor:
        states = model.encoder(rows)
        logits = model.word_logits(gather_positions(states, rows["target_positions"]))
        words = F.cross_entropy(logits.flatten(0, 1), rows["targets"].flatten(), reduction="sum")
        return torch.stack([words, label_loss(phrase_logits(model, states, rows).float(), rows)])

    def evaluate(self, model: Model, context: RunContext, micro_batch: int, step: int) -> Eval:
        phrases = super().evaluate(model, context, micro_batch, step)
        rows = collate(self.valid.rows[:512], self.settings, self.pad, None, self.fixed)
        words = evaluation.evaluate_rows(model, rows, self.corpus, context, micro_batch)
        scores = {"loss": phrases.loss, "baseline": self.phrase_chance, "accuracy": phrases.accuracy}
        objectives = {"mlm": words, "phrases": scores}
        return replace(
            phrases, loss=words["loss"], baseline=words["baseline"], accuracy=words["accuracy"], objectives=objectives
        )


def _trees(settings: Settings) -> tuple[list[Tree], list[Tree]]:
    trees = _read(settings.text, settings)
    if settings.valid:
        return trees, _read([settings.valid], settings)
    draws = [float(uniform(" ".join(tree.words))[0]) for tree in trees]
    threshold = sorted(draws)[int(_HELD_OUT_SHARE * len(draws))]
    train, valid = (
        [tree for tree, draw in zip(trees, draws, strict=True) if (draw <= threshold) == held] for held in (False, True)
    )
    if not train:
        raise InputError("too-small", f"{settings.text[0]} has too few trees to hold any out.", "Give more trees.")
    return train, valid


def _read(names: list[str], settings: Settings) -> list[Tree]:
    fix = "Name files with one bracketed tree a line, like (3 (2 very) (3 good))."
    if is_corpus(Path(names[0])):
        raise InputError("corpus-layout", f"{names[0]} is a prepared corpus, which keeps no trees.", fix)
    trees: list[Tree] = []
    for source in find_sources(names, None, Log()):
        if format_of(source.path, settings.file_format, settings.encoding) != "trees":
            raise InputError("corpus-layout", f"The phrases objective needs trees, and {source.path} holds none.", fix)
        trees += read_trees(source.path, settings.encoding)
    if all(phrase.label == UNLABELLED for tree in trees for phrase in tree.phrases):
        raise InputError("corpus-layout", f"No phrase in {names[0]} has a sentiment from 0 to 4.", fix)
    return trees
