"""A tagger gives entities as places in the user's own text, of any length and script."""

import html
import json
import re
from pathlib import Path

import numpy as np
import pytest
import transformers
from helpers import documents, events, shared
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, implementations

import maskwright
from maskwright import Settings
from maskwright.data.readers.annotated import Annotated, Span, from_words
from maskwright.data.tokenizer.vocabulary import complete
from maskwright.tasks import tag_mistakes
from maskwright.tasks.examples import Examples
from maskwright.tasks.tag import Tag

CASES = Path(__file__).parents[1] / "cases"
STORED_TOKENIZER = Path(__file__).parents[1] / "formats" / "1" / "corpus" / "tokenizer.json"
LABELS = ["O", "B-X", "I-X", "B-Y", "I-Y"]
LINES = [line for lines in documents(40, seed=5) for line in lines]
# Entities are in brackets, which are no part of the text.
MARKED = [
    'She flew to "[Toronto]", then to [Lisbon]/[Porto] ([Portugal]).',
    "  [Zoë Müller]'s flat\tin [São Paulo],\n\n  near [Jose\u0301].",
    "I ❤️ [Paris]😀 and 👩🏽‍🚀[Oslo]!",
    "[王小山]在[东山大学]。",
    "わたしは[トヨタ]の[東京]へ",
    "ฉันไป[กรุงเทพ]",
    "A literal [MASK] word",
]


def unmarked(marked):
    spans = [
        Span(found.start() - 2 * count, found.end() - 2 * count - 2, "X")
        for count, found in enumerate(re.finditer(r"\[.*?]", marked))
    ]
    return Annotated(re.sub(r"[][]", "", marked), spans)


def trained_tokenizer(kind):
    """It knows each character of `MARKED` but the emoji, and joins few."""
    texts = [re.sub("[❤😀👩🏽🚀]", "", " ".join(unmarked(each).text)) for each in MARKED] + LINES
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    options = {"vocab_size": 400, "special_tokens": special, "show_progress": False}
    if kind == "unigram":
        tokenizer = implementations.SentencePieceUnigramTokenizer()
        options["unk_token"] = "[UNK]"
    else:
        tokenizer = {
            "wordpiece": implementations.BertWordPieceTokenizer,
            "bytes": implementations.ByteLevelBPETokenizer,
        }[kind]()
    tokenizer.train_from_iterator(texts, **options)
    return complete(Tokenizer.from_str(tokenizer.to_str()))


@pytest.fixture(scope="module", params=["wordpiece", "bytes", "unigram"])
def vocabulary(request):
    return trained_tokenizer(request.param)


def tagger(vocabulary, labels=LABELS, **options):
    return Tag(labels, vocabulary, Settings(**{"task": "tag", "tagging": 2, "seq_len": 512} | options))


def perfect_answers(task, items):
    """What a model would answer that gave each row's own labels."""
    data = task.encode(items)
    outputs = [9.0 * np.eye(len(task.labels))[row["labels"].clip(min=0)] for row in data.rows]
    return list(map(task.answer, items, task.decode(data, outputs)))


def spans_of(answer):
    return [(each["start"], each["end"], each["label"]) for each in answer["entities"]]


@pytest.mark.parametrize("seq_len", [8, 21, 512])
def test_labels_come_back_as_the_spans_that_they_were_made_from(vocabulary, seq_len):
    items = [*map(unmarked, MARKED), unmarked(" ".join(MARKED * 20))]
    task = tagger(vocabulary, seq_len=seq_len, ordered_tags=True)
    assert [spans_of(answer) for answer in perfect_answers(task, items)] == [item.spans for item in items]
    data = task.encode(items)
    assert data.lengths.max() <= seq_len
    assert not list(task.findings(data, "all"))


@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(
    text=st.lists(
        st.text(max_size=6) | st.sampled_from([*"😀\u0301\u200d\u200b\r\n\t\xa0İßﬁ王トก.", " ", "baker", "[SEP]"]),
        max_size=30,
    ).map("".join),
    seq_len=st.integers(8, 40),
    every_token=st.booleans(),
    seed=st.integers(0, 1000),
)
def test_an_entitys_text_is_always_at_its_offsets(vocabulary, text, seq_len, every_token, seed):
    task = tagger(vocabulary, seq_len=seq_len, tag_every_token=every_token, ordered_tags=seed % 2 == 0)
    data = task.encode([task.item(text)])
    draw = np.random.default_rng(seed)
    outputs = [draw.normal(size=(len(row["ids"]), len(LABELS))) for row in data.rows]
    answer = task.answer(data.items[0], task.decode(data, outputs)[0])
    done = 0
    for entity in answer["entities"]:
        assert done <= entity["start"] < entity["end"] <= len(text)
        assert entity["text"] == text[entity["start"] : entity["end"]] == entity["text"].strip()
        assert 0 < entity["score"] <= 1
        done = entity["end"]
    # The text is whole, but for spaces and what the tokenizer drops.
    assert re.findall("[a-z王]", "".join(answer["tokens"])) == re.findall("[a-z王]", text)


def test_each_word_is_answered_for_by_a_window_that_sees_past_it(vocabulary):
    data = tagger(vocabulary, seq_len=66).encode([Annotated(" ".join(LINES))])
    rows = list(data.rows)
    assert len(rows) > 10
    assert min(row["firsts"][0] for row in rows[1:]) > 8
    assert min(len(row["ids"]) - row["firsts"][-1] for row in rows[:-1]) > 8


def test_a_span_that_cuts_a_token_is_named_and_still_scored_as_written(vocabulary):
    task = tagger(vocabulary)
    items = [Annotated("The old baker kneads", [Span(8, 11, "X")], "a.jsonl, line 7")]
    (finding,) = task.findings(task.encode(items), "training")
    assert "1 of 1 spans begin or end inside a token: 'bak' (X, 8 to 11) in a.jsonl, line 7" in finding.message
    assert spans_of(perfect_answers(task, items)[0]) == [(8, 13, "X")]
    assert task.expected(items[0]) == {("X", (8, 11))}


def test_where_many_spans_end_inside_words_every_token_is_tagged(vocabulary):
    items = [unmarked("[Oslo]ssa ja [Porto]ssa")]
    chosen = Tag.settings_from(items)
    assert spans_of(perfect_answers(tagger(vocabulary, **chosen), items)[0]) == items[0].spans
    assert not Tag.settings_from(list(map(unmarked, MARKED)))["tag_every_token"]


@pytest.mark.parametrize(
    ("words", "tags", "answered"),
    [
        ("in U.S. , @bo_li \u200b", "O S-X O S-Y O", "O B-X O B-Y O"),
        ("王 小 山 2 0 岁", "B-X M-X E-X B-Y M-Y E-Y", "B-X I-X I-X B-Y I-Y I-Y"),
        ("it's a.k.a. you I .", "L U O I E", "L U O I E"),
        ("don't go there", "VERB VERB ADV", "VERB VERB ADV"),
    ],
)
def test_split_words_get_one_tag_each(words, tags, answered, vocabulary):
    items = [from_words(words.split(), tags.split())]
    task = tagger(vocabulary, Tag.labels_in(items, Settings(tagging=2)), **Tag.settings_from(items))
    (answer,) = perfect_answers(task, items)
    assert (answer["tokens"], answer["tags"]) == (words.split(), answered.split())
    assert all(answer["text"][each["start"] : each["end"]] == each["text"] for each in answer["entities"])


def test_a_stored_tagging_run_has_the_rows_that_it_had():
    """The fingerprint is the one that the code of `tagging: 1` gave, which a resumed run must match."""
    tags = ["O", "I-a", "B-b", "M-b", "E-b", "S-a", "NOUN"] * 9
    items = [from_words(words, tags[: len(words)]) for words in (" ".join(LINES[:3]).split(), [*"王小山", "", "U.S."])]
    stored = Settings(task="tag", seq_len=16)
    task = Tag(Tag.labels_in(items, stored), complete(Tokenizer.from_file(str(STORED_TOKENIZER))), stored)
    data = task.encode(items)
    assert Examples(task, data, data, [], []).fingerprints()["fingerprint"] == "457200531518a359a7f96a106c649edc"


def test_a_long_texts_mistakes_are_shown_in_their_sentence():
    item = unmarked(f"{' '.join(LINES[:9])} Then [J. Okoro] met [Bo] in [Rome]. {' '.join(LINES[:9])}")
    okoro, bo, rome = item.spans
    error, shown = tag_mistakes.in_worst_sentence(item.text, {okoro, bo, rome}, {bo, rome._replace(label="Y")})
    assert (error, shown["text"]) == (3, "Then J. Okoro met Bo in Rome.")
    assert (shown["expected"], shown["predicted"]) == (["J. Okoro: X", "Rome: X"], ["Rome: Y"])
    assert shown["marks"]["predicted"] == [[18, 20, "X", True], [24, 28, "Y", False]]


def test_a_run_on_spans_predicts_places_and_reports_them_as_text(trained, run, tmp_path):
    label = "<b>job</b>"

    def record(lines, word=2):
        text = " ".join(lines).replace(" today", " <script>alert(1)</script>")
        words = [found.span(1) for found in re.finditer(rf"(?=The(?: \w+){{{word - 1}}} (\w+))", text)]
        return json.dumps({"text": text, "entities": [{"start": at, "end": to, "label": label} for at, to in words]})

    train, valid = tmp_path / "train.jsonl", tmp_path / "valid.jsonl"
    train.write_text("\n".join(map(record, documents(60, seed=1))))
    odd = record(["The old baker kneads bread today."], word=3)
    valid.write_text("\n".join([*map(record, documents(12, seed=2)), odd]))
    result = maskwright.finetune(trained, train, valid, run, steps=1, seq_len=32)
    assert result.metrics["f1"] > 0.9
    assert maskwright.evaluate(run, valid).metrics == pytest.approx(result.metrics)
    (answer,) = maskwright.load(run).predict(["  (The old baker kneads dough.)"])
    assert [{**each, "score": 1} for each in answer["entities"]] == [
        {"label": label, "text": "baker", "start": 11, "end": 16, "score": 1}
    ]
    page = (run / "report.html").read_text()
    assert "Scores by entity type" in page
    assert f'The old baker <mark class="missed">kneads <bdi>{html.escape(label)}</bdi></mark> bread &lt;script' in page
    assert '<mark class="wrong">baker' in page
    assert "<script>" not in page
    assert label not in page
    assert "unless it is given a `stride`" in (run / "model" / "README.md").read_text()


def test_a_tagger_that_finds_too_little_ends_with_a_lower_bias_for_no_entity(trained, tmp_path):
    """A third of the jobs are labelled, at random. So none is likely to be, but to give them all scores 0.5."""
    for name, seed in (("train", 1), ("valid", 2)):
        lines = [line.split() for lines in documents(70, seed) for line in lines]
        tags = (["O", "O", "B-job" if draw < 0.33 else "O", "O"] for draw in np.random.default_rng(seed).random(999))
        records = ({"tokens": words[:4], "tags": own} for words, own in zip(lines, tags, strict=False))
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
    result = maskwright.finetune(
        trained, tmp_path / "train.jsonl", tmp_path / "valid.jsonl", tmp_path / "run", steps=1, lr=1e-6
    )
    assert events(tmp_path / "run", "eval")[0]["metrics"]["f1"] < 0.2
    assert result.metrics["f1"] > 0.4


def test_bmes_gives_two_kinds_of_entity(trained, run):
    maskwright.finetune(trained, CASES / "bmes.char", out=run, steps=1)
    assert maskwright.load(run).labels == ["O", "B-ORG", "I-ORG", "B-PER", "I-PER"]
    classes = maskwright.evaluate(run, CASES / "bmes.char").classes
    assert {name: each["support"] for name, each in classes.items()} == {"PER": 24, "ORG": 24}
    assert events(run, "start")[0]["settings"]["ordered_tags"]


@pytest.mark.hub
def test_a_published_tagger_answers_as_its_pipeline_does():
    texts = [
        'Please call Maria Okonkwo,who left Lisbon/Porto (Portugal) for "Toronto".',
        "  Zoë Müller of Acme's São Paulo office met 王 in the U.S. 😀",
        *(line.strip('"')[:150] for line in shared("classify/ag-news/test.csv").read_text().splitlines()[1:11]),
    ]
    stock = transformers.pipeline("token-classification", "dslim/bert-base-NER", aggregation_strategy="first")
    for answer, theirs in zip(maskwright.load("dslim/bert-base-NER").predict(texts), stock(texts), strict=True):
        assert spans_of(answer) == [(each["start"], each["end"], each["entity_group"]) for each in theirs]
        assert [each["score"] for each in answer["entities"]] == pytest.approx([e["score"] for e in theirs], abs=1e-4)
