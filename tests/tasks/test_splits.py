"""What validation examples share with the training examples: nothing if we hold them out, and else a finding."""

import json
import random
import re
from collections import Counter

import datasets
import pytest
from helpers import as_text, documents

import maskwright
from maskwright.data.readers.pairs import Pair
from maskwright.data.readers.tables import Labelled
from maskwright.tasks import holdout
from maskwright.tasks.registry import task_class

CLASSIFY = task_class("classify")


def sentences(count, seed=0):
    """No two are alike."""
    draw = random.Random(seed)
    return [" ".join("".join(draw.choices("abcdehilmnorst", k=5)) for _ in range(18)) for _ in range(count)]


def edited(sentence):
    return f"{sentence.rpartition(' ')[0].capitalize()}, other!"


def table(path, texts):
    path.write_text("text\tlabel\n" + "".join(f"{text}\t{'ab'[at % 2]}\n" for at, text in enumerate(texts)))
    return path


def test_the_held_out_share_is_stratified_and_has_no_copy_of_a_training_text():
    texts = sentences(1000)
    labels = random.Random(0).choices("abc", [90, 8, 2], k=1000)
    items = [Labelled(text, None, label, str(at)) for at, (text, label) in enumerate(zip(texts, labels, strict=True))]
    items += [Labelled(texts[at].upper() + " ", None, labels[at], str(at)) for at in range(0, 1000, 5)]
    items += [Labelled(edited(texts[at]), None, labels[at], str(at)) for at in range(0, 1000, 3)]
    items += [Labelled(texts[at][30:65], None, labels[at], str(at)) for at in range(0, 1000, 7)]
    items += [Labelled(texts[at][6:17], None, labels[at], str(at)) for at in range(0, 1000, 2)]
    items.append(Labelled("alone", None, "d", "alone"))
    train, valid, _, may_overlap = holdout.split(items, CLASSIFY)
    assert (len(train) + len(valid), may_overlap) == (len(items), False)
    assert not {item.place for item in train} & {item.place for item in valid}
    totals, held = (Counter(item.label for item in each) for each in (items, valid))
    assert all(abs(held[label] - totals[label] / 10) <= 3 for label in "abc")
    assert not held["d"]


@pytest.mark.parametrize("task", ["classify", "embed"])
def test_no_side_of_a_pair_is_on_both_sides(task):
    texts = sentences(600)
    pairs = [(texts[at // 2], texts[200 + at]) for at in range(400)]
    pairs += [(second, first) for first, second in pairs[::4]]
    items = [Pair(pair, 1.0) if task == "embed" else Labelled(*pair, "a", "") for pair in pairs]
    train, valid, *_ = holdout.split(items, task_class(task))
    train, valid = ({text for item in each for text in task_class(task).texts(item)} for each in (train, valid))
    assert len(valid) > 50
    assert not train & valid


def test_passages_stay_together_although_all_share_their_questions():
    draw = random.Random(0)
    questions = ["is it right?", "is that so?", "can you confirm?", "do you agree?"]
    labels = {passage: draw.choice(["yes", "no"]) for passage in sentences(150)}
    items = [Labelled(passage, question, labels[passage], "") for passage in labels for question in questions]
    train, valid, _, may_overlap = holdout.split(items, CLASSIFY)
    assert len(valid) >= 80
    assert not (may_overlap or {item.text for item in train} & {item.text for item in valid})


def test_a_few_passages_with_many_questions_each_stay_whole():
    passages = sentences(10)
    items = [Labelled(passages[at % 10], question, "a", "") for at, question in enumerate(sentences(300, seed=1))]
    train, valid, *_ = holdout.split(items, CLASSIFY)
    assert valid
    assert not {item.text for item in train} & {item.text for item in valid}


def test_a_resumed_run_keeps_its_split_whatever_the_rules_have_become(trained, tmp_path, run, monkeypatch):
    path = table(tmp_path / "train.tsv", sentences(100))
    maskwright.finetune(trained, path, out=run, steps=1)
    monkeypatch.setattr(holdout, "_SHARES", (0.3, 0.3))
    assert maskwright.finetune(trained, path, out=run, steps=2).step == 2


def test_examples_that_cannot_be_divided_get_a_finding(trained, tmp_path, run):
    (opening,) = sentences(1)
    path = table(tmp_path / "train.tsv", [f"{opening} {number}" for number in range(100)])
    findings = maskwright.finetune(trained, path, out=run, dry_run=True).findings
    assert [finding.message.split()[:3] for finding in findings if finding.code == "duplicates"] == [["20", "of", "20"]]


@pytest.mark.parametrize(
    ("copies", "near", "code"), [(100, 0, "leaked-validation"), (0, 100, "leaked-validation"), (7, 5, "duplicates")]
)
def test_a_validation_file_that_overlaps_is_a_finding_with_its_count(copies, near, code, trained, tmp_path, run):
    known = sentences(200)
    texts = known[:copies] + list(map(edited, known[copies : copies + near])) + sentences(100 - copies - near, seed=1)
    files = table(tmp_path / "train.tsv", known), table(tmp_path / "valid.tsv", texts)
    result = maskwright.finetune(trained, *files, run, steps=1)
    (finding,) = (finding for finding in result.findings if finding.code == code)
    assert re.findall(r"\d+", finding.message) == list(map(str, (copies + near, 100, 2, copies, near)))
    assert code in result.verdict
    assert code == "duplicates" or result.health == "unhealthy"


@pytest.mark.parametrize("layout", ["saved", "json"])
def test_a_data_set_with_one_split_is_not_its_own_validation_set(layout, trained, tmp_path, run):
    rows = [{"text": text, "label": "ab"[at % 2]} for at, text in enumerate(sentences(100))]
    path = tmp_path / f"data.{layout}"
    if layout == "saved":
        datasets.DatasetDict(train=datasets.Dataset.from_list(rows)).save_to_disk(path)
    else:
        path.write_text(json.dumps({"train": rows}))
    assert maskwright.finetune(trained, path, path, run, epochs=1, batch_size=10).step == 8


@pytest.mark.parametrize("case", ["same file", "near copies", "other text"])
def test_pretraining_says_when_it_is_scored_on_what_it_trains_on(case, train, tmp_path, text):
    if case == "near copies":
        lines = [" ".join(sentences(3, seed)) for seed in range(40)]
        (tmp_path / "text.txt").write_text(as_text([[f"{line} {copy}"] for line in lines for copy in range(8)]))
        result = train(tmp_path / "text.txt", steps=1)
    else:
        (tmp_path / "other.txt").write_text(as_text(documents(60, seed=5)))
        result = train(text, valid=text if case == "same file" else tmp_path / "other.txt", steps=1)
    assert ("leaked-validation" in result.verdict) == (case != "other text")
    assert (result.health == "unhealthy") == (case != "other text")
