"""Made-up files in the shape of public reports, fine-tuned from published models."""

import re
from pathlib import Path

import pandas as pd
import pytest
import transformers

import maskwright

pytestmark = pytest.mark.hub
CASES = Path(__file__).parents[1] / "cases"
TINY = "google/bert_uncased_L-2_H-128_A-2"
MINI = "sentence-transformers/all-MiniLM-L6-v2"


def by_code(result):
    return {finding.code: finding for finding in result.findings if finding.severity != "info"}


def test_an_unknown_script_is_named_and_training_longer_is_not_advised(run):
    result = maskwright.finetune(TINY, CASES / "unknown-script.csv", out=run)
    assert "unknown-tokens" in by_code(result)
    assert "unknown-tokens" in result.verdict
    assert not re.search("epochs|budget|longer", result.verdict + "".join(each.fix for each in result.findings))


def test_large_targets_are_learned_and_predicted_in_their_units(run):
    path = CASES / "large-targets.csv"
    result = maskwright.finetune(TINY, path, out=run, steps=120)
    assert result.metrics["pearson"] > 0.9
    predicted = [each["score"] for each in maskwright.predict(result.model, path).predictions]
    truth = pd.read_csv(path)["value"]
    assert (truth - predicted).abs().mean() < 0.15 * truth.mean()


def test_a_rare_label_is_named_and_f1_is_its_own(run):
    path = CASES / "rare-class.csv"
    rare = pd.read_csv(path)["label"].value_counts().idxmin()
    result = maskwright.finetune(TINY, path, out=run, steps=10)
    assert repr(rare) in by_code(result)["rare-labels"].message
    assert next(iter(result.metrics)) == "matthews"
    assert result.baselines["f1"] == 0
    scored = maskwright.evaluate(result.model, path)
    assert scored.metrics["f1"] == pytest.approx(scored.classes[rare]["f1"])


def test_shifted_label_numbers_look_permuted(run):
    result = maskwright.finetune(TINY, CASES / "shifted-ids" / "train.csv", out=run)
    assert "permuted-labels" not in by_code(result)
    assert "permuted-labels" in by_code(maskwright.evaluate(result.model, CASES / "shifted-ids" / "test.csv"))


def test_the_cards_example_gives_whole_words(run):
    result = maskwright.finetune(TINY, CASES / "split-words.conll", out=run)
    example = re.search(r"^pipeline\(.*", (run / "model" / "README.md").read_text(), re.MULTILINE)[0]
    names = {"pipeline": transformers.pipeline, "FOLDER": result.model}
    found = eval(example.replace("Some text.", "She took Zorvaxidine after breakfast"), names)
    assert [(each["entity_group"], each["word"]) for each in found] == [("DRUG", "zorvaxidine")]


def test_an_embedding_model_is_not_exported_worse_than_its_start(run):
    files = [CASES / "worse-than-start" / name for name in ("train.csv", "dev.csv")]
    result = maskwright.finetune(MINI, *files, run, task="embed", steps=20, lr=1e-3)
    start = maskwright.evaluate(MINI, files[1]).metrics["accuracy"]
    assert maskwright.evaluate(result.model, files[1]).metrics["accuracy"] == result.metrics["accuracy"] >= start
