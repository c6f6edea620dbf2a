"""Repeat detection, and the initial attention that it keeps."""

import numpy as np
import pytest
import torch
from helpers import MICRO, events

from maskwright import recipes
from maskwright.config.request import make_settings, resolved
from maskwright.data.corpus.store import open_corpus
from maskwright.data.sampling.masking import repeat_labels
from maskwright.data.sampling.packing import IGNORE
from maskwright.model import attention
from maskwright.model.attention_init import init_neighbour_heads
from maskwright.model.init import init_weights
from maskwright.model.matching_init import init_matching
from maskwright.model.model import Model

CLS = 2
MASK = 4


@pytest.mark.parametrize(
    ("documents", "segments", "expected"),
    [
        ([1] * 8, [0] * 8, [IGNORE, 1, 1, 1, IGNORE, 1, 0, IGNORE]),
        ([1] * 4 + [2] * 4, [0] * 8, [IGNORE, 1, 1, 0, IGNORE, 0, 0, IGNORE]),
        ([1] * 8, [0] * 4 + [1] * 4, [IGNORE, 0, 0, 1, IGNORE, 1, 0, IGNORE]),
    ],
    ids=["one document", "two documents", "a pair"],
)
def test_labels(corpus, documents, segments, expected):
    ids = [CLS, 50, 50, 60, MASK, 60, 70, MASK]
    rows = {"ids": np.array([ids] * 2), "documents": np.array([documents] * 2), "segments": np.array([segments] * 2)}
    assert repeat_labels(rows, open_corpus(corpus).vocabulary).tolist() == [expected] * 2


def test_the_auxiliary_loss_falls_and_is_kept_out_of_the_logged_loss(train, run):
    train(steps=100, set=MICRO | {"model.layers": 2, "model.width": 64})
    steps = events(run, "step")
    assert all(step["loss"] == step["losses"]["mlm"] for step in steps)
    assert steps[-1]["auxiliary_losses"]["repeats"] < 0.6 * steps[0]["auxiliary_losses"]["repeats"]


def test_embeddings_wider_than_the_model_do_without_the_matching_head(train):
    assert train(recipe="albert", steps=1, set={"model.layers": 2, "model.width": 96}).step == 1


def first_layer_attention(recipe, heads, inputs, monkeypatch):
    """The weights [head, query, key] of a newly initialised `tiny` model."""
    choices = {"model.vocab_size": 500, "model.max_positions": 64, "batch_size": 1, "lr": 1}
    torch.manual_seed(0)
    model = Model(resolved(make_settings(recipes.load(recipe).sized("tiny")), choices).model, heads)
    init_weights(model)
    torch.nn.init.normal_(model.encoder.words.weight, std=0.1)
    init_neighbour_heads(model)
    init_matching(model, CLS)
    seen = []

    def attend(query, key, value, *_):
        seen.append((query @ key.mT / key.shape[-1] ** 0.5).softmax(-1))
        return seen[-1] @ value

    monkeypatch.setattr(attention, "_attend", attend)
    model(inputs)
    return seen[0][0].detach()


@pytest.mark.parametrize(
    ("recipe", "heads"), [("modern", []), ("roberta", []), ("bert", ["pair"]), ("albert", ["pair"])]
)
def test_heads_start_at_their_neighbours_and_one_at_equal_tokens(recipe, heads, monkeypatch):
    ids = torch.tensor([[CLS, *range(100, 116), *range(108, 124)]])
    segments = (torch.arange(33) > 16).long()[None]
    weights = first_layer_attention(recipe, heads, {"ids": ids, "segments": segments * len(heads)}, monkeypatch)
    assert weights[0].diagonal(-1)[2:].mean() > 0.3
    assert weights[1].diagonal(1)[2:].mean() > 0.3
    matching = weights[-1]
    assert matching[range(9, 17), range(17, 25)].mean() > 0.4
    assert matching[1:9, 0].mean() > 3 / 33  # three times an even share
    if heads:
        assert weights[0, 0, 1:17].sum() > 0.8
        assert weights[1, 0, 17:].sum() > 0.8
