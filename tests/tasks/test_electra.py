"""Replaced-token detection: its labels, its export, and what the other commands make of such a run."""

from functools import partial

import faults
import numpy as np
import pytest
import torch
import transformers
from helpers import MICRO, SHAPE, codes, documents, events, losses

import maskwright
from maskwright import InputError
from maskwright.data.sampling.packing import IGNORE
from maskwright.objectives.electra import _replace_tokens

TWO_LAYERS = MICRO | {"model.layers": 2}


@pytest.fixture(scope="module")
def electra(corpus):
    run = corpus.with_name("electra")
    settings = TWO_LAYERS | {"model.embedding_width": 24}
    maskwright.pretrain(corpus, run, recipe="electra", steps=300, set=settings, **SHAPE)
    return run


def test_samples_follow_the_generator_and_a_right_one_is_not_replaced():
    count = 4000
    rows = {
        "ids": torch.tensor([[2, 4, 7, 3]]).repeat(count, 1),
        "judged": torch.tensor([[False, True, True, False]]).repeat(count, 1),
        "target_positions": torch.tensor([[1, 2]]).repeat(count, 1),
        "targets": torch.tensor([[8, IGNORE]]).repeat(count, 1),
        "draws": torch.rand(count, 2, generator=torch.Generator().manual_seed(0)),
    }
    correction = torch.tensor([0.0, -1.0, 0.0])
    candidates = {"ids": torch.tensor([5, 8, 9]), "index": (torch.arange(10) == 8).long(), "correction": correction}
    logits = (torch.tensor([0.1, 0.6, 0.3]).log() - correction).expand(count, 2, 3)
    ids, labels = _replace_tokens(rows, logits, candidates)
    assert np.bincount(ids[:, 1])[[5, 8, 9]] / count == pytest.approx([0.1, 0.6, 0.3], abs=0.03)
    assert labels[:, 1].tolist() == (ids[:, 1] != 8).tolist()
    assert (ids[:, [0, 2, 3]] == torch.tensor([2, 7, 3])).all()
    assert (labels[:, [0, 2, 3]] == torch.tensor([IGNORE, 0, IGNORE])).all()


def test_both_objectives_are_logged_and_beat_their_baselines(electra):
    step = events(electra, "step")[-1]
    assert step["loss"] == pytest.approx(step["losses"]["mlm"] + 50 * step["losses"]["rtd"])
    scores = events(electra, "eval")[-1]["objectives"]
    assert scores["mlm"]["loss"] < scores["mlm"]["baseline"] - 1
    assert scores["rtd"]["loss"] < 0.95 * scores["rtd"]["baseline"]
    assert not codes(electra)


def test_the_export_is_a_stock_discriminator_that_doubts_what_the_generator_cannot_guess(electra):
    model, info = transformers.AutoModelForPreTraining.from_pretrained(electra / "model", output_loading_info=True)
    assert (type(model).__name__, info["missing_keys"], info["unexpected_keys"]) == (
        "ElectraForPreTraining",
        set(),
        set(),
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(electra / "model")
    inputs = tokenizer([line for line, *_ in documents(20, seed=5)], padding=True, return_tensors="pt")
    with torch.no_grad():
        logits = model(**inputs).logits
    is_number = torch.tensor([[token.isdigit() for token in encoding.tokens] for encoding in inputs.encodings])
    assert logits[is_number].mean() > logits[inputs["input_ids"] == tokenizer.vocab["the"]].mean() + 0.5


def test_fill_uses_the_runs_generator_and_refuses_the_discriminator(electra, text):
    assert maskwright.fill(electra, "The old baker kneads 5 dough in [MASK] kitchen today.").masks[0][0].token == "the"
    loss = maskwright.evaluate(electra, text, seq_len=32).loss
    assert loss == pytest.approx(events(electra, "eval")[-1]["loss"], abs=0.3)
    with pytest.raises(InputError, match="name its run"):
        maskwright.fill(electra / "model", "The [MASK].")


def test_it_fine_tunes_into_a_stock_classifier(electra, run, tmp_path):
    lines = [line for lines in documents(10) for line in lines]
    table = tmp_path / "table.tsv"
    table.write_text("text\tlabel\n" + "".join(f"{line}\t{'old' in line}\n" for line in lines))
    maskwright.finetune(electra, table, table, run, steps=3)
    stock = transformers.pipeline("text-classification", str(run / "model"))(lines)
    ours = maskwright.predict(run, table).predictions
    assert [answer["score"] for answer in ours] == pytest.approx([answer["score"] for answer in stock], abs=1e-4)


def test_a_diverged_generator_is_rolled_back(start, run):
    fault = partial(faults.wreck_weights_at, 5, float("nan"), 1)
    start("--recipe", "electra", "--steps", 12, before=fault).ends(0)
    assert codes(run) == {"non-finite"}


def test_the_samples_do_not_depend_on_the_micro_batch(train, run, tmp_path):
    train(recipe="electra", steps=5, set=TWO_LAYERS)
    train(out=tmp_path / "split", recipe="electra", steps=5, set=TWO_LAYERS | {"micro_batch": 3})
    assert losses(run) == pytest.approx(losses(tmp_path / "split"), abs=1e-3)


@pytest.mark.parametrize(("recipe", "names"), [("bert", "mlm,rtd"), ("electra", "rtd"), ("electra", "mlm,rtd,tlm")])
def test_detection_without_its_head_or_its_generator_is_refused(train, recipe, names):
    with pytest.raises(InputError):
        train(recipe=recipe, steps=1, set={"objective.names": names})
