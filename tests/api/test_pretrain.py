"""The commands, as the README promises them."""

import json
import shutil
import subprocess
import sys
from functools import partial

import faults
import pytest
import transformers
import yaml
from helpers import MICRO, Command, as_text, codes, documents, events, losses, weights
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import maskwright
from maskwright import InputError
from maskwright.data.corpus.store import open_corpus


def test_text_becomes_a_model_that_a_stock_pipeline_uses(start, text, run):
    command = start("--steps", 200, "--json", text=text).ends(0)
    assert command.json["health"] == "healthy"
    assert command.json["loss"] < command.json["baseline"] - 1.5
    assert all(
        word in command.stderr for word in ("cpu", "fp32", "parameters", "tokens in 400 documents", "baseline", "left")
    )
    assert "\x1b" not in command.stderr
    guesses = transformers.pipeline("fill-mask", str(run / "model"))(
        "The old baker kneads 5 dough [MASK] the kitchen today."
    )
    assert guesses[0]["token_str"].strip() == "in"
    assert not codes(run)


def test_every_step_is_logged(trained):
    steps = events(trained, "step")
    assert [event["step"] for event in steps] == list(range(1, 151))
    assert steps[-1]["tokens"] == 150 * 8 * 32
    assert steps[0].keys() >= {"time", "loss", "losses", "lr", "grad_norm", "tokens", "tokens_per_second"}
    assert events(trained, "eval")[-1].keys() >= {"step", "loss", "baseline", "accuracy"}
    board = EventAccumulator(str(trained / "tensorboard")).Reload()
    assert [point.value for point in board.Scalars("train/loss")] == pytest.approx(losses(trained))


def test_the_saved_config_repeats_the_run(trained, run):
    maskwright.pretrain([], run, config=trained / "config.yaml")
    assert weights(run) == weights(trained)
    assert yaml.safe_load((run / "config.yaml").read_text())["lr"] > 0


def test_a_long_step_is_not_silent(start):
    command = start("--steps", 1, before=partial(faults.slow_steps, 8)).ends(0)
    assert "still training" in command.stderr


@pytest.mark.parametrize(("budget", "steps"), [({"tokens": "5.12k"}, 20), ({"epochs": 0.1}, 11)])
def test_budgets(train, run, budget, steps):
    assert train(**budget).step == pytest.approx(steps, abs=2 * ("epochs" in budget))


def test_a_time_budget_decays_its_rate(train, run):
    train(time="4s")
    rates = [event["lr"] for event in events(run, "step")]
    assert rates[-1] < 0.3 * max(rates)


def test_defaults_need_no_settings(text, run):
    plan = maskwright.pretrain(text, run, dry_run=True).plan
    assert plan["total_steps"] > 100
    assert plan["batch_size"] * plan["seq_len"] >= 2048
    assert not run.exists()


@pytest.mark.parametrize(
    ("content", "options", "code", "words"),
    [
        (None, {}, "missing-input", "does not exist"),
        ("", {}, "empty-input", "empty"),
        ("Hello there.", {}, "too-small", "too little"),
        ("A short text that is long enough to tokenize but no more. " * 3, {}, "too-small", "given.txt"),
        (..., {"set": {"model.layer": 3}}, "unknown-setting", "model.layers"),
        (..., {"recipe": "berd"}, "bad-setting", "Did you mean bert?"),
        (..., {"size": "tinny"}, "bad-setting", "Did you mean tiny?"),
        (..., {"time": "soon"}, "bad-setting", "--time"),
        (..., {"steps": 5, "epochs": 1}, "bad-setting", "steps and epochs"),
        (..., {"tokenizer": "wordpeice"}, "bad-setting", "wordpiece"),
        (..., {"set": {"model.heads": 5}}, "bad-setting", "5 heads"),
        (..., {"set": {"objective.names": "mlm,nsp"}}, "bad-setting", "no head for sentence pairs"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(tmp_path, run, text, content, options, code, words):
    given = text if content is ... else tmp_path / "given.txt"
    if isinstance(content, str):
        given.write_text(content)
    with pytest.raises(InputError) as caught:
        maskwright.pretrain(given, run, **options)
    assert (caught.value.code, words in str(caught.value)) == (code, True), caught.value
    assert not run.exists()


@pytest.mark.parametrize(
    "arguments",
    [["pretrain", "nothing.txt", "--out", "x"], ["pretrain", "--stpes", 1], ["status", "nothing"], ["nonsense"]],
)
def test_errors_as_json(arguments):
    assert Command(*arguments, "--json").ends(2).json["error"].keys() == {"code", "message", "fix"}


def test_other_files_are_never_overwritten(train, trained, run):
    (run / "model").mkdir(parents=True)
    (run / "model" / "notes.txt").write_text("mine")
    for call in (partial(train, steps=1), partial(maskwright.export, trained, run / "model")):
        with pytest.raises(InputError, match="overwrite"):
            call()
    assert (run / "model" / "notes.txt").read_text() == "mine"


def test_a_corpus_prepared_inside_the_run_is_never_lost(train, text, run, tmp_path):
    fingerprint = maskwright.prepare(text, run / "corpus").audit["fingerprint"]
    (other := tmp_path / "other.txt").write_text(as_text(documents(50, seed=1)))
    train(run / "corpus", steps=1, dry_run=True)
    with pytest.raises(InputError, match="other text"):
        train(other, steps=1)
    assert train(run / "corpus", steps=1, valid=other).step == 1
    assert open_corpus(run / "corpus").index["audit"]["fingerprint"] == fingerprint


def test_continued_pretraining_starts_where_the_model_was(trained, text, run):
    result = maskwright.pretrain(text, run, from_=trained / "model", steps=2, seq_len=32, lr=1e-4)
    assert losses(run)[0] < events(trained, "eval")[-1]["loss"] + 0.7
    before = events(run, "eval")[0]
    assert (before["step"], before["loss"]) == (0, pytest.approx(events(trained, "eval")[-1]["loss"], abs=0.05))
    assert f"at the start {before['loss']:.2f}" in result.verdict
    assert result.health == "healthy"


def test_a_continued_model_that_ends_worse_is_a_finding(trained, text, run):
    maskwright.pretrain(text, run, from_=trained, steps=2, seq_len=32, lr=0.05)
    assert "worse-than-start" in codes(run)


@pytest.mark.parametrize("options", [{"vocab_size": 999}, {"size": "base"}])
def test_what_does_not_fit_the_starting_model_is_refused(trained, text, run, options):
    with pytest.raises(InputError, match=str(trained)):
        maskwright.pretrain(text, run, from_=trained, steps=2, **options)
    assert not run.exists()


@pytest.mark.parametrize("given", ["A first document.", "Many words " * 99, {"a"}])
def test_text_in_memory_gets_told_to_be_wrapped(given, run):
    with pytest.raises(InputError, match=r"not a path.*Texts") as caught:
        maskwright.pretrain(given, run)
    assert len(str(caught.value)) < 250


def test_a_tokenizer_larger_than_the_table_is_refused(corpus, run):
    with pytest.raises(InputError, match="rows for only 50"):
        maskwright.pretrain(corpus, run, set=MICRO | {"model.vocab_size": 50})


def test_fill_finds_the_word_that_the_context_implies(train, run):
    train(steps=600)
    assert "nets" in Command("fill", run, "The old sailor mends 4 [MASK] in the harbour.").ends(0).stdout


def test_export_evaluate_and_fill(trained, tmp_path):
    assert Command("export", trained, "--out", tmp_path / "model", "--json").ends(0).json["step"] == 150
    assert weights(tmp_path) == weights(trained)
    with pytest.raises(InputError, match="150"):
        maskwright.export(trained, tmp_path / "other", step=7)
    (tmp_path / "new.txt").write_text(as_text(documents(100, seed=1)))
    ours, stock = (
        maskwright.evaluate(model, tmp_path / "new.txt", seq_len=32) for model in (trained, tmp_path / "model")
    )
    assert ours == stock
    assert ours.loss == pytest.approx(events(trained, "eval")[-1]["loss"], abs=0.2)
    with pytest.raises(InputError, match="no \\[MASK\\]"):
        maskwright.fill(trained, "Nothing is hidden.")


def test_a_moved_run_still_works(trained, tmp_path):
    shutil.copytree(trained / "model", tmp_path / "moved" / "model")
    assert maskwright.fill(tmp_path / "moved", "The [MASK] judge").masks


def test_help_and_status_load_no_torch(trained):
    script = "import sys, maskwright.cli; maskwright.status(sys.argv[1]); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script, trained], text=True) == "False\n"
    printed = subprocess.check_output([sys.executable, "-m", "maskwright", "status", trained, "--json"])
    assert json.loads(printed)["state"] == "finished"
