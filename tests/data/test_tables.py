"""Labelled files, as people really have them, give the right examples or a message that names the cause."""

import csv
import gzip
import io
import json
import random

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
from helpers import documents

from maskwright import InputError, Settings
from maskwright.data.readers import columns
from maskwright.data.readers.columns import Columns
from maskwright.data.readers.records import first_records
from maskwright.tasks import registry

TEXTS = [line for lines in documents(12, seed=5) for line in lines][:40]
ROWS = [(text, "spam" if number % 3 else "ham") for number, text in enumerate(TEXTS)]


def lines(rows, delimiter="\t"):
    return "".join(delimiter.join(map(str, row)) + "\n" for row in rows)


def written(rows, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows(rows)
    return out.getvalue()


def json_lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


class Read:
    """What `finetune` makes of a file."""

    def __init__(self, path, content=None, split="train", known=(), **options):
        if content is not None:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        file = registry.inspect(path, Settings(**options), split)
        settings = Settings(**options | registry.infer_settings(file, Settings(**options)), text=[str(path)])
        task = registry.task_class(settings.task)
        self.task = settings.task
        self.columns = (settings.text_column, settings.pair_column, settings.label_column)
        self.items = task.tidied(list(task.read(file, settings)), known, file, settings)
        self.labels = task.labels_in(self.items, settings)
        self.said = " ".join([*file.remarks, *(finding.message for finding in file.findings.values())])

    @property
    def rows(self):
        return [(item.text, item.label) for item in self.items]


HEADED = [("text", "label"), *ROWS]
SAME_TABLE = {
    "named-after-a-label.csv": written([("text", "spam"), *ROWS]),
    "semicolons.csv": written(HEADED, delimiter=";").encode("utf-8-sig"),
    "unicode-text.txt": written(HEADED, delimiter="\t").encode("utf-16"),
    "capitals.CSV": written([("TEXT ", "Label "), *ROWS]),
    "titled.csv": written([("Messages, March", ""), ("", ""), *HEADED, ("", ""), ("", "")]),
    "details.tsv": lines([("Exported by", "Ann"), ("Rows", 40), (), *HEADED]),
    "groups.csv": written([("Input", "", "Labels"), *((text, "x", label) for text, label in HEADED)]),
    "german.csv": written([("Export",), ("Mein Kommentar", "Stimmung"), *ROWS], delimiter=";"),
    "group-over-no-header.tsv": lines([("Values", ""), *(row[::-1] for row in ROWS)]),
    "units.csv": written([HEADED[0], ("", "-"), *ROWS]),
    "fenced.csv": f"```csv\n{written(HEADED)}```\n",
    "spellings.csv": written([*HEADED[:-2], (TEXTS[-2], "SPAM"), (TEXTS[-1], "Ham.")]),
    "gaps.tsv": "\n".join(lines([row[::-1]]) for row in ROWS),
    "joined.tsv": lines(HEADED[:20] + HEADED[:1] + HEADED[20:]),
    "no-extension": lines(row[::-1] for row in ROWS),
    "pairs.jsonl": json_lines(ROWS),
    "splits.json": json.dumps({"test": ROWS[:3], "val": ROWS[:5], "train": ROWS}, indent=1),
}


@pytest.mark.parametrize("name", SAME_TABLE)
def test_forms_of_one_table(name, tmp_path):
    assert Read(tmp_path / name, SAME_TABLE[name]).rows == ROWS


@pytest.mark.parametrize("first", [("Great phone", "ham"), ("Great phone", "Ham"), ("Thanks", "other")])
def test_a_short_first_row_is_an_example(first, tmp_path):
    assert Read(tmp_path / "a.tsv", lines([first, *ROWS])).rows == [(first[0], first[1].lower()), *ROWS]


def test_an_unclear_first_row_is_asked_about(tmp_path):
    rows = [("play jazz", "music"), *((text.lower(), label) for text, label in ROWS)]
    with pytest.raises(InputError, match=r"line 1 \(play jazz, music\).*--no-header"):
        Read(tmp_path / "a.tsv", lines(rows))
    assert Read(tmp_path / "a.tsv", header=False).rows == rows
    assert Read(tmp_path / "a.tsv", header=True).rows == rows[1:]
    assert Read(tmp_path / "a.tsv", skip_rows=3).rows == rows[3:]


@pytest.mark.parametrize(("name", "delimiter"), [("a.tsv", "\t"), ("a.csv", ",")])
def test_stray_quotes_swallow_no_rows(name, delimiter, tmp_path):
    rows = [*ROWS[:3], ('"Opens here', "ham"), *ROWS[3:20], ('Closes at 5"', "spam"), *ROWS[20:]]
    assert Read(tmp_path / name, lines([("text", "label"), *rows], delimiter)).rows == rows


def test_stray_quotes_among_real_ones_are_named(tmp_path):
    content = written([*HEADED, ("One, two", "ham")]) + lines([('"Opens', "ham"), *ROWS[:2], ('5"', "spam")], ",")
    with pytest.raises(InputError, match=r"line 43 opens a quote that closes on line 46.*--no-quotes"):
        Read(tmp_path / "a.csv", content)


@pytest.mark.parametrize("scores", [[n / 8 for n in range(40)], [n % 9 / 2 for n in range(40)]])
def test_decimal_commas_and_a_row_of_totals(scores, tmp_path):
    rows = [("text", "score"), *zip(TEXTS, scores, strict=True), ("Celkem", sum(scores))]
    cells = [(text, score if isinstance(score, str) else f"{score:g}".replace(".", ",")) for text, score in rows]
    read = Read(tmp_path / "a.csv", lines(cells, ";"))
    assert (read.task, [item.number for item in read.items]) == ("regress", scores)
    assert "line 42 is a row of totals" in read.said


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        ("a.tsv", lines(zip(TEXTS, ["1,250", "3,400"] * 20, strict=True)), "decimals or thousands"),
        ("a.tsv", lines(zip(TEXTS, ["4", "17", "4,17", "7", "4,7"] * 8, strict=True)), "several labels"),
        ("a.txt", lines((row[::-1] for row in ROWS), " "), "tab between.*--delimiter space"),
        ("a.jsonl", json_lines([{"tokens": ["a", "b"], "ner_tags": ["O"]}]), "2 words.*1 tags"),
        ("a.txt", "(1 " * 2000 + "(2 deep)" + ")" * 2000, "deeper than 1,000"),
    ],
    ids=lambda value: value[:12],
)
def test_what_is_ambiguous_or_unsupported_is_named(name, content, words, tmp_path):
    with pytest.raises(InputError, match=words):
        Read(tmp_path / name, content)


def test_a_label_before_each_text(tmp_path):
    rows = [(text, str(number % 2)) for number, text in enumerate(TEXTS)]
    assert Read(tmp_path / "a.train", lines((row[::-1] for row in rows), " ")).rows == rows
    assert Read(tmp_path / "b.train", lines((row[::-1] for row in ROWS), " "), delimiter="space").rows == ROWS


def test_missing_labels_empty_texts_and_two_spellings_are_reported(tmp_path):
    read = Read(tmp_path / "a.tsv", lines([*HEADED, ("Some text.", "NaN"), ("", "ham"), ("More text.", "Spam")]))
    assert "'NA' in 1 row" in Read(tmp_path / "b.tsv", lines([*HEADED, ("Some text.", "NA")])).said
    assert read.labels == ["ham", "spam"]
    for words in ("1 of 43 rows have a missing label", "1 of 43 rows have an empty text", "'Spam' as 'spam'"):
        assert words in read.said


@pytest.mark.parametrize("form", ["{:,.2f}", "${:.2f}", "points", "spaces"])
def test_scores_with_marks_of_thousands_or_money(form, tmp_path):
    scores = [n * 731 + 0.25 for n in range(40)]
    marks = {"points": str.maketrans(",.", ".,"), "spaces": str.maketrans(",.", " ,")}.get(form)
    cells = [f"{score:,.2f}".translate(marks) if marks else form.format(score) for score in scores]
    read = Read(tmp_path / "a.tsv", table(text=TEXTS, price=cells))
    assert (read.task, [item.number for item in read.items]) == ("regress", scores)


def table(**cells):
    return lines([cells, *zip(*((each * 40)[:40] for each in cells.values()), strict=True)])


ROW_NUMBERS = list(range(1, 41))
TEAMS = ["billing", "delivery", "repair"]
PEOPLE = [
    f"{first} {last}"
    for first in ("Ann", "Omar", "Li", "Eva", "Tom")
    for last in ["McRae", "Roy", "Diaz", "Kim", "Oz", "Lund", "Sato", "Okoye"]
]
MOLECULES = [f"C{'C' * (n % 7)}(=O)N{'c1ccccc1' * (n // 7)}O" for n in range(40)]
COMPOUNDS = [f"{'di' * (n % 5)}{'ox' * (n // 5)}ic acid" for n in range(40)]
KEYS = {
    "numbers": ROW_NUMBERS,
    "codes": [f"T-{n * 37 % 101}" for n in range(40)],
    "hashes": [f"{n * 0x9E3779B97F4A7C15F39 + 16**20:x}" for n in range(40)],
    "days": [f"2024-03-0{n % 4 + 1}" for n in range(40)],
    "times": [f"3/{n % 4 + 1}/2024 9:{n + 10} PM" for n in range(40)],
    "months": [f"{n % 4 + 1} March 2024" for n in range(40)],
    "created_at": [45_000 + n % 4 for n in range(40)],
    "due_date": [f"{n % 4 + 1}. März 2024" for n in range(40)],
    "stamps": [f"Mon Apr 06 22:19:{n + 10} PDT 2009" for n in range(40)],
    "userId": [n * 37 % 101 for n in range(40)],
}
ADDRESSES = [f"https://example.org/{text.replace(' ', '-')}" for text in TEXTS]


def refusal(path, content, **options):
    with pytest.raises(InputError) as caught:
        Read(path, content, **options)
    return caught.value


def sample_of(path, content):
    path.write_text(content)
    return first_records(registry.inspect(path, Settings(), "train"))


@pytest.mark.parametrize("name", KEYS)
def test_keys_are_never_taken_as_the_text(name, tmp_path):
    path = tmp_path / "a.tsv"
    cells = {name: KEYS[name]}
    assert refusal(path, table(**cells, label=TEAMS)).code == "text-column"
    assert Read(path, text_column=name).columns == (name, None, "label")
    sample = sample_of(path, table(**cells, team=TEAMS))
    with pytest.raises(InputError, match="--text-column"):
        columns.evident_text_column(sample, path)
    with pytest.raises(InputError, match="--text-column"):
        columns.input_columns(sample, Columns("text", None, None), path)
    for texts in (TEXTS, MOLECULES):
        assert Read(path, table(**cells, given=texts, team=TEAMS)).columns == ("given", None, "team")
        assert columns.evident_text_column(sample_of(path, table(**cells, given=texts)), path) == "given"


PRODUCTS = [f"{person} Steel Garden Chair 2 Pack" for person in PEOPLE]
FRACTIONS = [n / 8 for n in range(40)]


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        ({"name": PEOPLE, "label": TEAMS}, ("name", None, "label")),
        ({"url": ADDRESSES, "label": TEAMS}, ("url", None, "label")),
        ({"name1": PEOPLE, "name2": PEOPLE[::-1], "label": TEAMS}, ("name1", "name2", "label")),
        ({"item_name": PRODUCTS, "note": TEXTS, "label": TEAMS}, ("item_name", "note", "label")),
        (
            {"item_name": PRODUCTS, "brand": [p[-3:] + p[0] for p in COMPOUNDS], "label": TEAMS},
            ("item_name", None, "label"),
        ),
        ({"name": COMPOUNDS, "smiles": MOLECULES, "team": TEAMS}, ("smiles", None, "team")),
        ({"author": PEOPLE, "link": ADDRESSES, "post": COMPOUNDS, "team": TEAMS}, ("post", None, "team")),
        ({"said": COMPOUNDS, "lang": ["English", "Spanish"], "label": TEAMS}, ("said", None, "label")),
        ({"text": TEXTS, "dept_id": [7, 3, 9]}, ("text", None, "dept_id")),
        ({"text": TEXTS, "yes_no": ["yes", "no"]}, ("text", None, "yes_no")),
        ({"text": TEXTS, "ease_index": FRACTIONS}, ("text", None, "ease_index")),
        ({"text": TEXTS, "code": ["8471.30.01", "6109.10.00"]}, ("text", None, "code")),
        ({"text": TEXTS, "target": [0, 1], "verified": [True, True, False]}, ("text", None, "target")),
    ],
)
def test_the_evident_columns_are_taken(cells, expected, tmp_path):
    assert Read(tmp_path / "a.tsv", table(**cells)).columns == expected


@pytest.mark.parametrize(
    "records",
    [
        [{"title": title, "paragraphs": [{"context": text} for text in TEXTS]} for title in titles]
        for titles in (MOLECULES, COMPOUNDS)
    ]
    + [[{"act": "gelu", "width": 768, "dropout": 0.1, "range": 0.02, "words": 30522, "positions": 512}]],
)
def test_a_small_part_of_a_record_is_not_its_text(records, tmp_path):
    with pytest.raises(InputError, match="--text-column"):
        columns.evident_text_column(records, tmp_path)


@pytest.mark.parametrize("name", KEYS)
def test_keys_are_never_taken_or_advised_as_the_label(name, tmp_path):
    for others in ({}, {"team": TEAMS, "urgency": [1, 2, 3, 4]}):
        error = refusal(tmp_path / "a.tsv", table(**{name: KEYS[name]}, text=TEXTS, **others))
        assert error.code == "label-column"
        assert name not in str(error).replace(str(tmp_path), "").replace("row numbers", "")


@pytest.mark.parametrize(
    ("cells", "code"),
    [
        ({"compound": COMPOUNDS, "structure": MOLECULES, "label": [0, 1]}, "text-column"),
        ({"search": ["garden furniture", "kitchen equipment"], "item": TEXTS, "label": [0, 1, 2]}, "text-column"),
        ({"customer": PEOPLE, "note": COMPOUNDS, "label": [0, 1]}, "text-column"),
        ({"text": TEXTS, "mood_id": [7, 3, 9], "source": ["web", "app"]}, "label-column"),
        ({"text": TEXTS, "is_spam": [0, 1], "has_attachment": [0, 0, 1]}, "label-column"),
        ({"text": TEXTS, "pos": [1, 0, 0], "neg": [0, 1, 0], "neu": [0, 0, 1]}, "label-column"),
        ({"text": TEXTS, "label": TEAMS, "label_2": ["", "", "", "repair"]}, "label-column"),
        ({"text": TEXTS, "labels": [{"bug": 1, "ui": 0}, {"bug": 0, "ui": 1}]}, "bad-record"),
        ({"text": TEXTS, "score": [5, 0, 17], "category": TEAMS}, "label-column"),
        ({"text": TEXTS, "price": [n / 8 for n in range(40)], "currency": ["EUR", "USD"]}, "label-column"),
        ({"text": TEXTS, "quality": [0, 1], "speed": [0, 0, 1]}, "label-column"),
        ({"text": TEXTS, "team": TEAMS, "late": [0, 1], "paid": [0, 0, 1]}, "label-column"),
        ({"text": TEXTS, "label_id": [0, 1], "label_text": ["no", "yes"]}, "label-column"),
        ({"text": TEXTS, "score": ["0,5", "1.250", "3,75"]}, "label-column"),
        ({"text": TEXTS, "label": ["bug", "bug|login", "login", "bug;login"]}, "label-column"),
        ({"Sentence": [1] * 20 + [2] * 20, "Word": COMPOUNDS, "Tag": ["O", "B-PER", "I-PER"]}, "label-column"),
    ],
)
def test_an_unsafe_guess_is_refused(cells, code, tmp_path):
    assert refusal(tmp_path / "a.tsv", table(**cells)).code == code


def test_strings_without_a_header_are_texts(tmp_path):
    rows = [(molecule, str(number % 2)) for number, molecule in enumerate(MOLECULES)]
    assert Read(tmp_path / "a.csv", written(rows)).rows == rows


def test_a_columns_number_is_not_trusted_in_another_file(tmp_path):
    sample = sample_of(tmp_path / "a.tsv", lines(zip(ROW_NUMBERS, TEXTS, strict=True)))
    assert columns.input_columns(sample, Columns("1", None, None), tmp_path).text_column == "2"


@pytest.mark.parametrize(
    ("cells", "labels"),
    [
        (["billing", "bug|login", "billing|bug", "login"], ["billing", "bug", "login"]),
        (["billing", "bug|login"], ["billing", "bug", "login"]),
        (["bug", "BUG|login", "login", "bug | login", ""], ["bug", "login"]),
        (["bug", "bug; login", "login"], ["bug", "login"]),
        *((["体育", f"体育{mark}科技", "科技"], ["体育", "科技"]) for mark in "，、；"),
    ],
)
def test_combined_labels_are_divided(cells, labels, tmp_path):
    read = Read(tmp_path / "a.tsv", table(text=TEXTS, labels=cells))
    assert (read.task, read.labels) == ("multilabel", labels)


def test_labels_on_lines_of_their_own(tmp_path):
    rows = zip(TEXTS, ["bug", "bug\nlogin", "login", "bug"] * 10, strict=True)
    assert Read(tmp_path / "a.csv", written([HEADED[0], *rows])).labels == ["bug", "login"]


def test_one_late_combination_is_found(tmp_path):
    read = Read(tmp_path / "a.tsv", lines([*HEADED, *ROWS * 60, ("Both of them.", "ham|spam"), *ROWS]))
    assert (read.task, read.labels) == ("multilabel", ["ham", "spam"])


@pytest.mark.parametrize(
    "cells",
    [
        ["tax", "bug,login"],
        ["bug", "bug, login"],
        ["bug", "login", "bug/login"],
        ["bug", "login", "bug#login"],
        ["bug login", "login ui", "ui bug", "bug login ui"],
        ["bug|login", "bug|crash", "wish|theme"],
    ],
)
def test_what_may_be_one_class_or_several_labels_takes_the_task(cells, tmp_path):
    path = tmp_path / "a.tsv"
    assert "--task multilabel" in str(refusal(path, table(text=TEXTS, label=cells)))
    assert Read(path, task="classify").labels == sorted(cells)
    assert {"bug", "login"} <= {*Read(path, task="multilabel").labels}


def test_a_class_may_have_a_mark_in_its_name(tmp_path):
    cells = ["Food, drink", "Loan", "Loan, lease, or credit", "Sci/Tech", "good", "very good", "农、林"]
    assert Read(tmp_path / "a.tsv", table(text=TEXTS, label=cells)).labels == cells


@pytest.mark.parametrize("cells", [["A", "Am", "a"], ["AAA", "Aaa", "Baa"], ["Apple", "apple"]])
def test_labels_that_case_tells_apart_stay_apart(cells, tmp_path):
    read = Read(tmp_path / "a.tsv", table(text=TEXTS, label=cells))
    assert (read.labels, bool(read.said)) == (cells, True)


@pytest.mark.parametrize(("no", "yes"), [(0, 1), ("0.0", "1.0"), ("FALSE", "TRUE"), ("no", "Yes"), ("", "x")])
def test_a_column_for_each_label(no, yes, tmp_path):
    flags = {"late": [no, yes], "lost, stolen": [no, no, yes], "out of date": [0]}
    read = Read(tmp_path / "a.tsv", table(id=ROW_NUMBERS, note=TEXTS, **flags), task="multilabel")
    assert (read.task, read.columns) == ("multilabel", ("note", None, 'late,"lost, stolen",out of date'))
    both = ("late", "lost, stolen")
    assert [item.labels for item in read.items[:6]] == [(), both[:1], both[1:], both[:1], (), both]


def test_columns_of_labels_can_be_listed_and_are_checked(tmp_path):
    path = tmp_path / "a.tsv"
    content = table(text=TEXTS, late=[0, 1], lost=[0, 0, 1], read=[1, 0], team=TEAMS)
    assert Read(path, content + "Total\t20\t13\t20\t\n", label_column="LATE, lost").labels == ["late", "lost"]
    assert Read(path, content, label_column="late").task == "classify"
    for row in ("More.\t0\t-1\t0\trepair\n", "More.\t0\t\t0\trepair\n"):
        assert "line 42" in str(refusal(path, content + row, task="multilabel"))
    assert Read(path, content + "More.\t-1\t-1\t-1\trepair\n" * 40, task="multilabel").items[-1].text == TEXTS[-1]
    assert refusal(path, content, label_column="late,lost", known=["late", "lost", "read"]).code == "label-column"


def test_lists_of_booleans_are_flags(tmp_path):
    content = json_lines({"text": text, "labels": [n % 2 == 0, False, n % 3 == 0]} for n, text in enumerate(TEXTS))
    assert [item.labels for item in Read(tmp_path / "a.jsonl", content).items[:4]] == [("0", "2"), (), ("0",), ("2",)]
    assert Read(tmp_path / "a.jsonl", known=["False", "True"]).labels == ["False", "True"]


def test_the_labels_of_a_stored_run_stay_apart(tmp_path):
    known = ["-", "Spam", "ham", "spam"]
    assert Read(tmp_path / "a.tsv", lines([*HEADED, ("More.", "Spam"), ("", "-")]), known=known).labels == known


def test_class_names_splits_and_unused_timestamps(tmp_path):
    datasets = pytest.importorskip("datasets")
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["spam", "ham"]))
    data = datasets.Dataset.from_list([{"text": text, "label": label} for text, label in ROWS], features)
    table = data.data.table.append_column("seen", pa.array(range(1, 41), pa.timestamp("ns")))
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    datasets.DatasetDict(train=data, test=data.select(range(9))).save_to_disk(tmp_path / "saved")
    for name in ("a.parquet", "saved", "saved/train"):
        read = Read(tmp_path / name)
        assert (read.rows, read.labels) == (ROWS, ["spam", "ham"])
    assert Read(tmp_path / "saved", split="valid").rows == ROWS[:9]


WORDS = ["#", "Ann", "saw", "#Rome"]
TAGS = ["O", "B-PER", "O", "B-LOC"]
NUMBERED = list(enumerate(zip(WORDS, TAGS, strict=True), 1))
TAGGED = {
    "a.jsonl": json_lines([{"id": "1", "tokens": WORDS, "pos_tags": [1, 2, 3, 4], "ner_tags": TAGS}]),
    "a.txt": "# a comment\n#newdoc\n" + lines(zip(WORDS, TAGS, strict=True), " ") + "\n",
    "a.iob2": "# text = x\n" + lines((number, word, tag, "-", "ann") for number, (word, tag) in NUMBERED) + "\n",
    "a.conllu": "# newdoc\n"
    + lines([("1-2", "x", *"_" * 8), *((number, word, "_", tag, *"_" * 6) for number, (word, tag) in NUMBERED)])
    + "\n",
}


@pytest.mark.parametrize("name", TAGGED)
def test_forms_of_tagged_sentences(name, tmp_path):
    read = Read(tmp_path / name, TAGGED[name] * 3)
    assert (read.task, [(item.words, item.tags) for item in read.items]) == ("tag", [(WORDS, TAGS)] * 3)


def test_the_column_of_tags_can_be_chosen(tmp_path):
    assert Read(tmp_path / "a.iob2", TAGGED["a.iob2"], label_column="5").labels == ["ann"]
    with pytest.raises(InputError, match=r"--pair-column.*cannot apply"):
        Read(tmp_path / "a.iob2", pair_column="1")


def random_table(draw):
    pieces = ["river", "Zoë", "東京", "it's", '5"', '"so"', '"', ",", ";", "|", "\\", "\t", "\n", "#", "1,5", "text"]
    labels = draw.choice([["0", "1"], ["spam", "ham", "not sure"], ["text", "label"], ["0.25", "1.5", "3"]])
    records = []
    for number in range(draw.randrange(8, 40)):
        text = " ".join(["Some", *draw.choices(pieces, k=draw.randrange(8)), "words"])
        records.append({"id": number, "text": text, "label": labels[number % len(labels)]})
    names = draw.sample(["text", "label", "id"][: draw.randrange(2, 4)], k=2)
    names = list(dict.fromkeys([*names, "text", "label"]))
    return [{name: record[name] for name in names} for record in records]


@pytest.mark.parametrize("seed", range(40))
def test_random_tables_come_back_from_every_format(seed, tmp_path):
    draw = random.Random(seed)
    records = random_table(draw)
    rows = [list(records[0]), *(record.values() for record in records)]
    quoting = draw.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL])
    encoding = draw.choice(["utf-8", "utf-8-sig", "utf-16"])
    pyarrow.parquet.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet")
    pyarrow.feather.write_feather(pa.Table.from_pylist(records), tmp_path / "a.arrow")
    contents = {
        "a.parquet": None,
        "a.arrow": None,
        "a.csv": written(rows, delimiter=draw.choice(",;|"), quoting=quoting).encode(encoding),
        "a.tsv": written(rows, delimiter="\t", quoting=quoting).encode(encoding),
        "a.csv.gz": gzip.compress(written(rows).encode()),
        "a.jsonl": json_lines(records).encode(encoding),
        "a.json": json.dumps(draw.choice([records, {"data": records}]), indent=draw.choice([None, 1])),
    }
    for name, content in contents.items():
        assert Read(tmp_path / name, content).rows == [(record["text"], record["label"]) for record in records], name
