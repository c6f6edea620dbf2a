"""`--dedup`."""

import random

import pytest
from helpers import as_text, documents

import maskwright

LONG = [[line for lines in documents(4, seed) for line in lines] for seed in range(40)]


def prepare(tmp_path, files, **options):
    for name, docs in files.items():
        (tmp_path / name).write_text(as_text(docs))
    names = [tmp_path / name for name in files if name != "valid.txt"]
    return maskwright.prepare(names, tmp_path / "corpus", dedup=True, **options)


def test_three_copies_give_the_corpus_of_one(tmp_path):
    result = prepare(tmp_path, {"a.txt": LONG, "b.txt": LONG[::-1] + LONG})
    assert result.audit["fingerprint"] == maskwright.prepare(tmp_path / "a.txt", tmp_path / "one").audit["fingerprint"]
    assert (result.audit["removed"]["exact"], result.audit["removed"]["near"]) == (80, 0)


def test_near_copies_go_and_related_documents_stay(tmp_path):
    edited = [[" ".join(lines).upper().replace(".", "!"), "Read more online."] for lines in LONG[:10]]
    half_new = [lines[: len(lines) // 2] + documents(1, 100 + at)[0] * 2 for at, lines in enumerate(LONG[10:20])]
    result = prepare(tmp_path, {"a.txt": LONG, "b.txt": edited + half_new})
    assert (result.documents, result.audit["removed"]["documents"]) == (50, 10)
    assert "b.txt" in result.audit["removed"]["examples"][0]


def test_text_without_spaces(tmp_path):
    draw = random.Random(0)
    docs = [["".join(chr(0x4E00 + draw.randrange(500)) for _ in range(200))] for _ in range(20)]
    assert (
        prepare(tmp_path, {"a.txt": docs, "b.txt": [[text[:90] + "字" + text[91:]] for (text,) in docs]}).documents
        == 20
    )


def test_copies_of_validation_text_are_not_trained_on(tmp_path):
    valid = [[*lines, "The end."] for lines in LONG[:5]]
    result = prepare(tmp_path, {"a.txt": LONG, "valid.txt": valid}, valid=tmp_path / "valid.txt")
    assert (result.documents, result.audit["removed"]["validation"]) == (40, 5)


def test_a_prepared_corpus_cannot_be_deduplicated(train):
    with pytest.raises(maskwright.InputError, match="--dedup cannot apply"):
        train(dedup=True, steps=1)
