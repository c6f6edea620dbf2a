"""A trimmed vocabulary spells its own text as before, and any other without new unknown tokens."""

import random
from pathlib import Path

import numpy as np
import pytest
from helpers import documents

import maskwright
from maskwright.data.corpus.store import open_corpus
from maskwright.data.tokenizer import trimming
from maskwright.hf import tokenizers
from maskwright.tasks.transfer_set import as_tokens
from maskwright.tasks.variants import Variants

LINES = [line for lines in documents(200) for line in lines]
OWN = [line for line in LINES if "baker" in line or "pilot" in line] * 3


def counted(vocabulary, lines):
    ids = [token for line in lines for token in vocabulary.tokenizer.encode(line).ids]
    return np.bincount(ids, minlength=vocabulary.size)


def pieces(vocabulary, lines):
    return [[vocabulary.pieces[token] for token in vocabulary.tokenizer.encode(*line).ids] for line in lines]


def assert_sound(whole, own, others):
    small = trimming.trimmed(whole, trimming.tokens_to_keep(whole, counted(whole, own), len(own)))
    assert small.size < 0.8 * whole.size
    assert {role: small.token(role) for role in small.ids} == {role: whole.token(role) for role in whole.ids}
    same = [[line] for line in own] + [own[:2], [whole.token("mask")]]
    assert pieces(small, same) == pieces(whole, same)
    assert counted(small, others)[small.ids["unk"]] == counted(whole, others)[whole.ids["unk"]]
    for line in others:
        before, after = (each.tokenizer.decode(each.tokenizer.encode(line).ids) for each in (whole, small))
        assert after == before


def made_up_words(alphabet):
    draw = random.Random(0)
    return [" ".join("".join(draw.choices(alphabet, k=draw.randrange(1, 9))) for _ in range(5)) for _ in range(300)]


@pytest.mark.parametrize("kind", ["wordpiece", "bpe", "unigram"])
def test_each_kind_of_tokenizer(kind, text, tmp_path):
    more = tmp_path / "more.txt"
    more.write_text(text.read_text() + "\n\n".join(made_up_words("abcdeéñ") * 3))
    whole = open_corpus(
        Path(maskwright.prepare(more, tmp_path / "more", tokenizer=kind, vocab_size=900).out)
    ).vocabulary
    assert_sound(whole, OWN, [*LINES[:100], *made_up_words("abcdefghijklmnopqrstuvwxyzéñ字")])


@pytest.mark.hub
@pytest.mark.parametrize(
    "name",
    [
        "google-bert/bert-base-uncased",
        "FacebookAI/roberta-base",
        "answerdotai/ModernBERT-base",
        "albert/albert-base-v2",
    ],
)
def test_published_tokenizers(name):
    others = [*LINES[:100], *made_up_words("abcdefghijklmnopqrstuvwxyzQéñß-7字д🙂"), "Antidisestablishmentarianism"]
    assert_sound(tokenizers.load(name, None), OWN, others)


def test_text_with_many_rare_words_keeps_their_like(corpus):
    whole = open_corpus(corpus).vocabulary
    seen_once = np.arange(whole.size) % 2
    assert trimming.tokens_to_keep(whole, seen_once, 500).mean() > 0.9
    assert trimming.tokens_to_keep(whole, 2 * seen_once, 500).mean() < 0.8
    assert trimming.tokens_to_keep(whole, 2 * seen_once, 50).all()


def test_a_variant_has_its_rows_words_in_their_places_and_only_kept_tokens(corpus):
    whole = open_corpus(corpus).vocabulary
    rows = [as_tokens({"ids": np.array(whole.tokenizer.encode(line).ids)}) for line in OWN]
    counts = counted(whole, OWN)
    is_kept = (counts > 0) | (np.arange(whole.size) % 2 == 0)
    variants = Variants(whole, counts, is_kept, seed=0)
    before, after, again, other = (
        np.concatenate(each)["ids"] for each in (rows, *(variants.of(rows, n) for n in (0, 0, 1)))
    )
    assert 0.02 < np.mean(before != after) < 0.3
    assert is_kept[after].all() and not counts[after].all()
    assert (whole.is_special[after] == whole.is_special[before]).all()
    assert (whole.word_edges[0][after] == whole.word_edges[0][before]).all()
    assert (after == again).all() and (after != other).any()
