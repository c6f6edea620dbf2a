"""Taggers give whole entities, in BIO."""

import itertools
import json

import numpy as np
import pytest
from helpers import documents
from seqeval.scheme import BILOU, IOB2, IOBES, Tokens

import maskwright
from maskwright.tasks import tag_order, tfidf

LINES = [line for lines in documents(60, seed=3) for line in lines]


def is_whole(tags, scheme):
    in_entities = sum(entity.end - entity.start for entity in Tokens(list(tags), scheme).entities)
    return in_entities == sum(tag != "O" for tag in tags)


@pytest.mark.parametrize(("positions", "scheme"), [("BI", IOB2), ("BIES", IOBES), ("BILU", BILOU)])
def test_the_path_is_the_best_of_all_that_seqeval_takes_as_whole(positions, scheme):
    labels = ["O", *(f"{position}-{kind}" for position in positions for kind in "ab")]
    draw = np.random.default_rng(0)
    for length in (1, 2, 3):
        paths = itertools.product(range(len(labels)), repeat=length)
        whole = [path for path in paths if is_whole([labels[index] for index in path], scheme)]
        for scores in draw.normal(size=(30, length, len(labels))):
            best = whole[scores[range(length), whole].sum(1).argmax()]
            assert tuple(tag_order.best_path(scores, tag_order.transitions(labels))) == best


@pytest.mark.parametrize(
    ("sentences", "is_kept"),
    [
        (["B-a I-a O B-b"], True),
        (["B-a I-a O B-b"] * 30 + ["O I-a"], True),
        (["B-a E-a O S-b"], True),
        (["I-a I-a B-a O I-b"], False),
        (["I-a I-a O"], False),
        (["NOUN VERB O"], False),
        (["B I B B I"], False),
    ],
)
def test_only_files_that_begin_entities_with_b_are_ordered(sentences, is_kept):
    assert tag_order.is_kept([sentence.split() for sentence in sentences]) == is_kept


@pytest.mark.parametrize("first", ["B", "I"])
def test_an_export_gives_whole_entities_whatever_the_scheme_of_its_training_file(first, trained, tmp_path, run):
    tags = {1: f"{first}-person", 2: "I-person", 5: f"{first}-place", 6: "I-place"}
    blocks = ["".join(f"{word}\t{tags.get(at, 'O')}\n" for at, word in enumerate(line.split())) for line in LINES]
    (tmp_path / "train.conll").write_text("\n".join(blocks))
    maskwright.finetune(trained, tmp_path / "train.conll", out=run, steps=1)
    assert json.loads((run / "model" / "config.json").read_text())["maskwright"]["ordered_tags"]
    backwards = [line.split()[::-1] for line in LINES] + [[]]
    answers = maskwright.load(run / "model").predict(backwards)
    assert all(is_whole(answer["tags"], IOB2) for answer in answers)
    assert "every entity is whole" in (run / "model" / "README.md").read_text()


def test_the_reference_tags_new_names_by_their_capitals_and_learns_from_the_end_of_a_long_file():
    names = ["".join(letters) for letters in itertools.product("defgh", "ijklm")]
    train = [["a", "b"]] * 60_000 + [["c", form] for name in names for form in (name, name.title())]
    targets = np.array([int(word[0].isupper()) for words in train for word in words])
    assert tfidf.predict_words(train, targets, 2, [["c", "Xy"], ["c", "xy"]]).argmax(1).tolist() == [0, 1, 0, 0]
