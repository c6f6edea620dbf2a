"""What the model is shown, pinned by statistics."""

import json
from collections import Counter

import numpy as np
import pytest
from helpers import MICRO, SHAPE, as_text, documents, events
from hypothesis import given, settings
from hypothesis import strategies as st

import maskwright
from maskwright import InputError, recipes
from maskwright.config.request import make_settings
from maskwright.config.schema import ObjectiveSettings
from maskwright.data.corpus.store import Partition, open_corpus
from maskwright.data.readers.sources import Group
from maskwright.data.readers.trees import opinion_words
from maskwright.data.sampling import packing, pairs
from maskwright.data.sampling.masking import Masker
from maskwright.data.sampling.packing import IGNORE, Layout, windows, windows_per_epoch
from maskwright.data.sampling.rng import shuffled
from maskwright.objectives.language_model import LanguageModel


def task_for(corpus, recipe, **values):
    opened = open_corpus(corpus)
    known = {"model.vocab_size": opened.vocabulary.size, "batch_size": 8}
    return LanguageModel(opened, make_settings(recipes.load(recipe).defaults, known, values), None)


def rows_of(task, count=600, length=64):
    return {name: tensor.numpy() for name, tensor in task.batch(range(count), slice(None), length).rows.items()}


@settings(derandomize=True, max_examples=40, deadline=None, database=None)
@given(st.integers(1, 3000), st.integers(0, 2**40))
def test_each_epoch_is_a_permutation(size, seed):
    assert sorted(shuffled(np.arange(size, 2 * size), size, seed)) == list(range(size))


def test_an_epoch_of_windows_shows_every_token_once(corpus):
    opened = open_corpus(corpus)
    part, vocabulary = opened.train[0], opened.vocabulary
    ids = windows(part, np.arange(windows_per_epoch(part, 64)), Layout(64, vocabulary.ids, 3))["ids"]
    extra = np.bincount(ids[~vocabulary.is_special[ids]], minlength=vocabulary.size) - part.counts
    assert extra.min() == 0
    assert extra.sum() < 62
    assert vocabulary.ids["pad"] not in ids


def test_the_worked_example_of_windows(monkeypatch):
    a, b, c, d, e, cls, sep = range(1, 8)
    offsets = np.array([0, 3, 5])
    part = Partition(Group(), np.array([a, b, c, d, e]), offsets, offsets, np.zeros(8), 0)
    monkeypatch.setattr(packing, "_window_starts", lambda *_: np.array([1]))
    rows = windows(part, np.arange(1), Layout(7, {"pad": 0, "cls": cls, "sep": sep}, 0))
    assert rows["ids"].tolist() == [[cls, b, c, sep, cls, d, sep]]
    assert rows["documents"].tolist() == [[1, 1, 1, 1, 2, 2, 2]]
    assert rows["positions"].tolist() == [[0, 1, 2, 3, 0, 1, 2]]


@pytest.mark.parametrize("recipe", ["modern", "bert", "roberta", "albert", "xlm"])
def test_eighty_ten_ten_and_no_special_target(corpus, recipe):
    task = task_for(corpus, recipe)
    rows, vocabulary = rows_of(task), task.corpus.vocabulary
    used = rows["targets"] != IGNORE
    targets, shown = rows["targets"][used], np.take_along_axis(rows["ids"], rows["target_positions"], 1)[used]
    masked = shown == vocabulary.ids["mask"]
    assert (masked.mean(), (shown == targets).mean()) == pytest.approx((0.8, 0.1), abs=0.02)
    assert not vocabulary.is_special[[*targets, *shown[~masked]]].any()
    assert np.take_along_axis(rows["documents"], rows["target_positions"], 1)[used].all()
    ordinary = (~vocabulary.is_special[rows["ids"]]).sum() + masked.sum()
    assert used.sum() / ordinary == pytest.approx(task.settings.objective.mask_rate, abs=0.012)


@pytest.mark.parametrize("recipe", ["modern", "albert"])
def test_a_row_does_not_depend_on_its_batch(corpus, recipe):
    task = task_for(corpus, recipe)
    whole, part = task.batch(range(10), slice(7, 9), 32), task.batch(range(7, 9), slice(None), 32)
    assert all((whole.rows[name] == part.rows[name]).all() for name in whole.rows)


def masked_places(corpus, ids, boost=None, **objective):
    opened = open_corpus(corpus)
    masker = Masker(opened.vocabulary, ObjectiveSettings(mask_keep_random=[1, 0, 0], **objective), opened.counts)
    return masker({"ids": np.tile(ids, (300, 1))}, np.arange(300), 0, boost)["ids"] == opened.vocabulary.ids["mask"]


def test_span_lengths_follow_one_over_n(corpus):
    ids = open_corpus(corpus).vocabulary.tokenizer.encode("baker " * 4000).ids
    edges = np.flatnonzero(np.diff(masked_places(corpus, ids, whole_words=True, max_ngram=3, mask_rate=0.01).ravel()))
    lengths = Counter((edges[1::2] - edges[::2]).tolist())
    assert [lengths[n] / lengths.total() for n in (1, 2, 3)] == pytest.approx([6 / 11, 3 / 11, 2 / 11], abs=0.03)


def test_spread_targets_keep_their_neighbours_in_sight_and_favour_no_place(corpus):
    ids = open_corpus(corpus).vocabulary.tokenizer.encode("baker " * 126).ids
    even, spread = (masked_places(corpus, ids, mask_rate=0.4, spread_targets=on)[:, 1:-1] for on in (False, True))
    assert (spread.sum(1) == even.sum(1)).all()
    beside_another = [(places[:, 1:] & places[:, :-1]).sum() / places.sum() for places in (even, spread)]
    assert beside_another == pytest.approx([0.4, 0.15], abs=0.03)
    assert spread.mean(0) == pytest.approx(0.4, abs=0.1)


def test_whole_words_go_together(corpus):
    encoding = open_corpus(corpus).vocabulary.tokenizer.encode("the unheard zebra kneads xyz " * 8)
    inner = np.flatnonzero([token.startswith("##") for token in encoding.tokens])
    places = masked_places(corpus, encoding.ids, whole_words=True)
    assert places[:, inner].any()
    assert (places[:, inner] == places[:, inner - 1]).all()


def test_rare_words_and_opinion_words_are_masked_more(corpus):
    opened = open_corpus(corpus)
    ids = np.array(opened.vocabulary.tokenizer.encode("the judge " * 200).ids)
    the, assess = ids == ids[1], ids == ids[2]
    rare = masked_places(corpus, ids, rare_word_power=0.5, mask_rate=0.03)
    assert rare[:, assess].sum() / rare[:, the].sum() == pytest.approx(
        (opened.counts[ids[1]] / opened.counts[ids[2]]) ** 0.5, rel=0.15
    )
    boosted = masked_places(corpus, ids, np.where(assess, 4 / 3, 1))
    assert boosted[:, assess].sum() / boosted[:, the].sum() == pytest.approx(4 / 3, abs=0.08)


def test_lexicons(tmp_path):
    (tmp_path / "senti.txt").write_text(
        "# POS\tID\na\t001\t0.5\t0\tGood#1 fine#2\tgloss\nn\t002\t0\t0\ttable#1\tgloss\n"
    )
    (tmp_path / "list.txt").write_text("; comment\ngood\r\n\r\nFine\n")
    assert opinion_words(tmp_path / "senti.txt") == opinion_words(tmp_path / "list.txt") == {"good", "fine"}


@pytest.mark.parametrize("swap", [False, True])
def test_pair_labels_are_balanced_and_true(corpus, swap):
    opened = open_corpus(corpus)
    part, special = opened.train[0], opened.vocabulary.ids
    rows = pairs.sentence_pairs(part, np.arange(2000), Layout(256, special, 0), swap=swap, short_rate=0)
    assert rows["pair_labels"].mean() == pytest.approx(0.5, abs=0.03)
    text = part.tokens.tobytes()
    for ids, segments, label in zip(rows["ids"], rows["segments"], rows["pair_labels"], strict=True):
        a, b = (ids[(segments == side) & ~opened.vocabulary.is_special[ids]].astype("<u2").tobytes() for side in (0, 1))
        assert (a + b in text) == (label == 0) or (label == 1 and len(a + b) < 60)
        assert b + a in text or not (swap and label)


@pytest.mark.parametrize("layout", [lambda lines: "\n".join(lines), lambda lines: "\n\n".join(lines)])
def test_a_corpus_that_cannot_teach_pairs_is_refused(tmp_path, run, layout):
    (tmp_path / "text.txt").write_text(layout([line for lines in documents(100) for line in lines]))
    with pytest.raises(InputError, match=r"objective\.names=mlm") as caught:
        maskwright.pretrain(tmp_path / "text.txt", run, recipe="bert", documents="blank-line")
    assert caught.value.code == "corpus-layout"


@pytest.fixture
def bilingual(tmp_path):
    lines = [line for lines in documents(80, seed=2) for line in lines]
    (tmp_path / "big.en").write_text(as_text(documents(360)))
    (tmp_path / "small.up").write_text(as_text(documents(40, seed=1)).upper())
    (tmp_path / "pairs.en").write_text("\n".join(lines))
    (tmp_path / "pairs.up").write_text("\n".join(lines).upper())
    sources = [
        {"path": "big.en", "language": "en"},
        {"path": "small.up", "language": "up"},
        {"path": "pairs.en", "aligned": "pairs.up"},
    ]
    (tmp_path / "sources.yaml").write_text(json.dumps({"sources": sources}))
    return tmp_path / "sources.yaml"


def test_language_shares_and_translation_rows(bilingual, tmp_path):
    maskwright.prepare(bilingual, tmp_path / "corpus")
    task = task_for(tmp_path / "corpus", "xlm", **{"model.languages": ["en", "up"]})
    rows, (big, small, _) = rows_of(task, 2000), task.corpus.train
    plain, joined = (rows["objective"] == task.lm_objectives.index(name) for name in ("mlm", "tlm"))
    assert joined.mean() == pytest.approx(0.5, abs=0.01)
    expected = small.num_tokens**0.5 / (small.num_tokens**0.5 + big.num_tokens**0.5)
    assert rows["languages"][plain, 0].mean() == pytest.approx(expected, abs=0.01)
    languages, positions, docs = (rows[name][joined][0] for name in ("languages", "positions", "documents"))
    switch = languages.argmax()
    assert (positions[switch], positions[switch - 1], docs[switch]) == (0, switch - 1, docs[0])


def test_xlm_trains_on_any_mix_reports_each_language_and_stops_early(bilingual, run):
    values = MICRO | {"objective.names": "mlm,tlm,clm", "eval_every": 2, "patience": 2}
    result = maskwright.pretrain(bilingual, run, recipe="xlm", steps=400, lr=0.3, set=values, **SHAPE)
    assert result.step < 400
    assert events(run, "step")[0]["losses"].keys() == {"mlm", "tlm", "clm"}
    scores = events(run, "eval")[-1]["objectives"]
    assert all(scores[name].keys() >= {"loss", "baseline", "perplexity"} for name in ("mlm/en", "clm/up", "tlm/en-up"))
    assert "langs" in (run / "model" / "README.md").read_text()


def test_misaligned_files_are_refused_with_both_counts(bilingual, tmp_path):
    (tmp_path / "pairs.up").write_text("ONE\nTWO\n")
    with pytest.raises(InputError, match=r"has \d+ lines and .* has 2,"):
        maskwright.prepare(bilingual, tmp_path / "corpus")
