"""Tokenizers, the audit, and preparing in shards."""

import unicodedata
from functools import partial
from itertools import pairwise

import faults
import pytest
from helpers import Command, as_text, documents, shared

import maskwright
from maskwright import InputError
from maskwright.data.corpus.store import open_corpus
from maskwright.data.readers.sources import Group


def stored(part):
    return [tuple(part.tokens[start:end].tolist()) for start, end in pairwise(part.documents)]


@pytest.mark.parametrize("kind", ["wordpiece", "bpe", "unigram"])
def test_the_same_text_gives_the_same_corpus_and_the_tokenizers_own_ids(kind, tmp_path):
    docs = [[*lines, f"A literal [MASK] or [SEP], Été {n}."] for n, lines in enumerate(documents(80))]
    (tmp_path / "text.txt").write_text(as_text(docs))
    first = (
        Command("prepare", tmp_path / "text.txt", "--tokenizer", kind, "--out", tmp_path / "a", "--json").ends(0).json
    )
    second = maskwright.prepare(tmp_path / "text.txt", tmp_path / "b", tokenizer=kind)
    assert first["audit"] == second.audit
    assert (first["documents"], first["unknown_rate"], first["findings"]) == (80, 0, [])
    corpus = open_corpus(tmp_path / "a")
    tokenizer, everything = corpus.vocabulary.for_text(), stored(corpus.train[0]) + stored(corpus.valid[0])
    assert sorted(everything) == sorted(tuple(tokenizer.encode(" ".join(lines)).ids) for lines in docs)
    assert first["tokens"] == sum(map(len, everything))
    assert not corpus.counts[corpus.vocabulary.is_special].any()
    assert "Été" in tokenizer.decode(everything[0])


@pytest.mark.parametrize("kind", ["wordpiece", "bpe", "unigram"])
@pytest.mark.parametrize("language", ["ar", "hi", "ja", "ru", "zh"])
def test_no_script_is_harmed(language, kind, tmp_path):
    path = shared(f"scripts/{language}.txt")
    result = maskwright.prepare(path, tmp_path / "corpus", tokenizer=kind)
    assert (result.unknown_rate, result.audit["lost_rate"], result.findings) == (0, 0, [])
    tokenizer, text = open_corpus(tmp_path / "corpus").vocabulary.tokenizer, path.read_text()
    before, after = (
        "".join(unicodedata.normalize("NFC", side).split())
        for side in (text, tokenizer.decode(tokenizer.encode(text).ids))
    )
    assert before == after


def test_a_tokenizer_that_harms_the_text_is_named_or_refused(tmp_path):
    vocab = shared("legacy/bert/vocab.txt")
    assert "lossy-tokenizer" in [
        found.code for found in maskwright.prepare(shared("scripts/hi.txt"), tmp_path / "hi", tokenizer=vocab).findings
    ]
    with pytest.raises(InputError, match="unknown, such as"):
        maskwright.prepare(shared("scripts/zh.txt"), tmp_path / "zh", tokenizer=vocab)
    assert not (tmp_path / "zh").exists()


def test_lowercase_is_a_choice(text, tmp_path):
    maskwright.prepare(text, tmp_path / "corpus", lowercase=True)
    tokenizer = open_corpus(tmp_path / "corpus").vocabulary.tokenizer
    assert tokenizer.decode(tokenizer.encode("The Été").ids) == "the été"


def test_duplicates_are_reported_and_never_straddle_the_split(tmp_path):
    (tmp_path / "text.txt").write_text(
        as_text([[*lines, "Subscribe to our newsletter."] for lines in documents(100)] * 3)
    )
    result = maskwright.prepare(tmp_path / "text.txt", tmp_path / "corpus")
    assert [found.code for found in result.findings] == ["duplicates"]
    assert "newsletter" in result.findings[0].message
    assert result.audit["duplicate_rate"] == pytest.approx(0.7, abs=0.03)
    corpus = open_corpus(tmp_path / "corpus")
    assert {*stored(corpus.train[0])}.isdisjoint(stored(corpus.valid[0]))


def test_workers_and_kills_do_not_change_the_corpus(text, tmp_path):
    def prepare(name, workers, kill_after=None):
        return Command(
            "prepare",
            text,
            "--out",
            tmp_path / name,
            "--workers",
            workers,
            "--json",
            before=partial(faults.small_shards, 5000, kill_after),
        )

    one, three = prepare("one", 1).ends(0), prepare("three", 3).ends(0)
    prepare("killed", 1, kill_after=9).ends(-9)
    resumed = prepare("killed", 1).ends(0)
    assert "Reused 9 of" in resumed.stderr
    assert one.json["audit"] == three.json["audit"] == resumed.json["audit"]
    assert not list((tmp_path / "killed").glob(".corpus.partial"))


def test_thousands_of_files_and_shards_need_few_handles(start, tmp_path):
    (tmp_path / "docs").mkdir()
    for number, lines in enumerate(documents(2000)):
        (tmp_path / "docs" / f"{number}.txt").write_text("\n".join(lines[:2]))
    command = start("--steps", 2, "--workers", 1, text=tmp_path / "docs", before=partial(faults.small_shards, 1)).ends(
        0
    )
    assert "2,000 documents" in command.stderr


def test_another_corpus_is_not_overwritten(corpus, tmp_path):
    (tmp_path / "other.txt").write_text(as_text(documents(50, seed=9)))
    with pytest.raises(InputError, match="other text"):
        maskwright.prepare(tmp_path / "other.txt", corpus)
    assert open_corpus(corpus).index["audit"]["documents"] == 400


def test_the_group_key_that_corpora_hash_never_changes():
    assert Group().stored_key == "Group(language=None, aligned_language=None, weight=1.0)"
    assert Group("en", "fr", 0.5).stored_key == "Group(language='en', aligned_language='fr', weight=0.5)"
