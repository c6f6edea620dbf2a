"""A classifier reads all of a long text, in training and in the predictor alike."""

import json
import random
from itertools import pairwise

import numpy as np
import pytest
import torch
import transformers
from helpers import Command, codes, documents, events, losses
from hypothesis import given, settings
from hypothesis import strategies as st

import maskwright
from maskwright.tasks import dataset, windows

LINES = [line for lines in documents(60, seed=4) for line in lines if "judge" not in line and "pilot" not in line]
ENDINGS = {"court": "The judge hears cases.", "air": "The pilot checks gauges."}


def long_texts(count, seed):
    draw = random.Random(seed)
    labels = draw.choices(list(ENDINGS), k=count)
    return [(" ".join([*draw.choices(LINES, k=draw.randrange(3, 8)), ENDINGS[label]]), label) for label in labels]


def write(path, rows):
    path.write_text("".join(json.dumps({"text": text, "label": label}) + "\n" for text, label in rows))
    return path


@settings(max_examples=200, derandomize=True, database=None)
@given(tokens=st.integers(0, 5000), room=st.integers(1, 600))
def test_windows_fit_and_answer_for_each_token_once(tokens, room):
    found = windows.windows(tokens, room)
    assert [at for each in found for at in range(tokens)[each.own]] == list(range(tokens))
    assert all(read.start <= own.start <= own.stop <= read.stop <= read.start + room for read, own in found)
    assert all(first.read.stop - second.read.start >= min(room // 4, 128) for first, second in pairwise(found))


def test_a_text_is_tokenized_in_pieces_as_it_would_be_at_once(trained, monkeypatch):
    tokenizer = transformers.AutoTokenizer.from_pretrained(trained / "model").backend_tokenizer
    whole = tokenizer.encode(text := " ".join(LINES), add_special_tokens=False)
    monkeypatch.setattr(windows, "_PIECE_CHARACTERS", 100)
    (found,) = windows.tokenized(tokenizer, [text])
    assert (found.ids.tolist(), list(map(tuple, found.offsets.tolist()))) == (whole.ids, whole.offsets)


def test_chunks_of_long_texts_are_smaller():
    assert [len(chunk) for chunk in dataset.chunks(["a" * 200_000] * 4 + ["a"] * 1100, len)] == [3, 1024, 77]


@pytest.fixture(scope="module")
def tuned(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("windows")
    files = write(folder / "train.jsonl", long_texts(200, 0)), write(folder / "valid.jsonl", long_texts(60, 1))
    return maskwright.finetune(trained, *files, folder / "run", seq_len=24, steps=4), files


def test_a_label_that_the_last_sentence_decides_is_learned(tuned, tmp_path):
    result, (_, valid) = tuned
    assert "truncated" not in codes(valid.with_name("run"))
    assert maskwright.evaluate(result.model, valid).metrics == pytest.approx(result.metrics)
    test = write(tmp_path / "test.jsonl", long_texts(100, 2))
    assert maskwright.evaluate(result.model, test).metrics["accuracy"] >= 0.95
    cut = Command("evaluate", result.model, test, "--no-windows", "--json").ends().json
    assert cut["metrics"]["accuracy"] < 0.7
    assert "truncated" in {finding["code"] for finding in cut["findings"]}


@pytest.mark.parametrize("is_pair", [False, True])
def test_the_answer_is_the_mean_of_the_stock_models_logits_on_each_window(is_pair, tuned):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(tuned[0].model)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tuned[0].model)
    text = " ".join(LINES[:6])
    ids, question = (
        tokenizer(each, add_special_tokens=False, verbose=False)["input_ids"] for each in (text, "old judge")
    )
    before = [tokenizer.cls_token_id, *([*question, tokenizer.sep_token_id] * is_pair)]
    rows = [[*before, *ids[read], tokenizer.sep_token_id] for read, _ in windows.windows(len(ids), 23 - len(before))]
    predictor = maskwright.load(tuned[0].model)
    if is_pair:
        ours, _, is_cut = windows.of_sequence(predictor.codec.vocabulary, ["old judge", text], 24)
        assert ([row["ids"].tolist() for row in ours], is_cut) == (rows, False)
        assert ours[0]["segments"].tolist() == [0] * len(before) + [1] * (len(rows[0]) - len(before))
        assert windows.of_sequence(predictor.codec.vocabulary, [text, text], 24).is_cut
    else:
        assert predictor.codec.settings.key_sentence == "last"
        last = model(**tokenizer(LINES[5], return_tensors="pt")).logits[0]
        expected = ((model(torch.tensor(rows)).logits.mean(0) + last) / 2).softmax(0).max().item()
        assert predictor.predict(["A short one.", text])[1]["score"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(("place", "chosen"), [(0, "first"), (2, "neither")])
def test_only_a_sentence_that_decides_is_read_again(place, chosen, trained, tmp_path, run):
    draw = random.Random(0)
    rows = []
    for label in draw.choices(list(ENDINGS), k=120):
        lines = draw.choices(LINES, k=4)
        rows.append((" ".join([*lines[:place], ENDINGS[label], *lines[place:]]), label))
    maskwright.finetune(trained, write(tmp_path / "a.jsonl", rows), out=run, seq_len=24, steps=1)
    assert maskwright.load(run).codec.settings.key_sentence == chosen
    assert (f"{chosen} sentence counts half" in (run / "model" / "README.md").read_text()) == (chosen != "neither")


@pytest.mark.parametrize("task", ["classify", "multilabel", "regress"])
def test_the_training_loss_is_that_of_the_mean_however_a_batch_is_cut(task, trained, tmp_path):
    cell = {"classify": str, "multilabel": lambda label: [label], "regress": len}[task]
    rows = [*long_texts(12, 0), ("The judge.", "court")]
    path = write(tmp_path / "a.jsonl", [(text, cell(label)) for text, label in rows])
    plain = {"model.dropout": 0, "calibrate": False, "fit_head": False, "eval_every": 1, "keep_best": False}
    for name, more in {"whole": {}, "cut": {"micro_batch": 3}}.items():
        options = {"task": task, "seq_len": 24, "steps": 3, "batch_size": 16, "lr": 0.01}
        maskwright.finetune(trained, path, path, tmp_path / name, set=plain | more, **options)
    # Each batch is the whole file, so a step's loss is the validation loss before it.
    before = {each["step"] + 1: each["loss"] for each in events(tmp_path / "whole", "eval")}
    assert losses(tmp_path / "whole")[1:] == pytest.approx([before[2], before[3]], abs=1e-4)
    assert np.allclose(losses(tmp_path / "cut"), losses(tmp_path / "whole"), atol=1e-4)
