"""Every form of a text gives the same corpus as the clean file."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tempfile
import tracemalloc
from pathlib import Path

import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest
from helpers import as_text, documents, shared
from hypothesis import given, settings
from hypothesis import strategies as st

import maskwright
from maskwright import InputError
from maskwright.config.schema import ReadingSettings
from maskwright.data.readers import text as text_readers
from maskwright.data.readers.open import encoding_of
from maskwright.data.readers.plain import END
from maskwright.data.readers.sources import Group, Source
from maskwright.data.readers.text import ReaderContext
from maskwright.hf import tokenizers

DOCS = [[*lines, f'Zoë said, "it\'s {n}; naïve | 東京".'] for n, lines in enumerate(documents(30))]
TEXT = as_text(DOCS)
RECORDS = [{"id": n, "title": f"No. {n}", "text": "\n".join(lines)} for n, lines in enumerate(DOCS)]
JSONL = "".join(json.dumps(record) + "\n" for record in RECORDS)
TABLE = pa.Table.from_pylist(RECORDS)


def delimited(records=RECORDS, **dialect):
    out = io.StringIO()
    csv.writer(out, **dialect).writerows([records[0].keys(), *(record.values() for record in records)])
    return out.getvalue()


def written(write):
    sink = io.BytesIO()
    write(TABLE, sink)
    return sink.getvalue()


FORMS = {
    "bom.txt": TEXT.encode("utf-8-sig"),
    "utf16.txt": TEXT.encode("utf-16"),
    "utf16-be.txt": f"\ufeff{TEXT}".encode("utf-16-be"),
    "utf32.txt": TEXT.encode("utf-32"),
    "crlf.txt": TEXT.replace("\n", "\r\n"),
    "cr.txt": TEXT.replace("\n", "\r"),
    "UPPER.TXT": TEXT,
    "spaced.txt": "\n" + TEXT.replace("\n\n", "\n \t\n\n").rstrip(),
    "a.txt.gz": gzip.compress(TEXT.encode()),
    "a.txt.bz2": bz2.compress(TEXT.encode()),
    "a.txt.xz": lzma.compress(TEXT.encode()),
    "a.txt.zst": pa.compress(TEXT.encode(), "zstd", asbytes=True),
    "odd [1].txt": TEXT,
    "a.jsonl": JSONL,
    "compact.json": json.dumps({"data": RECORDS}),
    "A.JSONL.GZ": gzip.compress(JSONL.encode("utf-8-sig")),
    "array.json": json.dumps(RECORDS, indent=1),
    "nested.jsonl": "".join(json.dumps({"id": 1, "page": {"words": record["text"]}}) + "\r\n" for record in RECORDS),
    "a.csv": delimited(),
    "semicolons.CSV": delimited(delimiter=";").encode("utf-8-sig"),
    "pipes.csv": delimited(delimiter="|", quoting=csv.QUOTE_ALL),
    "escaped.csv": delimited(doublequote=False, escapechar="\\", quoting=csv.QUOTE_ALL),
    "titled.csv": "Export of all articles,,\r\n\r\n" + delimited(),
    "declared.csv": "sep=;\n" + delimited(delimiter=";"),
    "a.tsv": delimited(delimiter="\t").encode("utf-16"),
    "a.parquet": written(pyarrow.parquet.write_table),
    "a.arrow": written(pyarrow.feather.write_feather),
    "wiki_00": "".join(f'<doc id="{r["id"]}" title="x">\n{r["text"]}\n\n</doc>\n' for r in RECORDS),
}


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def inspected(path, **options):
    return text_readers.inspect(Source(path, Group()), ReadingSettings(**options))


def read(path, **options):
    return text_readers.read(Source(path, Group()), inspected(path, **options), ReaderContext(ReadingSettings()))


def fingerprint(text, **options):
    with tempfile.TemporaryDirectory() as folder:
        return maskwright.prepare(text, folder, **options).audit["fingerprint"]


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    return fingerprint(put(tmp_path_factory.mktemp("clean") / "clean.txt", TEXT))


@pytest.mark.parametrize("name", FORMS)
def test_forms(name, clean, tmp_path):
    assert fingerprint(put(tmp_path / name, FORMS[name])) == clean


def test_folders_globs_and_manifests(clean, tmp_path):
    for number, lines in enumerate(DOCS):
        put(tmp_path / "docs" / f"part{number // 10}" / f"{number:02}.txt", "\n".join(lines))
    put(tmp_path / "docs" / ".DS_Store", b"\0\0\0\1Bud1")
    manifest = put(tmp_path / "all.yaml", "sources:\n- path: docs/part0\n- docs/part[12]/*.txt\n")
    assert {fingerprint(text) for text in (tmp_path / "docs", f"{tmp_path}/docs/**/*.txt", manifest)} == {clean}


def test_a_saved_dataset(clean, tmp_path):
    datasets = pytest.importorskip("datasets")
    test = datasets.Dataset.from_list([record | {"text": "Never to be trained on."} for record in RECORDS])
    datasets.DatasetDict(train=datasets.Dataset.from_list(RECORDS), test=test).save_to_disk(tmp_path / "saved")
    assert fingerprint(tmp_path / "saved") == clean


def test_one_document_a_line_and_one_giant_line(tmp_path):
    paragraphs = [" ".join(lines) for lines in documents(200)]
    counts = []
    for name, separator in (("blank", "\n\n"), ("lines", "\n"), ("giant", " ")):
        path = put(tmp_path / f"{name}.txt", separator.join(paragraphs))
        audit = maskwright.prepare(path, tmp_path / name, tokenizer="wordpiece").audit
        counts.append((audit["documents"], audit["sentences"], audit["tokens"]))
        assert audit["held_out_tokens"]
    assert counts[0] == counts[1] == (200, *counts[2][1:])
    assert counts[0][1] == sum(map(len, documents(200)))


def test_an_older_encoding_is_named_and_can_be_given(tmp_path):
    text = TEXT.replace("東京", "Köln")
    path = put(tmp_path / "old.txt", text.encode("cp1252"))
    with pytest.raises(InputError, match=rf"old.txt, line {len(DOCS[0])} .*--encoding cp1252"):
        fingerprint(path)
    assert fingerprint(path, encoding="cp1252") == fingerprint(put(tmp_path / "new.txt", text))


@pytest.mark.parametrize("suffix", ["txt", "jsonl", "csv", "txt.gz"])
@pytest.mark.parametrize(
    ("encoding", "words"),
    [
        ("cp1252", "Größe “café”"),
        ("cp1251", "Добрый день"),
        ("gb18030", "联通 公司"),
        ("shift_jis", "東京 です"),
        ("utf-16-le", "plain words"),
        ("utf-16-be", "Добрый день"),
    ],
)
def test_an_encoding_applies_only_to_the_files_that_need_it(encoding, words, suffix, tmp_path):
    def saved(lines, encoding):
        records = [{"id": n, "text": line} for n, line in enumerate(lines)]
        forms = {"jsonl": "\n".join(json.dumps(r, ensure_ascii=False) for r in records), "csv": delimited(records)}
        content = forms.get(suffix, "\n".join(lines)).encode(encoding)
        return put(tmp_path / f"a.{suffix}", gzip.compress(content, 1) if suffix.endswith("gz") else content)

    lines = [*["Some plain words " * 40 + "end."] * 150, f"It ends with {words}."]
    for actual in ("utf-8", "utf-16", encoding):
        assert [item for item in read(saved(lines, actual), encoding=encoding) if item] == lines, actual
    with pytest.raises(InputError, match=rf"a\.{suffix}, line \d+ .*--encoding") as caught:
        list(read(saved(lines, encoding)))
    assert caught.value.code == "encoding"


def test_an_encoding_in_seven_bits_can_be_given(tmp_path):
    assert next(read(put(tmp_path / "mail.txt", "東京です".encode("iso2022_jp")), encoding="iso2022_jp")) == "東京です"


def test_damage_in_a_utf8_file_does_not_change_its_encoding(tmp_path):
    path = put(tmp_path / "a.txt", "The café is open.\n".encode() * 9000 + b"Cut at \xc3")
    with pytest.raises(InputError, match="line 9001"):
        list(read(path, encoding="latin-1"))


def test_the_encoding_of_a_large_file_is_settled_in_little_memory(tmp_path):
    path = put(tmp_path / "a.txt", b"plain " * 5_000_000 + "é".encode())
    tracemalloc.start()
    try:
        assert encoding_of(path, "cp1252") == "utf-8"
        assert tracemalloc.get_traced_memory()[1] < 3_000_000
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        (
            "two.csv",
            delimited([{"question": r["text"], "reply": r["text"]} for r in RECORDS]),
            "question, reply.*--text-column",
        ),
        ("broken.jsonl", JSONL + '{"text": "cut\n', "line 31"),
        ("missing.jsonl", JSONL + '{"id": 3}\n', "line 31 has no field 'text'"),
        ("deep.jsonl", '{"text": ' * 5000 + '"x"' + "}" * 5000, "nests deeper than 100"),
        ("cut.txt.gz", gzip.compress(TEXT.encode())[:-40], "cut short"),
        ("cut.parquet", FORMS["a.parquet"][:-40], "cut short"),
        ("binary.txt", bytes(range(128)) * 9, "NUL"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 20 else "",
)
def test_what_is_unclear_or_broken_is_named(tmp_path, name, content, words):
    with pytest.raises(InputError, match=words) as caught:
        maskwright.prepare(put(tmp_path / name, content), tmp_path / "corpus")
    assert name in caught.value.message
    assert not (tmp_path / "corpus").exists()


def test_a_parsers_trees_are_read_as_text(tmp_path):
    (tmp_path / "parsed.txt").write_text("(ROOT (S (NP (NN Rain)) (VP (VBZ falls))))\n")
    (tmp_path / "prose.txt").write_text("(A (small) aside) opens this line (oddly)\n")
    assert [inspected(tmp_path / name).format for name in ("parsed.txt", "prose.txt")] == ["trees", "text"]


def test_a_record_past_the_limit_is_refused(tmp_path):
    with pytest.raises(InputError, match="longer than 64M"):
        fingerprint(put(tmp_path / "huge.jsonl.gz", gzip.compress(b'{"text": "' + b"a" * 65_000_000, 1)))


def test_real_wikiextractor_output(tmp_path):
    path = shared("legacy/wikiextractor/wiki_00")
    assert maskwright.prepare(path, tmp_path / "corpus").documents == path.read_text().count("<doc ")


LINES = st.text(
    st.characters(exclude_categories=["Cs", "Cc"], exclude_characters="\ufeff") | st.sampled_from(" ,;\"'\\\t"),
    max_size=30,
)
CORPORA = st.lists(
    st.lists(LINES.map(lambda line: f"Some words here {line}".strip()), min_size=1, max_size=3), min_size=2, max_size=6
)


@settings(derandomize=True, max_examples=150, deadline=None, database=None)
@given(
    CORPORA,
    st.sampled_from(["txt", "jsonl", "csv", "tsv"]),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
    st.sampled_from(["\n", "\r\n", "\r"]),
)
def test_any_text_comes_back_as_it_was_written(docs, kind, encoding, line_end):
    records = [{"id": n, "text": "\n".join(lines)} for n, lines in enumerate(docs)]
    content = {
        "txt": as_text(docs),
        "jsonl": "\n".join(json.dumps(record, ensure_ascii=False) for record in records),
        "csv": delimited(records, lineterminator="\n"),
        "tsv": delimited(records, lineterminator="\n", delimiter="\t"),
    }[kind]
    with tempfile.TemporaryDirectory() as folder:
        path = put(Path(folder, f"text.{kind}"), content.replace("\n", line_end).encode(encoding))
        items = list(read(path))
    assert items == [item for lines in docs for item in (*lines, END)]


@settings(derandomize=True, max_examples=200, deadline=None, database=None)
@given(st.sampled_from(sorted(FORMS)), st.integers(0, 3000), st.binary(max_size=4), st.integers(0, 20))
def test_damage_is_read_or_refused_but_never_crashes(name, at, inserted, removed):
    content = FORMS[name].encode() if isinstance(FORMS[name], str) else FORMS[name]
    with tempfile.TemporaryDirectory() as folder:
        path = put(Path(folder, name), content[:at] + inserted + content[at + removed :])
        try:
            assert all(item is END or item for item in read(path))
        except InputError as error:
            assert name in error.message


def test_skipped_records_are_counted_and_reported(tmp_path):
    path = put(tmp_path / "gaps.jsonl", JSONL + '{"text": ""}\n' * 2)
    findings = maskwright.prepare(path, tmp_path / "corpus").findings
    assert [(found.message, found.subject) for found in findings if found.code == "skipped-input"] == [
        ("Skipped a record whose 'text' is empty, 2 times.", "skipped: a record whose 'text' is empty")
    ]


def test_a_misspelt_file_name_gets_a_suggestion(tmp_path):
    put(tmp_path / "articles.txt", TEXT)
    with pytest.raises(InputError, match=r"Did you mean articles\.txt\?"):
        fingerprint(tmp_path / "artcles.txt")
    with pytest.raises(InputError, match="Name a text file"):
        fingerprint(tmp_path / "unknown")


SENTENCES = [line for lines in documents(30) for line in lines]
ANNOTATED = {
    "Messages": "".join(f"{'spam' if len(line) % 2 else 'ham'}\t{line}\n" for line in SENTENCES),
    "a.train": "".join(f"__label__{len(line) % 2} {line}\n" for line in SENTENCES),
    "a.conllu": "".join(
        f"# text = {line}\n"
        + "".join(f"{n}\t{word}" + "\t_" * 8 + "\n" for n, word in enumerate(line.split(), 1))
        + "\n"
        for line in SENTENCES
    ),
    "tags.txt": "".join("".join(f"{word} O\n" for word in line.split()) + "\n" for line in SENTENCES),
    "indented.txt": "".join(f"\t{line}\n" for line in SENTENCES),
    "one-column.csv": "".join(f"{line}\n" for line in SENTENCES),
}


@pytest.mark.parametrize("name", ANNOTATED)
def test_labels_and_annotations_are_not_text(name, tmp_path):
    assert [item for item in read(put(tmp_path / name, ANNOTATED[name])) if item] == SENTENCES


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("model: &m {a: *m}", "inside its own value"),
        ("a0: &a0 {x: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60)), "1,000,000"),
        ("a: " + "[" * 100_000, "nest"),
        ('{"a": ' * 500 + "1" + "}" * 500, "deeper than 100"),
    ],
    ids=["circular", "merged", "deep", "deep JSON"],
)
def test_yaml_past_the_limits_is_refused(content, words, text, tmp_path):
    path = put(tmp_path / "a.yaml", content)
    for source, options in ((text, {"config": path}), (path, {})):
        with pytest.raises(InputError, match=words):
            maskwright.prepare(source, tmp_path / "corpus", **options)


def test_a_vocabulary_decides_about_case_and_accents(tmp_path):
    specials = "[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\n"
    put(tmp_path / "cased" / "vocab.txt", specials + "The\nthe\n")
    put(tmp_path / "cased" / "config.json", '{"model_type": "bert"}')
    for name, content, words in [
        ("cased", None, "The the"),
        ("hangul.txt", "한\n글\n", "한 글"),
        ("russian.txt", "Да\nда\n", "Да да"),
    ]:
        if content:
            put(tmp_path / name, specials + content)
        assert tokenizers.load(str(tmp_path / name), None).for_text().encode(words).ids == [5, 6]
    with pytest.raises(InputError, match=r"\.vocab listing.*\.model"):
        tokenizers.load(str(put(tmp_path / "vocab.txt", "<unk>\t0\n▁cat\t-3.1\n")), None)


def test_long_sequences_of_short_documents_are_a_finding(train):
    findings = train(seq_len=1024, batch_size=1, steps=1, dry_run=True).findings
    assert "--documents file" in {found.code: found.fix for found in findings}["corpus-layout"]
