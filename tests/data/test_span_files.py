"""Files of texts with spans give the right spans, or say what was done with the faulty ones."""

import json
import re

import pandas as pd
import pytest

from maskwright import InputError, Settings
from maskwright.data import characters
from maskwright.data.readers import detect, entities
from maskwright.data.readers.annotated import from_words
from maskwright.tasks import registry

TEXT = " Ann met Bo Li in Rome."
SPANS = [(1, 4, "PER"), (9, 14, "PER"), (18, 22, "LOC")]


def write(path, rows):
    table = pd.DataFrame(rows)
    if path.suffix == ".jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        table.to_parquet(path) if path.suffix == ".parquet" else table.to_csv(path, index=False)
    return path


def read(path, **options):
    """Return each text's entities as their words and labels, and the findings."""
    file = registry.inspect(path, Settings(**options), "train")
    settings = Settings(**options | registry.infer_settings(file, Settings(**options)))
    assert settings.task == "tag"
    found = [
        [(item.text[start:end], label) for start, end, label in item.spans] for item in entities.read(file, settings)
    ]
    return found, " ".join(finding.message for finding in file.findings.values())


def as_dicts(spans, keys=("start", "end", "label")):
    return [dict(zip(keys, span, strict=False)) for span in spans]


@pytest.mark.parametrize(
    ("name", "column", "cell"),
    [
        ("a.jsonl", "entities", as_dicts(SPANS)),
        ("a.jsonl", "marks", SPANS[::-1] + SPANS),
        ("a.jsonl", "Spans", as_dicts(SPANS, ("Start", "End", "Type"))),
        ("a.jsonl", "entities", as_dicts([(str(start), float(end), [label]) for start, end, label in SPANS])),
        ("a.jsonl", "entities", [(0, 5, "PER"), (8, 14, " PER"), (18, 22, "LOC"), (5, 8, "O")]),
        ("a.parquet", "entities", as_dicts(SPANS)),
        ("a.csv", "entities", json.dumps(as_dicts(SPANS))),
        ("a.csv", "entities", SPANS),
    ],
)
def test_spans_are_read_however_they_are_written(name, column, cell, tmp_path):
    # More texts without entities than the sample that columns are chosen from, if the column's name is a usual one.
    empty = 3 if column == "marks" else 250
    rows = [{"id": at, "text": f"Nothing at {at}.", column: []} for at in range(empty)]
    found, said = read(write(tmp_path / name, [*rows, {"id": empty, "text": TEXT, column: cell}]))
    assert found == [[]] * empty + [[("Ann", "PER"), ("Bo Li", "PER"), ("Rome", "LOC")]]
    assert not said


@pytest.mark.parametrize(
    ("text", "spans", "right", "words"),
    [
        (
            TEXT,
            [(9, 14, "PER"), (12, 14, "X")],
            ["Bo Li", "Li"],
            ["1 of 2 spans overlap", "'Li' (X, 12 to 14)", "longest"],
        ),
        (TEXT, [(18, 40, "LOC")], ["Rome."], ["1 of 1 spans run past", "line 1", "cut there"]),
        (
            TEXT,
            [(30, 40, "X"), (4, 1, "X"), (-3, 4, "X"), (1, 4, "X")],
            ["Ann"],
            ["3 of 4 spans are empty", "left out"],
        ),
        ("😀😀 Ann met Bo", [(5, 8, "X"), (13, 15, "X")], ["Ann", "Bo"], ["2 of 2 spans count an emoji"]),
        ("😀😀 Ann met Bo", [(3, 6, "X"), (11, 13, "X")], ["Ann", "Bo"], []),
        ("Hi\n\nAnn met Bo", [(6, 9, "X"), (14, 16, "X")], ["Ann", "Bo"], ["line break"]),
        ("  Ann met Bo", [(0, 3, "X"), (8, 10, "X")], ["Ann", "Bo"], ["first spaces"]),
        (TEXT, as_dicts([(16, 20, "X", "Rome")], ("start", "end", "label", "text")), ["Rome"], ["moved there"]),
        (
            TEXT,
            as_dicts([(18, 22, "X", "Roma")], ("start", "end", "label", "text")),
            ["Rome"],
            ["offsets are followed"],
        ),
    ],
)
def test_faulty_spans_are_counted_and_named_with_the_rule(text, spans, right, words, tmp_path):
    (found,), said = read(write(tmp_path / "a.jsonl", [{"text": text, "entities": spans}]))
    assert [covered for covered, _ in found] == right
    assert all(each in said for each in words)
    assert bool(said) == bool(words)


def test_a_text_that_nobody_has_annotated_is_not_one_without_entities(tmp_path):
    rows = [{"text": TEXT, "entities": SPANS}, {"text": "Bo left.", "entities": None}, {"text": "Bo came."}]
    found, said = read(write(tmp_path / "a.jsonl", rows))
    assert len(found) == 1
    assert "2 of 3 rows are not annotated" in said


@pytest.mark.parametrize(
    ("rows", "words"),
    [
        (
            [{"text": TEXT, "entities": [(start, end - 1, label) for start, end, label in SPANS]}] * 4,
            "Add 1 to each end",
        ),
        ([{"text": TEXT, "entities": SPANS}] * 2 + [{"text": TEXT, "entities": [[1, 4]]}], "line 3 .* no span"),
        ([{"tokens": TEXT.split(), "entities": as_dicts([(0, 1, "PER")])}], "may count words"),
        ([{"text": TEXT, "entities": SPANS, "intent": "meet"}], "--task tag or --task classify"),
        ([{"text": TEXT, "first": SPANS, "second": SPANS}], "--label-column first"),
    ],
)
def test_a_file_that_could_be_misread_is_refused(rows, words, tmp_path):
    with pytest.raises(InputError) as raised:
        read(write(tmp_path / "a.jsonl", rows))
    assert re.search(words, f"{raised.value.message} {raised.value.fix}")


@pytest.mark.parametrize(
    "tags",
    [
        "B-P I-P I-P O B-L B-L",
        "I-P I-P I-P O I-L B-L",
        "B-P I-P E-P O S-L S-L",
        "B-P M-P E-P O S-L S-L",
        "B-P I-P L-P O U-L U-L",
    ],
)
def test_every_scheme_gives_the_same_spans(tags):
    item = from_words(["Bo", "de", "Li", "saw", "Rome", "Oslo"], tags.split())
    assert (item.text, item.spans) == ("Bo de Li saw Rome Oslo", [(0, 8, "P"), (13, 17, "L"), (18, 22, "L")])


@pytest.mark.parametrize(
    ("words", "text"),
    [
        ("王 小 山 2 0 岁 。", "王小山20岁。"),
        ("東京 と New York へ", "東京とNew Yorkへ"),
        ("서울 에서 a b", "서울 에서 a b"),
    ],
)
def test_split_words_are_joined_as_their_script_writes_them(words, text):
    joined, places = characters.joined(words.split())
    assert (joined, [joined[start:end] for start, end in places]) == (text, words.split())


@pytest.mark.parametrize(
    ("content", "texts"),
    [
        ("  Ann has left.\r\n\r\n\tBo came \r\n", ["  Ann has left.", "\tBo came "]),
        ("王小山在东山大学\n李海明不在南海公司\n", ["王小山在东山大学", "李海明不在南海公司"]),
        ("王小山\n在\n东山大学\n\n李海明\n不在\n", ["王小山在东山大学", "李海明不在"]),
    ],
)
def test_texts_to_predict_for_are_taken_as_they_are_written(content, texts, tmp_path):
    (tmp_path / "a.txt").write_bytes(content.encode())
    file = detect.inspect(tmp_path / "a.txt", Settings(), "conll inputs")
    assert [item.text for item in entities.read_unlabelled(file, Settings(), columns_named=False)] == texts
