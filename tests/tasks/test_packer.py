"""Packed examples train as padded ones do, in little room and a few shapes."""

import numpy as np
import pytest
from helpers import events, losses
from test_losses import CASES, train, write_inputs

from maskwright.tasks import batches, packer

LENGTHS = np.random.default_rng(0).lognormal(2.6, 0.5, 2000).clip(2, 128).astype(int)
BATCHES = [LENGTHS[batch].tolist() for batch in batches.of_epoch(0, LENGTHS, 32, seed=0)]
WAYS = {
    "cheapest": lambda sizes: packer.cheapest(sizes, 128, 384),
    "fixed": lambda sizes: packer.fixed(sizes, 128, 32),
    "first fit": lambda sizes: packer.first_fit(sizes, 128),
}


@pytest.mark.parametrize("way", WAYS)
def test_every_example_is_there_once_and_whole(way):
    for sizes in [*BATCHES, [128] * 32, [1] * 32, [5]]:
        examples = [{"ids": 1000 * at + np.arange(size), "labels": np.array([at])} for at, size in enumerate(sizes)]
        rows = packer.pack(examples, WAYS[way](sizes), pad_id=-7, by_slot=["labels"])
        found = {}
        for row, slot in zip(*np.nonzero(rows["labels"][..., 0] >= 0), strict=True):
            own = rows["documents"][row] == slot + 1
            assert rows["starts"][row, slot] == own.argmax()
            assert rows["positions"][row, own].tolist() == list(range(own.sum()))
            found[rows["labels"][row, slot, 0]] = rows["ids"][row, own].tolist()
        assert found == {at: example["ids"].tolist() for at, example in enumerate(examples)}
        assert (rows["ids"] == -7).sum() == (rows["documents"] == 0).sum() == rows["ids"].size - sum(sizes)


def test_there_is_little_padding_and_a_graph_needs_few_shapes():
    packed = sum(len(each.members) * each.length for each in map(WAYS["cheapest"], BATCHES))
    assert packed < 1.08 * LENGTHS.sum() < sum(len(sizes) * max(sizes) for sizes in BATCHES)
    assert len({(len(each.members), each.length, each.slots) for each in map(WAYS["fixed"], BATCHES)}) <= 6


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        ("classify", {"model.mean_pooling": True}),
        ("classify", {"model.mean_pooling": False, "micro_batch": 1}),
        *((case, {}) for case in ("multilabel", "regress", "tag", "answer", "phrases")),
    ],
)
def test_packed_examples_train_as_padded_ones_do(case, settings, tmp_path, monkeypatch):
    write_inputs(tmp_path)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("maskwright.model.phrase_head._DROPOUT", 0.0)
    used = []
    monkeypatch.setattr(
        packer, "cheapest", lambda sizes, *_: used.append(packer.fixed(sizes, 128, len(sizes))) or used[-1]
    )
    settings = CASES[case] | {"steps": 4, "batch_size": 8, "model.dropout": 0, "fit_head": False} | settings
    train(settings, "padded", set=settings | {"fast.packed_examples": False})
    assert not used
    train(settings, "packed", set=settings)
    assert all(len(each.members[0]) > 1 for each in used[-4:]) and used
    assert losses(tmp_path / "packed") == pytest.approx(losses(tmp_path / "padded"), rel=1e-3)
    assert len({events(tmp_path / name, "step")[-1]["tokens"] for name in ("packed", "padded")}) == 1
