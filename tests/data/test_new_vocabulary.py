"""`--from MODEL --tokenizer KIND`, and what the plan says of each way to start."""

import shutil

import published
import pytest
import torch
import transformers
from helpers import SHAPE, as_text, documents, events

import maskwright
from maskwright.data.tokenizer import train as tokenizer_train

FOREIGN = str.maketrans("aeioust", "eiouatk")


@pytest.fixture
def foreign(tmp_path):
    path = tmp_path / "foreign.txt"
    path.write_text(as_text(documents(100)).translate(FOREIGN).replace(".", " today."))
    return path


def embeddings(folder):
    model = transformers.AutoModelForMaskedLM.from_pretrained(folder)
    return transformers.AutoTokenizer.from_pretrained(folder), model.get_input_embeddings().weight.detach()


@pytest.mark.parametrize(
    ("family", "kind"), [("bert", "wordpiece"), ("xlm-roberta", "bpe"), ("modernbert", "char"), ("mpnet", "bpe")]
)
def test_each_new_piece_starts_from_its_old_ones(family, kind, corpus, foreign, tmp_path, run):
    source = published.save(tmp_path / "source", family, corpus)
    options = {"steps": 1, "lr": 1e-9, "set": {"fast.cooccurrence_init": False}}
    maskwright.pretrain(foreign, run, from_=source, tokenizer=kind, **options, **SHAPE)
    (before, old), (after, new) = embeddings(source), embeddings(run / "model")
    assert len(new) == len(after)
    torch.testing.assert_close(new[after.mask_token_id], old[before.mask_token_id])
    if kind == "char":
        token, pieces = after.convert_tokens_to_ids("e"), [before.convert_tokens_to_ids("##e")]
    else:
        *_, token, _ = after("The old doctor".translate(FOREIGN)).input_ids
        pieces = before("doctor".translate(FOREIGN), add_special_tokens=False).input_ids
        assert len(pieces) > 1
    torch.testing.assert_close(new[token], old[pieces].mean(0))


def test_counts_move_only_the_words_that_the_model_lacks(corpus, foreign, tmp_path, run):
    source = published.save(tmp_path / "source", "bert", corpus)
    maskwright.pretrain(foreign, run, from_=source, tokenizer="wordpiece", steps=1, lr=1e-9, **SHAPE)
    (before, old), (after, new) = embeddings(source), embeddings(run / "model")
    torch.testing.assert_close(new[after.vocab["today"]], old[before.vocab["today"]])
    word = "doctor".translate(FOREIGN)
    of_pieces = old[before(word, add_special_tokens=False).input_ids].mean(0)
    assert 0.1 < torch.cosine_similarity(new[after.vocab[word]], of_pieces, 0) < 0.95


def test_such_a_run_resumes_and_its_config_repeats_it(corpus, foreign, tmp_path, run):
    source = published.save(tmp_path / "source", "bert", corpus)
    for steps in (2, 3):
        assert maskwright.pretrain(foreign, run, from_=source, tokenizer="bpe", steps=steps, **SHAPE).step == steps
    maskwright.pretrain([], tmp_path / "again", config=run / "config.yaml")
    assert events(tmp_path / "again", "eval")[0]["loss"] == pytest.approx(events(run, "eval")[0]["loss"])


def test_a_lost_corpus_is_rebuilt_with_the_runs_tokenizer_whatever_the_defaults_are_now(train, text, run, monkeypatch):
    train(text, steps=2)
    shutil.rmtree(run / "corpus")
    monkeypatch.setattr(tokenizer_train, "suggested_size", lambda *_: 300)
    assert train(text, steps=3).step == 3


@pytest.mark.parametrize(
    ("is_foreign", "tokenizer", "advice"),
    [
        (True, None, "add --tokenizer bpe"),
        (True, "bpe", "drop --from"),
        (False, "bpe", "drop --tokenizer"),
        (False, None, None),
    ],
)
def test_the_plan_says_which_start_suits_the_text(
    is_foreign, tokenizer, advice, corpus, text, foreign, tmp_path, run, capsys
):
    source = published.save(tmp_path / "source", "bert", corpus)
    maskwright.pretrain(foreign if is_foreign else text, run, from_=source, tokenizer=tokenizer, dry_run=True, **SHAPE)
    said = " ".join(capsys.readouterr().err.split())
    assert advice in said if advice else "--tokenizer" not in said
