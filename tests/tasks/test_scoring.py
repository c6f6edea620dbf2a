"""Several labels a row, and `evaluate` on labelled data."""

import json
from types import SimpleNamespace

import numpy as np
import pytest
import transformers
from helpers import Command, documents
from sklearn import metrics
from test_losses import write_inputs

import maskwright
from maskwright.tasks.classify import Choice, Classify
from maskwright.tasks.metrics import intervals

LINES = [line for lines in documents(60, seed=2) for line in lines]
NAMES = ["baker", "old", "winter"]
LABELS = [[name for name in NAMES if name in line] for line in LINES]
CELLS = {
    "lists.jsonl": lambda labels: labels,
    "flags.jsonl": lambda labels: [int(name in labels) for name in NAMES],
    "python.tsv": str,
    "json.tsv": lambda labels: json.dumps(labels),
    "pipes.tsv": "|".join,
    "commas.tsv": ", ".join,
}


def write(path):
    rows = zip(LINES, map(CELLS[path.name], LABELS), strict=True)
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps({"text": text, "labels": cell}) + "\n" for text, cell in rows))
    else:
        path.write_text("text\tlabels\n" + "".join(f"{text}\t{cell}\n" for text, cell in rows))
    return path


@pytest.mark.parametrize("name", CELLS)
def test_lists_of_labels_are_recognised(name, trained, run, tmp_path, capsys):
    maskwright.finetune(trained, write(tmp_path / name), out=run, dry_run=True)
    said = capsys.readouterr().err
    assert "--task multilabel" in said
    for at, label in enumerate(NAMES):
        assert f"'{at if name == 'flags.jsonl' else label}' {sum(label in each for each in LABELS)}" in said


def test_multilabel_learns_and_scores_as_scikit_learn_does(trained, run, tmp_path):
    path = write(tmp_path / "pipes.tsv")
    result = maskwright.finetune(trained, path, out=run, steps=100, lr=0.01)
    assert result.metrics["f1"] > 0.8 > result.baselines["f1"]
    assert maskwright.finetune(trained, path, out=run, steps=100, lr=0.01).metrics == result.metrics
    answers = maskwright.predict(run, path).predictions
    stock = transformers.pipeline("text-classification", result.model, top_k=None)(LINES[0])[0]
    assert answers[0]["scores"] == pytest.approx({each["label"]: each["score"] for each in stock}, abs=1e-4)

    altered = [["old"] if at % 7 == 0 else labels for at, labels in enumerate(LABELS)]
    test = tmp_path / "test.jsonl"
    test.write_text("".join(json.dumps({"text": a, "labels": b}) + "\n" for a, b in zip(LINES, altered, strict=True)))
    truth, predicted = (
        [[name in row for name in NAMES] for row in rows] for rows in (altered, [each["labels"] for each in answers])
    )
    scored = maskwright.evaluate(run / "model", test)
    assert scored.metrics["f1"] == pytest.approx(metrics.f1_score(truth, predicted, average="micro"))
    assert [scored.classes[name]["recall"] for name in NAMES] == pytest.approx(
        metrics.recall_score(truth, predicted, average=None)
    )


def test_a_test_set_gets_intervals_classes_and_mistakes(trained, table, run, tmp_path):
    maskwright.finetune(trained, table, out=run, steps=80, lr=0.01)
    truth = np.array([("old" in line) != (at % 5 == 0) for at, line in enumerate(LINES)])
    test = tmp_path / "test.csv"
    test.write_text("Review;Class\n" + "".join(f"{line};{label}\n" for line, label in zip(LINES, truth, strict=True)))
    result = Command("evaluate", run, test, "--json").ends().json
    predicted = np.array([each["label"] == "True" for each in maskwright.predict(run, test).predictions])
    assert result["metrics"]["accuracy"] == pytest.approx((truth == predicted).mean())
    assert result["baselines"]["accuracy"] == pytest.approx(1 - truth.mean())
    assert result["classes"]["True"]["precision"] == pytest.approx(metrics.precision_score(truth, predicted))
    assert len(result["mistakes"]) == 10
    for mistake in result["mistakes"]:
        assert (mistake["text"], mistake["expected"]) == (LINES[mistake["line"] - 2], str(truth[mistake["line"] - 2]))
        assert mistake["predicted"] != mistake["expected"]

    samples = np.random.default_rng(0).integers(len(truth), size=(300, len(truth)))
    for name, measure in (("accuracy", metrics.accuracy_score), ("f1", metrics.f1_score)):
        bootstrap = np.percentile([measure(truth[sample], predicted[sample]) for sample in samples], [2.5, 97.5])
        assert result["intervals"][name] == pytest.approx(bootstrap, abs=0.03)
    test.write_text("sentence,label\nThe old baker.,True\nA judge.,False\n")
    assert "too few examples" in Command("evaluate", run, test).ends().stdout


def scored_with_intervals(truth, predicted):
    task = Classify(["0", "1"], None, None)
    compared = task.compare(SimpleNamespace(targets=np.array(truth)), [Choice(str(each), 1, {}) for each in predicted])
    return task.measure(*compared), intervals(task.measure, compared)


@pytest.mark.parametrize("common", [0, 1])
def test_f1_of_two_labels_is_the_rarer_ones_in_every_resample(common):
    truth = [common] * 101 + [1 - common] * 99
    predicted = [common] * 10 + [1 - common] * 190
    scores, found = scored_with_intervals(truth, predicted)
    assert scores["f1"] == pytest.approx(metrics.f1_score(truth, predicted, pos_label=1 - common))
    assert found["f1"] == pytest.approx([scores["f1"] - 0.06, scores["f1"] + 0.06], abs=0.02)


def test_a_perfect_score_on_few_examples_is_not_certain():
    _, found = scored_with_intervals([0, 1] * 10, [0, 1] * 10)
    assert found == dict.fromkeys(["accuracy", "f1", "matthews"], pytest.approx([0.839, 1], abs=1e-3))


# One input with two answers, of which any model gets one wrong.
CONTRADICTIONS = {
    "pairs.tsv": "one\ttwo\t0.5\none\ttwo\t1.5\n",
    "tags.conll": "\nbaker O\n\nbaker B-person\n",
    "questions.jsonl": "".join(
        json.dumps({"question": "Who?", "context": "baker pilot", "answers": [{"text": who, "answer_start": at}]})
        + "\n"
        for who, at in (("baker", 0), ("pilot", 6))
    ),
    "trees.txt": "(0 (2 old) (2 baker))\n(4 (2 old) (2 baker))\n",
}


@pytest.mark.parametrize("file", CONTRADICTIONS)
def test_every_task_is_scored_as_in_training(file, trained, tmp_path):
    write_inputs(tmp_path)
    (tmp_path / file).write_text((tmp_path / file).read_text() + CONTRADICTIONS[file])
    run = tmp_path / "tuned"
    tuned = maskwright.finetune(trained, tmp_path / file, tmp_path / file, run, steps=3, seq_len=32)
    scored = maskwright.evaluate(run / "model", tmp_path / file)
    assert scored.metrics == pytest.approx(tuned.metrics, abs=1e-4)
    assert all(low <= scored.metrics[name] <= high for name, (low, high) in scored.intervals.items())
    assert {"text", "expected", "predicted"} <= scored.mistakes[0].keys()
    held_out = maskwright.finetune(trained, tmp_path / file, out=tmp_path / "held-out", steps=1, seq_len=32)
    assert held_out.metrics.keys() == tuned.metrics.keys()
