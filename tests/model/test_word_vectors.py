"""What the counted embeddings know, and the pooled loss."""

import random

import numpy as np
import pytest
import torch
from helpers import MICRO, events

import maskwright
from maskwright.config.schema import Fast
from maskwright.data.corpus.store import open_corpus
from maskwright.model import word_vectors as counting
from maskwright.objectives import pooled

DRAW = random.Random(0)
TOPICS = [["".join(DRAW.choices("bcdfghklmnprstv", k=7)) for _ in range(12)] for _ in range(24)]


@pytest.fixture(scope="module")
def topical(tmp_path_factory):
    """Every word has the same neighbours, so only its passages say its topic. One is seen once, with a capital."""
    folder = tmp_path_factory.mktemp("topics")
    lines = [" ".join(f"a {word} ." for word in DRAW.choices(DRAW.choice(TOPICS), k=8)) for _ in range(1500)]
    rare = TOPICS[0][0].capitalize() + "s"
    (folder / "text.txt").write_text("\n".join([*lines, f"a {rare} ."]))
    (folder / "valid.txt").write_text("\n".join(lines[:5]))
    words = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "a", ".", rare, "unseen", *np.ravel(TOPICS)]
    (folder / "vocab.txt").write_text("\n".join(words))
    maskwright.prepare(
        folder / "text.txt", folder / "corpus", tokenizer=folder / "vocab.txt", valid=folder / "valid.txt"
    )
    return open_corpus(folder / "corpus")


def vectors(corpus, most_tokens=10**9, **fast):
    torch.manual_seed(0)
    return counting.word_vectors(corpus, 64, most_tokens, Fast(**fast), lambda: None)


def gap_between_topics(table):
    similar = table[9:] @ table[9:].T
    topic = torch.arange(len(similar)) // 12
    is_same = topic[:, None] == topic
    return float(similar[is_same & ~torch.eye(len(topic), dtype=bool)].mean() - similar[~is_same].mean())


def test_words_of_one_topic_start_together(topical):
    assert gap_between_topics(vectors(topical, topic_init=True)) > 0.2
    assert abs(gap_between_topics(vectors(topical))) < 0.05


def test_a_rare_word_starts_beside_those_that_are_spelt_like_it(topical):
    table = vectors(topical, topic_init=True, subword_init=True)
    similar = table[9:] @ table[7]
    assert int(similar.argmax()) < 12
    assert not table[8].any()


def test_only_so_much_text_is_counted_and_from_all_over(topical, monkeypatch):
    monkeypatch.setattr(counting, "_STRETCH", 100)
    stretches = list(counting._stretches(topical, 0.1))
    assert sum(len(tokens) for tokens, _ in stretches) == pytest.approx(topical.num_tokens / 10, rel=0.05)
    assert gap_between_topics(vectors(topical, topical.num_tokens // 5, topic_init=True)) > 0.1


def test_counting_in_chunks_changes_nothing(topical, monkeypatch):
    monkeypatch.setattr(counting, "_STRETCH", 2400)
    whole = vectors(topical, topic_init=True)
    monkeypatch.setattr(counting, "_STRETCHES_AT_ONCE", 2)
    assert gap_between_topics(vectors(topical, topic_init=True)) == pytest.approx(gap_between_topics(whole), abs=0.01)


def test_the_pooled_loss_is_zero_for_weighted_embeddings_plus_any_constant():
    torch.manual_seed(0)
    words = torch.nn.Embedding(50, 16)
    weights = np.linspace(0, 1, 50, dtype=np.float32)
    rows = {"ids": np.random.default_rng(0).integers(50, size=(3, 32)), "documents": np.ones((3, 32), np.int64)}
    rows["documents"][2, 12:] = 0
    rows = {
        name: torch.from_numpy(each) for name, each in (rows | pooled.windows(rows, np.arange(3), 0, weights)).items()
    }
    assert rows["window_positions"][2].max() < 12
    embeddings = torch.nn.functional.layer_norm(words(rows["ids"].gather(1, rows["window_positions"])), [16])
    ideal = embeddings * rows["window_weights"][..., None]
    assert pooled.loss(ideal + torch.randn(16), words, rows).item() == pytest.approx(0, abs=1e-4)
    assert pooled.loss(-ideal, words, rows).item() == pytest.approx(6)


def test_the_pooled_loss_falls_and_a_continued_run_keeps_it(topical, train, run, tmp_path):
    def last_pooled(out, weight):
        train(topical.folder, out, steps=60, set=MICRO | {"objective.pooled_weight": weight})
        return np.mean([step["auxiliary_losses"]["pooled"] for step in events(out, "step")[-10:]])

    assert last_pooled(run, 3) < last_pooled(tmp_path / "without", 1e-9) - 0.02
    maskwright.pretrain(topical.folder, tmp_path / "more", from_=run, steps=1)
    assert "pooled" in events(tmp_path / "more", "step")[0]["auxiliary_losses"]
