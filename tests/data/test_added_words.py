"""`--add-words`, with each kind of tokenizer."""

import shutil

import published
import pytest
import torch
import transformers
from helpers import SHAPE, as_text, documents, losses

import maskwright
from maskwright import InputError

OLD_TEXT = "An old baker kneads 12 dough, [MASK] at night."


@pytest.fixture
def jargon(tmp_path):
    path = tmp_path / "jargon.txt"
    path.write_text(as_text(documents(100)).replace("baker", "thermodynamicist").replace("nets", "hamstrings"))
    return path


@pytest.mark.parametrize("kind", ["wordpiece", "bpe", "unigram"])
def test_listed_words_become_tokens_that_start_from_their_pieces(kind, text, jargon, tmp_path, run):
    corpus = tmp_path / "corpus"
    maskwright.prepare(text, corpus, tokenizer=kind)
    source = published.save(tmp_path / "source", "mpnet" if kind == "unigram" else "bert", corpus)
    (tmp_path / "words.txt").write_text("\ufeffthermodynamicist\r\n\r\n hamstrings \r\nThe\r\nanti-hero\r\n")
    maskwright.pretrain(jargon, run, from_=source, add_words=tmp_path / "words.txt", steps=1, lr=1e-9, **SHAPE)

    before, after = (transformers.AutoTokenizer.from_pretrained(folder) for folder in (source, run / "model"))
    assert after(OLD_TEXT).input_ids == before(OLD_TEXT).input_ids
    table = transformers.AutoModelForMaskedLM.from_pretrained(run / "model").get_input_embeddings().weight
    for word in ("thermodynamicist", "hamstrings", "anti-hero"):
        (token,) = after(f"An {word}").input_ids[len(after("An").input_ids) - 1 : -1]
        pieces = before(f"An {word}").input_ids[len(before("An").input_ids) - 1 : -1]
        assert len(pieces) > 1
        torch.testing.assert_close(table[token], table[pieces].mean(0))
    assert after.decode(after("The hamstrings today", add_special_tokens=False).input_ids) == "The hamstrings today"


def test_the_words_that_save_most_are_chosen(corpus, jargon, tmp_path, run):
    added = maskwright.prepare(jargon, tmp_path / "more", tokenizer=corpus, add_words=1).audit["added_words"]
    assert (added["tokens"], added["examples"]) == (1, ["thermodynamicist"])
    assert added["tokens_per_word_after"] < added["tokens_per_word_before"] - 0.05
    source = published.save(tmp_path / "source", "bert", corpus)
    maskwright.pretrain(tmp_path / "more", run, from_=source, steps=1, **SHAPE)
    assert transformers.AutoTokenizer.from_pretrained(run / "model").tokenize("thermodynamicist") == added["examples"]


def test_a_run_with_added_words_resumes_even_without_its_corpus(trained, jargon, tmp_path, run):
    options = {"from_": trained, "add_words": 2, "set": {"schedule.shape": "constant"}, "warmup": 1, **SHAPE}
    maskwright.pretrain(jargon, tmp_path / "whole", steps=6, **options)
    maskwright.pretrain(jargon, run, steps=2, **options)
    maskwright.pretrain(jargon, run, steps=4, **options)
    shutil.rmtree(run / "corpus")
    maskwright.pretrain(jargon, run, steps=6, **options)
    assert losses(run) == losses(tmp_path / "whole")


def test_another_list_is_not_taken_for_the_same(corpus, jargon, tmp_path):
    words = tmp_path / "words.txt"
    words.write_text("hamstrings\n")
    maskwright.prepare(jargon, tmp_path / "more", tokenizer=corpus, add_words=words)
    words.write_text("thermodynamicist\n")
    with pytest.raises(InputError, match="other options"):
        maskwright.prepare(jargon, tmp_path / "more", tokenizer=corpus, add_words=words)
    words.write_text("hamstrings\t12\n")
    with pytest.raises(InputError, match="a row of a table"):
        maskwright.prepare(jargon, tmp_path / "other", tokenizer=corpus, add_words=words)
