"""The exports of annotation tools, and other layouts of examples, give the right records or name the cause."""

import csv
import datetime
import io
import json
import re
import zipfile
from collections import Counter
from pathlib import Path

import openpyxl
import pandas as pd
import pytest

from maskwright import InputError, Settings
from maskwright.data.readers import detect, plain, records, text, workbook
from maskwright.data.readers.sources import find_sources
from maskwright.tasks import registry
from maskwright.telemetry.log import Log

CASES = Path(__file__).parents[1] / "cases"
TEXTS = [f"The parcel {name} came late." for name in ("A", "B", "C", "D", "E", "F")]
ANN = "Ann met Bo Li in Rome."
PER, LOC = {"start": 0, "end": 3, "label": "PER"}, {"start": 17, "end": 21, "label": "LOC"}


def save(path, content):
    """Write text, bytes, rows or records in the format of the path's extension."""
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, str | bytes):
        path.write_bytes(content.encode() if isinstance(content, str) else content)
    elif path.suffix == ".xlsx":
        book = openpyxl.Workbook()
        book.remove(book.active)
        for title, rows in (content if isinstance(content, dict) else {"Sheet1": content}).items():
            sheet = book.create_sheet(title)
            for row in rows:
                sheet.append(row)
        book.save(path)
    elif path.suffix == ".parquet":
        pd.DataFrame([row or [None] * len(content[0]) for row in content[1:]], columns=content[0]).to_parquet(path)
    elif path.suffix == ".csv":
        out = io.StringIO()
        csv.writer(out).writerows(content)
        save(path, out.getvalue())
    elif path.suffix == ".tsv":
        save(path, "".join("\t".join(cell or "" for cell in row) + "\n" for row in content))
    else:
        save(path, json.dumps(content) if path.suffix == ".json" else "\n".join(map(json.dumps, content)))
    return path


def tree(folder, files):
    for name, content in files.items():
        save(folder / name, content)
    return folder


class Read:
    """What `finetune` makes of a file. A resumed run, which is given the inferred settings, must make the same."""

    def __init__(self, path, split="train", **options):
        file = registry.inspect(path, Settings(**options), split)
        settings = Settings(**options | registry.infer_settings(file, Settings(**options)), text=[str(path)])
        task = registry.task_class(settings.task)
        self.task = settings.task
        self.items = task.tidied(list(task.read(file, settings)), (), file, settings)
        self.said = " ".join([*file.remarks, *(finding.message for finding in file.findings.values())])
        again = registry.inspect(path, settings, split)
        assert task.tidied(list(task.read(again, settings)), (), again, settings) == self.items

    @property
    def labels(self):
        if self.task == "tag":
            return [[(item.text[start:end], label) for start, end, label in item.spans] for item in self.items]
        return [item.labels if self.task == "multilabel" else item.label for item in self.items]


def column(path, name, use="examples", split="train", names=()):
    return [record.fields[name] for record in records.records(detect.inspect(path, Settings(), use, split, names))]


def said(path):
    file = detect.inspect(path, Settings(), "examples")
    list(records.records(file))
    return " ".join(finding.message for finding in file.findings.values())


def documents(path, **options):
    """Return what `prepare` reads."""
    context = text.ReaderContext(Settings(**options))
    sources = find_sources([str(path)], None, Log())
    files = [(source, text.inspect(source, context.options, among_many=len(sources) > 1)) for source in sources]
    return ["\n".join(lines) for source, file in files for lines in plain.by_document(text.read(source, file, context))]


def refusal(path, **options):
    with pytest.raises(InputError) as caught:
        Read(path, **options)
    return f"{caught.value.message} {caught.value.fix}"


@pytest.mark.parametrize(
    ("name", "count"),
    [("label-studio.json", 60), ("spacy-cats.jsonl", 60), ("workbook.xlsx", 60), ("class-folders", 30)],
)
def test_the_reported_classes(name, count):
    read = Read(CASES / name)
    assert (read.task, len(read.items), {*read.labels}) == ("classify", count, {"billing", "delivery", "repair"})
    assert {item.label for item in read.items if "charged twice" in item.text} == {"billing"}
    assert sorted(documents(CASES / name)) == sorted(item.text for item in read.items)


@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("doccano-spans.jsonl", 40),
        ("prodigy-spans.jsonl", 40),
        ("spacy-annotator.json", 40),
        ("word-per-row.csv", 40),
        ("brat", 10),
    ],
)
def test_the_reported_entities(name, count):
    read = Read(CASES / name)
    assert (read.task, len(read.items)) == ("tag", count)
    assert Counter(label for found in read.labels for _, label in found) == {"PER": 40, "LOC": 40}
    assert read.labels[0][:2] == [("Nuala Pike", "PER"), ("Tarnwick", "LOC")]


def test_the_reported_strings_lists_and_texts():
    assert Counter(Read(CASES / "headerless-strings.csv").labels).keys() == {"0", "1"}
    assert len(Read(CASES / "headerless-strings.csv").items) == 70
    rows = map(json.loads, (CASES / "pos-neg-lists.jsonl").read_text().splitlines())
    found = [item.texts for item in Read(CASES / "pos-neg-lists.jsonl", task="embed").items]
    assert found == [(row["query"], *row["pos"], *row["neg"]) for row in rows]
    assert (len(found), {*map(len, found)}) == (60, {5})
    sequences = documents(CASES / "sequences.fasta")
    assert len(sequences) == 30
    assert all(each.isalpha() and each.isupper() for each in sequences)
    assert documents(CASES / "brat") == [path.read_text().strip() for path in sorted(CASES.glob("brat/*.txt"))]
    cues = (CASES / "subtitles.srt").read_text().strip().split("\n\n")
    assert documents(CASES / "subtitles.srt") == ["\n".join(cue.split("\n")[2] for cue in cues)]


def choice(*labels, name="topic"):
    return {"from_name": name, "to_name": "text", "type": "choices", "value": {"choices": list(labels)}}


def region(span):
    value = {"start": span["start"], "end": span["end"], "labels": [span["label"]]}
    return {"from_name": "ner", "to_name": "text", "type": "labels", "value": value}


def by(*results, **others):
    return {"result": list(results), "was_cancelled": False, **others}


def tasks(*annotations, texts=TEXTS):
    guess = [by(choice("guess"))]
    return [
        {"id": at, "data": {"review": text, "label": "old"}, "annotations": list(given), "predictions": guess}
        for at, (text, given) in enumerate(zip(texts, annotations, strict=False), 1)
    ]


def test_label_studio_takes_one_answer_for_each_task(tmp_path):
    a, b = by(choice("a")), by(choice("b"))
    dated = [a | {"updated_at": "2025-02-01"}, b | {"updated_at": "2025-01-01"}]
    content = tasks([b, b, a], [b, b, a | {"ground_truth": True}], dated, [], [a | {"was_cancelled": True}], [by()])
    read = Read(path := save(tmp_path / "a.json", content))
    assert (read.task, read.labels) == ("classify", ["b", "a", "a"])
    assert "2 of 6 rows have annotations that disagree" in read.said
    assert "3 of 6 rows are skipped, rejected or not annotated" in read.said
    assert documents(path) == column(path, "review", "table inputs") == TEXTS
    assert Read(path, task="multilabel").labels == [("b",), ("a",), ("a",), ()]
    assert "the addresses of their texts" in refusal(save(path, [content[0] | {"data": {"text": "s3://b/1.txt"}}]))
    assert "no text in it is annotated" in refusal(save(path, tasks([], [])))


def test_label_studio_with_several_controls_needs_a_flag(tmp_path):
    stars = {"from_name": "stars", "type": "rating", "value": {"rating": 4}}
    link = {"from_id": "a", "to_id": "b", "type": "relation"}
    content = tasks([by(choice("a", "b"), stars, region(PER), link)], [by(choice("b"), stars)], [], texts=[ANN] * 3)
    path = save(tmp_path / "a.json", content)
    assert "topic, stars, ner. Name it, as in --label-column topic" in refusal(path)
    assert Read(path, label_column="Topic").labels == [("a", "b"), ("b",)]
    assert Read(path, label_column="stars").labels == ["4", "4"]
    assert column(path, "entities", "conll") == column(path, "ner", names=["ner"]) == [[PER], [], None]


def test_label_studios_offsets_after_an_emoji(tmp_path):
    marked = region(LOC | {"start": 20, "end": 24})
    marked["value"]["text"] = "Rome"
    read = Read(save(tmp_path / "a.json", tasks([by(marked)], [by()], [], texts=[f"🙂 {ANN}", *TEXTS])), task="tag")
    assert read.labels == [[("Rome", "LOC")], []]
    assert "1 of 3 rows are not annotated" in read.said


@pytest.mark.parametrize("suffix", [".json", ".csv"])
@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["a", "b", "b", "a", None], ["b", "a"]),
        (["a", *[{"choices": ["a", "b"]}] * 2, "a", None], [("a", "b"), ("a",)]),
        ([[{"rating": stars}] for stars in (1, 5, 5, 2)] + [None], ["5", "2"]),
        ([None, *[[region(LOC)["value"]]] * 2, None, None], [[("Rome", "LOC")], []]),
    ],
)
def test_label_studios_flat_exports(tmp_path, suffix, cells, expected):
    rows = [
        {"text": ANN, "id": task, "topic": cell, "annotator": at, "annotation_id": at, "created_at": "", "lead_time": 2}
        for task, at, cell in zip((1, 1, 1, 2, 3), (1, 2, 3, 4, None), cells, strict=True)
    ]
    if suffix == ".csv":
        written = [
            [json.dumps(cell) if isinstance(cell, list | dict) else cell for cell in row.values()] for row in rows
        ]
        path = save(tmp_path / "a.csv", [rows[0], *written])
    else:
        path = save(tmp_path / "a.json", [{k: v for k, v in row.items() if v or k != "topic"} for row in rows])
    assert Read(path).labels == expected


def answered(*rows):
    return [
        {"text": text, "_input_hash": len(text), "answer": "accept"} | row
        for text, row in zip(TEXTS, rows, strict=False)
    ]


def test_prodigy_spans_count_only_where_the_whole_text_was_accepted(tmp_path):
    rows = answered(
        {"spans": [PER | {"token_start": 0}, LOC | {"answer": "reject"}]},
        {},
        {"spans": [PER], "answer": "reject"},
        {"answer": "ignore"},
        {"spans": [PER], "_view_id": "ner"},
    )
    path = save(tmp_path / "a.jsonl", rows)
    assert column(path, "entities") == column(path, "spans", names=["spans"]) == [[PER], [], None, None, None]
    assert documents(path) == TEXTS[:5]
    assert "judges one span" in refusal(save(path, rows[4:]))


def test_prodigy_classes(tmp_path):
    path = tmp_path / "a.jsonl"
    options = {"options": [{"id": "a", "text": "A"}, {"id": "b", "text": "B"}], "spans": [PER], "_view_id": "choice"}
    rows = answered({"accept": ["a"]}, {"accept": ["b"]}, {"accept": ["b"], "answer": "ignore"}, {"accept": []})
    assert Read(save(path, [row | options for row in rows])).labels == ["a", "b"]
    assert Read(path, label_column="accept").labels == ["a", "b"]
    rows = answered(*({"label": "LATE", "answer": answer} for answer in ("accept", "reject", "ignore")))
    assert Read(save(path, rows)).labels == ["LATE", "not LATE"]
    votes = [rows[0] | {"_annotator_id": name, "answer": "accept" if name == "z" else "reject"} for name in "xyz"]
    assert Read(save(path, votes)).labels == ["not LATE"]
    verdicts = [(0, "A", "accept"), (0, "B", "accept"), (1, "A", "reject"), (2, "A", "reject"), (2, "B", "reject")]
    rows = [{"text": TEXTS[at], "label": label, "answer": answer} for at, label, answer in verdicts]
    assert Read(save(path, rows)).labels == [("A", "B"), ()]


@pytest.mark.parametrize("others", [{"Comments": []}, {}])
@pytest.mark.parametrize("name", ["text", "data"])
def test_doccano_classes_leave_out_what_has_none(tmp_path, name, others):
    rows = [{"id": at, name: TEXTS[at], "label": label, **others} for at, label in enumerate([["a"], [], ["b"]])]
    read = Read(save(tmp_path / "a.jsonl", rows))
    assert (read.task, read.labels) == ("classify", ["a", "b"])
    assert "1 of 3 rows are skipped, rejected or not annotated" in read.said


def test_doccanos_other_layouts(tmp_path):
    rows = [(at, TEXTS[at], label, "") for at, label in enumerate(["C##Go", "C#", ""])]
    read = Read(save(tmp_path / "a.csv", [("id", "text", "label", "Comments"), *rows]))
    assert read.labels == [("C#", "Go"), ("C#",), ()]
    assert "1 of 3 rows have no label chosen" in read.said
    path = tmp_path / "a.jsonl"
    marks = [[(7, 1), (8, 2), (7, 3)], [], [(8, 1)]]
    old = [{"id": 1, "text": ANN, "annotations": [{"label": x, "user": who} for x, who in row]} for row in marks]
    assert Read(save(path, old)).labels == ["7", "8"]
    both = [
        {"id": 1, "text": ANN, "entities": [[0, 3, "PER"]], "cats": ["a"], "Comments": []},
        {"id": 2, "text": ANN, "entities": [], "cats": ["b"], "Comments": ["Odd"]},
    ]
    assert "--label-column" in refusal(save(path, both))
    assert Read(path, task="classify").labels == ["a", "b"]
    assert column(path, "entities", "conll") == [[[0, 3, "PER"]], []]


def test_spacy_entities(tmp_path):
    pairs = [[ANN, {"entities": [[0, 3, "PER"]]}], [TEXTS[0], {"entities": []}]]
    exported = {"classes": ["PER"], "annotations": [None, *pairs]}
    as_json = [{"text": text, "ents": found["entities"], "sents": [{"start": 0, "end": 5}]} for text, found in pairs]
    for name, content in {"a.json": pairs, "a.jsonl": pairs, "b.jsonl": as_json, "b.json": exported}.items():
        assert column(path := save(tmp_path / name, content), "entities") == [[[0, 3, "PER"]], []]
        assert documents(path) == [ANN, TEXTS[0]]
    assert "1 of 3 rows are null" in said(path)
    assert "doc.to_json()" in refusal(save(tmp_path / "train.spacy", b"x\x9c\0"))


@pytest.mark.parametrize(
    ("cats", "expected"),
    [
        ([{"a": 1.0, "b": 0.0}, {"a": False, "b": True}, {}], ["a", "b"]),
        ([{"a": 1, "b": 1}, {"a": 0, "b": 1}, {}], [("a", "b"), ("b",)]),
        ([{"a": 1, "b": 0}, {"a": 0, "b": 0}, {"b": 1}], [("a",), (), ("b",)]),
        ([{"a": 1}, {"a": 0}], ["a", "not a"]),
    ],
)
def test_spacy_categories(tmp_path, cats, expected):
    pairs = [[text, {"cats": each}] for text, each in zip(TEXTS, cats, strict=False)]
    assert Read(save(tmp_path / "a.json", pairs)).labels == expected
    assert Read(save(tmp_path / "a.jsonl", [{"text": text} | each for text, each in pairs])).labels == expected


def test_naming_a_stored_column_reads_an_export_as_a_table():
    read = Read(CASES / "spacy-cats.jsonl", task="multilabel", label_column="cats.billing,cats.delivery,cats.repair")
    assert read.labels[0] == ("cats.repair",)


def test_brat(tmp_path):
    lines = "Ann met Bo\r\nLi in Rome."
    marks = "T1\tPER 0 3\tAnn\nR1\tKnows Arg1:T1 Arg2:T2\t\n#1\tAnnotatorNotes T1\tsure\n*\tSame T1 T2\n"
    files = {
        "annotation.conf": "[entities]\nPER\n",
        "train/a.txt": lines,
        "train/a.ann": marks + "T2\tPER 8 10;12 14\tBo Li\nE1\tMeet:T1\nA1\tSure E1\n",
        "train/b.txt": lines,
        "train/b.ann": "T1\tPER 0 3;17 21\tAnn Rome\r\n",
        "train/more/c.txt": ANN,
        "train/more/d.txt": ANN,
        "train/more/d.ANN": "",
        "test/e.txt": "\ufeff" + ANN,
        "test/e.ann": "T1\tPER 0 3\tAnn",
    }
    folder = tree(tmp_path, files)
    expected = [[PER, PER | {"start": 8, "end": 14}], [PER, LOC | {"label": "PER"}], None, []]
    assert column(folder, "entities") == expected
    assert column(folder, "text")[:2] == [lines, lines.replace("\r", "")]
    assert column(folder, "file") == ["train/a.txt", "train/b.txt", "train/more/c.txt", "train/more/d.txt"]
    assert "1 of 3 documents have no entity" in said(folder)
    assert "1 of 3 documents have a span in several pieces" in said(folder)
    assert column(folder, "entities", split="valid") == [[PER]]
    assert column(folder / "test/e.ann", "text") == column(folder / "test/e.txt", "text") == [ANN]
    assert len(documents(folder)) == 5
    assert "line 1 quotes 'Bob', but at those offsets e.txt has 'Ann'" in refusal(
        save(folder / "test/e.ann", "T1\tPER 0 3\tBob")
    )
    assert "line 1 is not one of brat's" in refusal(save(folder / "test/e.ann", "T1\tPER 0\tAnn"))
    assert "f.txt, which is missing" in refusal(save(folder / "test/f.ann", ""))


SENTENCES = [
    (['"', "NA", ",", "Ann", "Lee", '"', "!"], ["O", "O", "O", "B-PER", "I-PER", "O", "O"]),
    (["In", "Rome", "null", "#", "0", "."], ["O", "B-LOC", "O", "O", "O", "O"]),
] * 3
WORDS = [(str(at), *each) for at, pair in enumerate(SENTENCES, 1) for each in enumerate(zip(*pair, strict=True))]
WORD_TABLES = {
    "ids": [("sentence_id", "word", "tag"), *((at, *pair) for at, _, pair in WORDS)],
    "first ids": [
        ("Sentence #", "Word", "POS", "Tag"),
        *((None if place else f"Sentence: {at}", word, "NN"[place % 2 :], tag) for at, place, (word, tag) in WORDS),
    ],
    "in documents": [
        ("doc_id", "sent_id", "token", "label"),
        *((str(int(at) // 2), "1" if at == "1" else str(int(at) % 2), *pair) for at, _, pair in WORDS),
    ],
    "other names": [("Wort", "Satz", "Klasse"), *((word, at, tag) for at, _, (word, tag) in WORDS)],
    "counted": [("n", "word", "tag"), *((str(place + 1), *pair) for _, place, pair in WORDS)],
    "gaps": [("word", "tag"), *(row for pair in SENTENCES for row in [*zip(*pair, strict=True), ()])],
    "full stops": [("token", "label"), *(pair for _, _, pair in WORDS)],
}


@pytest.mark.parametrize("suffix", [".csv", ".tsv", ".xlsx", ".parquet"])
@pytest.mark.parametrize("layout", WORD_TABLES)
def test_a_word_in_each_row(tmp_path, layout, suffix):
    path = save(tmp_path / f"a{suffix}", WORD_TABLES[layout])
    for use in ("examples", "conll", "conll inputs"):
        assert [*zip(column(path, "tokens", use), column(path, "tags", use), strict=True)] == SENTENCES
    assert documents(path) == [" ".join(words) for words, _ in SENTENCES]
    assert Read(path).labels == [[("Ann Lee", "PER")], [("Rome", "LOC")]] * 3


def test_words_without_a_header_tags_or_prefixes(tmp_path):
    words = [words for words, _ in SENTENCES]
    for suffix in (".csv", ".tsv"):
        assert column(save(tmp_path / f"a{suffix}", WORD_TABLES["ids"][1:]), "tokens") == words
    path = save(tmp_path / "a.csv", [row[:2] for row in WORD_TABLES["ids"]])
    assert column(path, "tokens", "conll inputs") == words
    save(path, [(at, word, tag.rpartition("-")[2]) for at, word, tag in WORD_TABLES["ids"]])
    assert column(path, "tags")[1] == ["O", "LOC", "O", "O", "O", "O"]
    assert column(save(path, WORD_TABLES["first ids"]), "POS", names=["pos"])[0][:2] == ["NN", "N"]
    assert "1 of 40 rows have a tag but no word" in said(save(path, [*WORD_TABLES["ids"], ("6", "", "O")]))
    assert "line 41 has a word, but no tag" in refusal(save(path, [*WORD_TABLES["ids"], ("6", "Bo", "")]))


def test_words_with_classes_are_not_sentences(tmp_path):
    rows = [(text, word, "hard" if len(word) > 4 else "easy") for text in TEXTS for word in text.split()]
    assert Read(save(tmp_path / "a.csv", [("sentence", "word", "label"), *rows]), text_column="word").task == "classify"
    assert Read(save(tmp_path / "a.csv", [("word", "label"), *(row[1:] for row in rows)])).task == "classify"
    assert Read(CASES / "word-per-row.csv", task="classify", text_column="Word", label_column="Tag").labels[0] == "O"


def test_a_folder_for_each_class(tmp_path):
    files = {"bus/1.txt": TEXTS[0], "bus/old/2": TEXTS[1].encode("utf-16"), "train/1.txt": "Two\r\nlines\r\n"}
    clutter = {"README.md": "Hi", "bus/.DS_Store": b"\0", "bus/a.png": b"\0", "words.txt": "a", ".git/x/y": b"\0"}
    read = Read(tree(tmp_path / "a", files | clutter | {"unsup/1.txt": TEXTS[2]}))
    assert [(item.text, item.label) for item in read.items] == [
        (TEXTS[0], "bus"),
        (TEXTS[1], "bus"),
        ("Two\nlines", "train"),
    ]
    assert "no text of a class: 2 files" in read.said
    assert "1 of 4 rows are skipped" in read.said
    folder = tree(tmp_path / "b", {f"{split}/{name}/1.txt": split for split in ("train", "test") for name in "xy"})
    for split, found in (("train", "train"), ("valid", "test")):
        assert [(item.text, item.label) for item in Read(folder, split).items] == [(found, "x"), (found, "y")]
    assert "a subfolder of texts for each class" in refusal(folder / "train/x")
    assert column(folder / "train/x", "file", "table inputs") == ["1.txt"]
    assert Read(tree(tmp_path / "d", {f"data/{name}/1.txt": name for name in "xy"})).labels == ["x", "y"]
    assert "Name one file" in refusal(tree(tmp_path / "c", {"x/1.csv": "text,label", "y/1.csv": "text,label"}))


def test_a_workbook_as_people_lay_it_out(tmp_path):
    day = datetime.datetime(2025, 1, 9)
    rows = [(None, day, text.replace(" came", "\ncame"), at % 2 + 0.0) for at, text in enumerate(TEXTS)]
    table = [("Complaints, March",), (), (None, "Date", "Text", "Label"), *rows[:3], (), *rows[3:]]
    read = Read(save(tmp_path / "a.xlsx", {"Empty": [], "Read me": [("By",), ("us",)], "Data": table}))
    assert [(item.text, item.label) for item in read.items] == [(row[2], str(int(row[3]))) for row in rows]
    assert [item.line for item in read.items] == [4, 5, 6, 8, 9, 10]
    assert "B3 of the sheet 'Sheet1' is a formula" in refusal(
        save(tmp_path / "b.xlsx", [("text", "label"), ("a", 1), ("b", "=B2")])
    )


def test_a_formula_gives_its_stored_result(tmp_path):
    unsaved = save(tmp_path / "a.xlsx", [("text", "label"), (TEXTS[0], 1), (TEXTS[1], "=B2+1")])
    with zipfile.ZipFile(unsaved) as source, zipfile.ZipFile(tmp_path / "b.xlsx", "w") as saved:
        for name in source.namelist():
            saved.writestr(name, re.sub(rb"</f><v ?(/>|></v>)", b"</f><v>2</v>", source.read(name)))
    assert Read(tmp_path / "b.xlsx").labels == ["1", "2"]


def test_which_sheet_is_read(tmp_path, monkeypatch):
    first, second = ([("text", "label"), *((text, label) for text in TEXTS)] for label in "ab")
    path = save(tmp_path / "a.xlsx", {"May": first, "June": second})
    assert "May, June. Name one, as in --sheet 'May'" in refusal(path)
    assert Read(path, sheet="june").labels[0] == "b"
    assert "Did you mean June?" in refusal(path, sheet="Jun")
    path = save(tmp_path / "b.xlsx", {"Test": first, "Train": second})
    assert (Read(path).labels[0], Read(path, "valid").labels[0]) == ("b", "a")
    assert "Cannot read" in refusal(save(tmp_path / "c.xlsx", path.read_bytes()[:900]))
    assert "an old or locked Office file" in refusal(save(tmp_path / "d.xls", b"\xd0\xcf\x11\xe0\0"))
    monkeypatch.setattr(workbook, "MAX_XML", 1000)
    assert "Save the sheet as CSV" in refusal(save(tmp_path / "e.xlsx", first))


@pytest.mark.parametrize("suffix", [".jsonl", ".csv"])
def test_lists_of_matches_and_negatives(tmp_path, suffix):
    many = [f"far {number}" for number in range(9)]
    rows = [("q 1", ["a", "b's"], ["x", "y"]), ("q 2", ["c"], ["z"]), ("q 3", ["d"], []), ("q 4", [], ["x"])]

    def read(rows):
        names = ("query", "pos", "neg")
        content = [names, *rows] if suffix == ".csv" else [dict(zip(names, row, strict=True)) for row in rows]
        return Read(save(tmp_path / f"a{suffix}", content))

    expected = [("q 1", "a", "x", "y"), ("q 1", "b's", "x", "y"), ("q 2", "c", "z", "c"), ("q 3", "d", "d", "d")]
    assert [item.texts for item in read(rows).items] == expected
    assert "1 of 4 rows have an empty text" in read(rows).said
    assert "1 of 2 rows have more than 8 negatives" in read([("q 5", ["e"], many), rows[1]]).said


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "a.srt",
            "\ufeff1\r\n00:00:01,000 --> 00:00:02,000\r\n{\\an8}<i>Fish &amp;</i>\r\nchips\r\n\r\n"
            "2\r\n0:0:2,5 --> 0:0:3,0 X1:4\r\n42\r\n",
        ),
        (
            "a.txt",
            "1\n00:00:01,000 --> 00:00:02,000\nFish & chips\n2\n00:00:02,000 --> 00:00:03,000\n<font color=red>42\n",
        ),
        (
            "a.vtt",
            "WEBVTT\nKind: captions\n\nintro\n00:01.000 --> 00:02.000 line:0\n<v Ann>Fish &amp; chips\n\n"
            "NOTE odd\n\n00:02.000 --> 00:03.000\n42",
        ),
        (
            "b.vtt",
            "WEBVTT\n\n00:01.000 --> 00:02.000\n \nFish<00:01.500><c> & chips</c>\n\n"
            "00:02.000 --> 00:03.000\nFish & chips\n42",
        ),
    ],
)
def test_subtitles(tmp_path, name, content):
    assert documents(save(tmp_path / name, content)) == ["Fish & chips\n42"]
