"""The verdict on a fine-tuning run, its advice, and its report."""

import html
import random
import re
from dataclasses import replace

import numpy as np
import pytest
from helpers import documents

import maskwright
from maskwright.health.verdict import assess
from maskwright.tasks import analysis, tfidf
from maskwright.telemetry import jsonl
from maskwright.telemetry.events import End, Eval, Finding, Reference, Step, encode
from maskwright.telemetry.history import History

LINES = [line for lines in documents(60, seed=21) for line in lines]
NEW = [line for lines in documents(30, seed=22) for line in lines if line not in LINES]


@pytest.fixture
def finished(trained):
    """Makes up the history of a finished fine-tuning run."""
    real = jsonl.read_history(trained / "events.jsonl", History())

    def make(score, trivial=0.5, tfidf=None, steps=300, examples=400, losses=(0.2, 0.1), baseline=0.69, **facts):
        start = replace(real.start, command="finetune", corpus={"examples": 1000, "validation_examples": examples})
        history = History(start, replace(real.plan, passes=steps / 200))
        for step, loss in enumerate(np.linspace(*losses, steps), 1):
            history.add(Step(step=step, loss=loss))
        scores = {"metrics": {"accuracy": score}, "trivial_metrics": {"accuracy": trivial}}
        scores["distinct_predictions"] = facts.get("distinct", 2)
        history.add(Eval(step=steps, loss=losses[1], baseline=baseline, accuracy=score, **scores))
        if tfidf:
            history.add(Reference("tfidf", {"accuracy": tfidf}, 1000))
        if cause := facts.get("cause"):
            history.add(Finding(cause, "warning", "", f"Mend {cause}."))
        history.add(End("finished", steps))
        return assess(history)

    return make


def warnings_of(status):
    return {finding.code: finding.fix for finding in status.findings if finding.severity != "info"}


@pytest.mark.parametrize(
    ("run", "health", "codes"),
    [
        ({"score": 0.657, "trivial": 0.013, "tfidf": 0.747}, "unhealthy", {"below-tfidf"}),
        # Whether it beats the trivial answer is open, but TF-IDF is clearly better.
        ({"score": 0.51, "tfidf": 0.9}, "unhealthy", {"below-tfidf"}),
        ({"score": 0.74, "tfidf": 0.747}, "healthy", set()),
        ({"score": 0.5, "steps": 2, "distinct": 1}, "unknown", set()),
        ({"score": 0.5, "distinct": 1}, "unhealthy", {"constant-predictions"}),
        ({"score": 1.0, "trivial": 0.25, "examples": 4}, "unknown", set()),
        ({"score": 1.0, "trivial": 1.0}, "unknown", set()),
        ({"score": 0.6, "trivial": 0.6}, "unhealthy", {"below-baseline"}),
        ({"score": 0.45, "trivial": 0.01, "losses": (5.0, 3.1), "baseline": 5.0}, "unhealthy", {"underfitted"}),
        # Noisy labels leave a loss that is high, but flat.
        ({"score": 0.7, "losses": (0.6, 0.59)}, "healthy", set()),
    ],
)
def test_healthy_needs_evidence(finished, run, health, codes):
    status = finished(**run)
    assert (status.health, set(warnings_of(status))) == (health, codes)


@pytest.mark.parametrize("cause", ["unknown-tokens", "truncated", "rare-labels"])
@pytest.mark.parametrize("score", [0.5, 0.7])
def test_advice_names_the_cause(finished, cause, score):
    fixes = warnings_of(finished(score, tfidf=0.9, cause=cause))
    assert f"Mend {cause}." in fixes["below-tfidf" if score > 0.5 else "below-baseline"]


def test_without_another_cause_tfidf_tells_a_poor_start_from_poor_labels(finished):
    poor_start, poor_labels = (warnings_of(finished(0.5, tfidf=score))["below-baseline"] for score in (0.9, 0.51))
    assert "starting model" in poor_start
    assert "labels" in poor_labels
    assert "epochs" not in poor_start + poor_labels


def write(path, lines, label):
    path.write_text("text\tlabel\n" + "".join(f"{line}\t{label(line)}\n" for line in lines))
    return path


def trade(line):
    return len(line.split()[2]) % 3


def test_repeating_a_finished_run_gives_the_verdict_of_status(trained, tmp_path, run):
    files = write(tmp_path / "train.tsv", LINES, trade), write(tmp_path / "valid.tsv", NEW, trade)
    first = maskwright.finetune(trained, *files, run, steps=2)
    *earlier, end = (run / "events.jsonl").read_text().splitlines()
    slow = encode(Finding("slowdown", "warning", "It slowed.", "Stop the others.", 1))
    (run / "events.jsonl").write_text("\n".join([*earlier, slow, end, ""]))
    again = maskwright.finetune(trained, *files, run, steps=2)
    assert (again.verdict, again.health) == (maskwright.status(run).verdict, first.health)


def test_permuted_validation_labels_are_a_finding(trained, tmp_path, run):
    files = write(tmp_path / "a.tsv", LINES, trade), write(tmp_path / "b.tsv", NEW, lambda line: (trade(line) + 1) % 3)
    result = maskwright.finetune(trained, *files, run, steps=60, lr=0.01)
    assert "permuted-labels" in result.verdict
    assert result.health == "unhealthy"


def test_a_tagger_that_marks_the_wrong_words_does_not_look_permuted():
    assert not analysis.permutation([("PER", "O"), ("O", "PER")] * 50)
    assert analysis.permutation([("PER", "LOC"), ("LOC", "PER")] * 50 + [("PER", "O")] * 5)


@pytest.mark.parametrize("classes", [2, 5, 80])
def test_random_and_constant_answers_do_not_look_permuted(classes):
    draw = random.Random(0)
    for _ in range(20):
        assert not analysis.permutation([(draw.randrange(classes), draw.randrange(classes)) for _ in range(100)])
    assert not analysis.permutation([(int(draw.random() < 0.9), 0) for _ in range(100)])


def test_the_report_shows_what_the_model_gets_wrong(trained, tmp_path, run):
    """The validation file calls every baker a <b>sailor</b>, which must stay text."""

    def label(line):
        return line.split()[2].replace("sailor", "<b>sailor</b>")

    texts = [f"{line} <i>" for line in NEW]
    valid = write(tmp_path / "valid.tsv", texts, lambda line: label(line.replace("baker", "sailor")))
    result = maskwright.finetune(trained, write(tmp_path / "train.tsv", LINES, label), valid, run, steps=40, lr=0.01)
    page = (run / "report.html").read_text()
    assert "<b>sailor" not in page
    assert "<i>" not in page
    sections = {part.partition("</h2>")[0]: part for part in page.split("<h2>")}

    def rows(title):
        found = re.findall("<tr>(.*?)</tr>", sections[title], re.DOTALL)[1:]
        return [list(map(html.unescape, re.findall("<td.*?>(.*?)</td>", row))) for row in found]

    scored = maskwright.evaluate(result.model, valid)
    assert rows("The worst classes")[0][0] == next(iter(scored.classes)) == "baker"
    assert rows("The commonest confusions")[0] == ["<b>sailor</b>", "baker", str(scored.confusions[0]["count"])]
    assert f"{scored.calibration_error:.3f}" in sections["Calibration"]
    assert rows("The most confident mistakes")
    for line, text, *_ in rows("The most confident mistakes"):
        assert texts[int(line) - 2] == text
    assert f"{result.references['tfidf']['accuracy']:.3f}" in rows("Scores on the validation examples")[0]


@pytest.mark.parametrize("most_work", [tfidf._MOST_WORK, 0])
def test_tfidf_learns_classes_and_several_labels_also_past_its_bound(most_work, monkeypatch):
    monkeypatch.setattr(tfidf, "_MOST_WORK", most_work)
    names = sorted({line.split()[2] for line in LINES})
    train, new = ([[line] for line in lines] for lines in (LINES, NEW))
    known, truth = (np.array([names.index(line.split()[2]) for line in lines]) for lines in (LINES, NEW))
    flags = np.eye(len(names), dtype=np.int8)
    assert (tfidf.predict(train, known, len(names), new).argmax(1) == truth).all()
    assert ((tfidf.predict(train, flags[known], len(names), new) > 0) == flags[truth]).all()
