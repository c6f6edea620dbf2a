import ast
import logging
from pathlib import Path

from helpers import weights

import maskwright
from maskwright.api import demo
from maskwright.cli import training


def test_the_demo_ends_with_a_tagger_and_is_not_trained_twice(run, monkeypatch, capfd):
    monkeypatch.setattr(demo, "_TIME", "1s")
    monkeypatch.setattr(demo, "_LIBRARY", Path(logging.__file__).parent)
    result = maskwright.demo(run)
    assert [len(filled.masks) for filled in result.fills] == [1, 1, 1]
    assert "f1" in result.finetuned.references["tfidf"]
    trained = weights(run), weights(run / "arguments")

    again = training.demo(run)
    assert capfd.readouterr().err.count("already finished") == 2
    assert (weights(run), weights(run / "arguments")) == trained
    assert again.result.answers == result.answers
    assert {answer["text"] for answer in result.answers} < set(again.lines)


def test_the_labels_are_the_names_in_the_signature():
    source = """
def copy(self, a, *paths, into=None):
    "Copy (paths) into a place of self."
def size(file):
    "Return how large it is, in bytes."
"""
    [example] = demo._tagged(demo._docstrings(ast.parse(source)))
    assert [line.split()[0] for line in example.splitlines() if line.endswith("B-argument")] == ["paths", "into"]
