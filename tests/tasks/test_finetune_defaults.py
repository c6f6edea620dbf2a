"""What `finetune` does with no flags: the fitted head, the length, the budget, and which model it exports.

The made-up labels follow from single words, so that a fitted head is right whatever a few steps make of it.
"""

import contextlib
import json
import random
import re
import shutil
from collections import Counter

import numpy as np
import published
import pytest
import torch
import transformers
import yaml
from helpers import codes, documents, events

import maskwright
from maskwright.health.divergence import DivergenceDetector
from maskwright.hf.load import open_model
from maskwright.objectives import head_fit, supervised
from maskwright.tasks import batches, holdout, metrics
from maskwright.telemetry.log import Log

LINES = [line for lines in documents(90, seed=11) for line in lines]
NEW = [line for lines in documents(40, seed=12) for line in lines if line not in LINES]


def who(line):
    return line.split()[2]


def write(path, lines, label=who):
    path.write_text("text\tlabel\n" + "".join(f"{line}\t{label(line)}\n" for line in lines))
    return path


@pytest.fixture
def files(tmp_path):
    return write(tmp_path / "train.tsv", LINES), write(tmp_path / "valid.tsv", NEW)


def settings_of(run):
    return yaml.safe_load((run / "config.yaml").read_text())


def card_of(run):
    return (run / "model" / "README.md").read_text()


def test_few_examples_of_many_classes_are_learned_before_the_first_step(trained, tmp_path, run):
    def label(line):
        return f"{who(line)}-{line.split()[1]}"

    counts = Counter()
    lines = [line for document in documents(300, seed=13) for line in document]
    few = [line for line in lines if counts.update([label(line)]) or counts[label(line)] <= 8]
    files = write(tmp_path / "train.tsv", few, label), write(tmp_path / "valid.tsv", NEW, label)
    maskwright.finetune(trained, *files, run, steps=1)
    start = events(run, "eval")[0]
    assert (start["step"], len(counts)) == (0, 72)
    assert start["metrics"]["accuracy"] > 3 / 72


def test_with_many_classes_and_rows_the_head_is_fitted_again_at_the_end(trained, files, run, monkeypatch):
    """Training on wrong labels spoils the head, which only that fit can mend."""
    monkeypatch.setattr(head_fit, "_MOST_ROWS", 100)
    ruin_from(0, monkeypatch)
    result = maskwright.finetune(
        trained, *files, run, steps=61, batch_size=16, lr=0.01, set={"eval_every": 60, "keep_best": False}
    )
    *_, before, after = (each["metrics"]["accuracy"] for each in events(run, "eval"))
    assert after > before + 0.5
    assert maskwright.evaluate(result.model, files[1]).metrics["accuracy"] == pytest.approx(after)


@pytest.mark.parametrize("kind", ["bert", "xlm-roberta", "electra", "distilbert", "modernbert"])
def test_a_mean_is_exported_as_a_stock_model_and_read_back_without_its_layer(kind, corpus, files, tmp_path, run):
    source = published.save(tmp_path / kind, kind, corpus)
    result = maskwright.finetune(source, *files, run, steps=2, set={"model.mean_pooling": True})
    stock = transformers.pipeline("text-classification", result.model)(NEW, batch_size=8)
    for model in (run, result.model):
        ours = maskwright.predict(model, files[1]).predictions
        assert [each["score"] for each in ours] == pytest.approx([each["score"] for each in stock], abs=1e-3)
    config = open_model(result.model, Log()).config
    assert (config.layers, config.mean_pooling) == (2, True)


def test_a_mean_layer_that_was_trained_elsewhere_is_kept(corpus, files, tmp_path, run):
    source = published.save(tmp_path / "bert", "bert", corpus)
    result = maskwright.finetune(source, *files, run, steps=1, set={"model.mean_pooling": True})
    changed = shutil.copytree(result.model, tmp_path / "changed")
    model = transformers.AutoModelForSequenceClassification.from_pretrained(result.model)
    torch.manual_seed(0)
    model.bert.encoder.layer[2].attention.self.value.weight.data.normal_()
    model.save_pretrained(changed)
    stock = transformers.pipeline("text-classification", str(changed))(NEW[:20])
    ours = maskwright.predict(changed, files[1]).predictions[:20]
    assert [each["score"] for each in ours] == pytest.approx([each["score"] for each in stock], abs=1e-3)


@pytest.mark.parametrize("kind", ["mpnet", "deberta-v2"])
def test_a_stock_class_gets_a_fitted_head_too(kind, corpus, files, tmp_path, run):
    result = maskwright.finetune(published.save(tmp_path / kind, kind, corpus), *files, run, steps=1)
    start = events(run, "eval")[0]
    assert start["loss"] < 0.8 * start["baseline"]
    assert maskwright.evaluate(result.model, files[1]).metrics == pytest.approx(result.metrics, abs=0.01)


def test_dropout_is_off_where_it_would_drown_the_head(corpus, files, tmp_path, run):
    """This encoder's states are nearly the same for every text."""
    source = published.save(tmp_path / "bert", "bert", corpus)
    model = transformers.AutoModelForMaskedLM.from_pretrained(source)
    model.bert.encoder.layer[1].output.LayerNorm.bias.data = 2 * torch.arange(32.0)
    model.save_pretrained(source)
    maskwright.finetune(source, *files, run, steps=1, set={"model.mean_pooling": True})
    assert settings_of(run)["model"]["dropout"] == 0
    assert events(run, "step")[0]["loss"] < events(run, "eval")[0]["baseline"]


def test_dropout_is_off_where_it_would_drown_the_states_inside_the_encoder(corpus, files, tmp_path, run):
    """One layer adds a large constant and the next takes it away, which fails if parts of either are dropped."""
    source = published.save(tmp_path / "source", "modernbert", corpus, attention_bias=True)
    model = transformers.AutoModelForMaskedLM.from_pretrained(source)
    for layer, sign in zip(model.model.layers, (1, -1), strict=True):
        layer.attn.Wo.bias.data = sign * torch.linspace(-30, 30, 32)
    model.save_pretrained(source)
    maskwright.finetune(source, *files, run, steps=1, set={"model.mean_pooling": True})
    assert settings_of(run)["model"]["dropout"] == 0


@pytest.mark.parametrize(
    ("typed", "lowercase", "expected"),
    [(str.lower, None, True), (str.lower, False, False), (str, None, False), (str, True, True)],
)
def test_a_classifier_that_saw_no_capitals_reads_none(typed, lowercase, expected, trained, table, tmp_path, run):
    (tmp_path / "train.tsv").write_text(typed(table.read_text()))
    for steps in (1, 2):
        maskwright.finetune(trained, tmp_path / "train.tsv", table, run, steps=steps, lowercase=lowercase)
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "model")
    assert (tokenizer("The OLD baker") == tokenizer("the old baker")) == expected
    assert tokenizer.mask_token_id in tokenizer("a [MASK]").input_ids


def ruin_from(step, monkeypatch):
    """From this step on, the model trains on labels that are all one higher."""
    real = supervised.Supervised.batch

    def batch(self, rows, mine, seq_len):
        made = real(self, rows, mine, seq_len)
        if rows.start >= step * len(rows):
            made.rows["labels"].add_(1).remainder_(len(self.labels))
        return made

    monkeypatch.setattr(supervised.Supervised, "batch", batch)
    monkeypatch.setattr("maskwright.health.divergence.DivergenceDetector.observe", lambda *_: None)


@pytest.mark.parametrize("ruined_from", [0, 30])
def test_the_best_model_is_exported_and_every_view_gives_its_score(ruined_from, trained, files, run, monkeypatch):
    ruin_from(ruined_from, monkeypatch)
    options = {"steps": 90, "lr": 0.01, "set": {"eval_every": 30}}
    result = maskwright.finetune(trained, *files, run, **options)
    scores = {each["step"]: each["metrics"]["accuracy"] for each in events(run, "eval")}
    accuracy = result.metrics["accuracy"]
    assert result.exported_step <= ruined_from
    assert accuracy == scores[result.exported_step] >= scores[0] > scores[90] + 0.3
    for model in (run, result.model):
        assert maskwright.evaluate(model, files[1]).metrics["accuracy"] == pytest.approx(accuracy)
    status = maskwright.status(run)
    for view in (result.verdict, status.verdict, card_of(run), (run / "report.html").read_text()):
        assert f"accuracy {accuracy:.3f}" in view
    assert status.loss == result.loss
    assert maskwright.finetune(trained, *files, run, **options).metrics == result.metrics
    compared = maskwright.compare(trained, *files, out=run.with_name("compared"), seeds=1, **options)
    assert compared.models[0].metrics["accuracy"]["mean"] == accuracy
    assert compared.references == result.references


@pytest.mark.parametrize(("first_share", "collapses"), [(0.85, False), (0.3, True)])
def test_a_few_easy_first_batches_are_no_gain_to_collapse_from(
    first_share, collapses, trained, files, run, monkeypatch
):
    """The loss is this share of guessing's for five steps, and then nearly all of it."""
    real = DivergenceDetector.observe

    def observe(self, step, _loss, chance, *others):
        return real(self, step, chance * (first_share if step <= 5 else 0.99), chance, *others)

    monkeypatch.setattr(DivergenceDetector, "observe", observe)
    with pytest.raises(maskwright.MaskwrightError) if collapses else contextlib.nullcontext():
        assert maskwright.finetune(trained, *files, run, steps=80, batch_size=2, set={"max_rollbacks": 0}).step == 80


def test_a_fine_tuned_start_keeps_its_head_if_that_is_better(trained, files, tmp_path, run):
    first = maskwright.finetune(trained, *files, tmp_path / "first", steps=30, lr=0.01)
    few = write(tmp_path / "few.tsv", [*{who(line): line for line in LINES}.values()] * 2)
    second = maskwright.finetune(first.model, few, files[1], run, steps=1)
    assert second.metrics["accuracy"] >= first.metrics["accuracy"] - 0.02


def test_adapting_never_exports_a_model_that_is_worse_than_its_start(trained, text, tmp_path, run):
    words = text.read_text().split()[:6000]
    random.Random(0).shuffle(words)
    (tmp_path / "shuffled.txt").write_text(" ".join(words))
    (tmp_path / "valid.txt").write_text("\n".join(NEW))
    options = {"valid": tmp_path / "valid.txt", "steps": 20, "lr": 0.01, "seq_len": 32, "batch_size": 8}
    result = maskwright.pretrain(tmp_path / "shuffled.txt", run, from_=trained, **options)
    assert events(run, "eval")[-1]["loss"] > result.loss == result.starting_loss
    assert (result.exported_step, result.health) == (0, "unhealthy")
    assert "worse-than-start" in codes(run)
    before, after = (maskwright.evaluate(each / "model", tmp_path / "valid.txt").loss for each in (trained, run))
    assert after == pytest.approx(before)


def test_held_out_rows_are_given_back_to_a_small_run(trained, tmp_path, run, monkeypatch):
    """A label that only the held-out rows have, and whose name says nothing, can be learned from them alone."""

    def label(line):
        return numbers[who(line)]

    numbers = {name: f"c{at}" for at, name in enumerate(sorted(set(map(who, LINES))))}
    lines = [line for line in LINES if who(line) != "judge"][:200]
    judges = [line for line in LINES if who(line) == "judge"][:20]

    def split(items, *_):
        return holdout.divided(items, {*range(10), *range(len(lines), len(items))})

    monkeypatch.setattr(holdout, "split", split)
    result = maskwright.finetune(trained, write(tmp_path / "all.tsv", lines + judges, label), out=run, steps=1)
    assert result.metrics["accuracy"] <= 10 / 30
    scored = maskwright.evaluate(result.model, write(tmp_path / "new.tsv", NEW, label))
    assert scored.classes[numbers["judge"]]["recall"] > 0.7
    assert "refitted" in result.verdict


def test_the_length_comes_from_the_data_and_a_cut_is_a_cause(trained, tmp_path):
    opening = " ".join(LINES[:14])
    train, valid = (
        write(tmp_path / name, [f"{opening} {line}" for line in lines], lambda text: who(text[len(opening) :]))
        for name, lines in (("train.tsv", LINES[:150]), ("valid.tsv", NEW[:60]))
    )
    whole = maskwright.finetune(trained, train, valid, tmp_path / "whole", steps=1)
    assert whole.plan["seq_len"] > 128
    assert "truncated" not in codes(tmp_path / "whole")
    assert whole.metrics["accuracy"] > 0.4

    cut = maskwright.finetune(trained, train, valid, tmp_path / "cut", seq_len=64, windows=False, epochs=3)
    findings = {finding.code: finding for finding in cut.findings}
    assert "210 of 210" in findings["truncated"].message
    assert cut.health == "unhealthy"
    assert "truncated" in cut.verdict
    assert "--windows" in findings["constant-predictions"].fix
    for view in (card_of(tmp_path / "cut"), (tmp_path / "cut" / "report.html").read_text()):
        assert findings["truncated"].message[:40] in view


@pytest.mark.parametrize("seq_len", [None, 10])
def test_the_cards_example_differs_from_predict_only_where_it_says(seq_len, trained, files, tmp_path, run):
    result = maskwright.finetune(trained, *files, run, steps=1, seq_len=seq_len)
    texts = [" ".join(NEW[at : at + count]) for at, count in enumerate((1, 5, 20, 100))]
    (tmp_path / "long.txt").write_text("\n".join(texts))
    example = re.search(r"^pipeline\(.*", card_of(run), re.MULTILINE)[0].replace("'Some text.'", "texts")
    stock = eval(example, {"pipeline": transformers.pipeline, "FOLDER": result.model, "texts": texts})
    cut = maskwright.predict(result.model, tmp_path / "long.txt", windows=False).predictions
    assert [each["score"] for each in cut] == pytest.approx([each["score"] for each in stock], abs=1e-3)
    limit = int(re.search(r"pipeline cuts a text at (\d+) tokens", card_of(run))[1])
    tokenizer = transformers.AutoTokenizer.from_pretrained(result.model)
    whole = maskwright.predict(result.model, tmp_path / "long.txt").predictions
    for text, ours, theirs in zip(texts, whole, stock, strict=True):
        fits = len(tokenizer(text, verbose=False)["input_ids"]) <= limit
        assert fits == (ours["score"] == pytest.approx(theirs["score"], abs=1e-5))


@pytest.mark.parametrize("unit", [1e6, 1e-6])
def test_regression_learns_at_any_scale_and_answers_in_the_files_units(unit, trained, tmp_path, run):
    def value(line):
        return unit * (10.5 + len(who(line)))

    files = write(tmp_path / "train.tsv", LINES, value), write(tmp_path / "valid.tsv", NEW, value)
    result = maskwright.finetune(trained, *files, run, task="regress", steps=20)
    assert result.metrics["mse"] < 0.5 * result.baselines["mse"]
    stock = transformers.pipeline("text-classification", result.model)(NEW)
    errors = [(each["score"] - value(line)) ** 2 for each, line in zip(stock, NEW, strict=True)]
    assert np.mean(errors) == pytest.approx(result.metrics["mse"], rel=0.01)
    again = maskwright.finetune(result.model, *files, tmp_path / "again", task="regress", steps=1)
    assert again.metrics["mse"] < 0.5 * again.baselines["mse"]


def test_rare_classes_are_predicted(trained, tmp_path, run):
    counts = Counter()
    lines = [line for line in LINES if counts.update([who(line)]) or who(line) < "judge" or counts[who(line)] <= 5]
    result = maskwright.finetune(trained, write(tmp_path / "train.tsv", lines), out=run, steps=1)
    scored = maskwright.evaluate(result.model, write(tmp_path / "test.tsv", NEW))
    assert min(each["recall"] for each in scored.classes.values()) > 0


def test_a_task_that_the_head_leaves_unlearned_gets_more_epochs(trained, tmp_path, run):
    draw = random.Random(0)
    easy, hard = (
        maskwright.finetune(trained, write(tmp_path / "a.tsv", LINES, label), out=run, dry_run=True).plan
        for label in (who, lambda _: draw.choice("abcdefghi"))
    )
    assert hard["passes"] > easy["passes"]


def test_probabilities_are_calibrated(trained, tmp_path, run):
    """Two fifths of the new labels are random, so a model that trained on clean ones is far too sure."""
    draw = random.Random(0)
    names = sorted(set(map(who, LINES)))
    lines = [line for document in documents(500, seed=14) for line in document]
    train = write(tmp_path / "train.tsv", LINES)
    valid, test = (
        write(tmp_path / name, part, lambda line: who(line) if draw.random() < 0.6 else draw.choice(names))
        for name, part in (("valid.tsv", lines[:700]), ("test.tsv", lines[700:]))
    )
    result = maskwright.finetune(trained, train, valid, run, steps=40, lr=0.01, set={"keep_best": False})
    scored = maskwright.evaluate(result.model, test)
    answers = maskwright.predict(result.model, test).predictions
    assert np.mean([each["score"] for each in answers]) == pytest.approx(scored.metrics["accuracy"], abs=0.22)


@pytest.mark.parametrize("scale", [0.3, 4])
def test_the_true_temperature_is_found(scale):
    draw = np.random.default_rng(0)
    logits = draw.normal(size=(5000, 4)) * 2
    labels = (logits + draw.gumbel(size=logits.shape)).argmax(1)
    assert metrics.inverse_temperature(logits / scale, labels) == pytest.approx(scale, rel=0.07)


def test_a_few_right_answers_are_no_certainty():
    scale = metrics.inverse_temperature(np.array([[1.0, 0.0]] * 8), np.zeros(8, int))
    assert 1 / (1 + np.exp(-scale)) == pytest.approx(9 / 10, abs=0.01)


@pytest.mark.parametrize(("count", "batch_size"), [(2560, 32), (8551, 32), (33, 32), (5, 32), (101, 1)])
def test_an_epoch_has_each_example_once(count, batch_size):
    lengths = np.random.default_rng(0).integers(5, 60, count)
    first, second = (batches.of_epoch(epoch, lengths, batch_size, seed=0) for epoch in (0, 1))
    assert sorted(np.concatenate(first)) == sorted(np.concatenate(second)) == list(range(count))
    assert len(first) == -(-count // batch_size)
    assert max(map(len, first)) <= batch_size


def test_a_run_of_two_epochs_counts_each_token_twice(trained, files, run):
    maskwright.finetune(trained, *files, run, epochs=2, batch_size=48)
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "model")
    steps = events(run, "step")
    assert steps[-1]["tokens"] == 2 * sum(map(len, tokenizer(LINES)["input_ids"]))
    plan = events(run, "plan")[0]
    planned_tokens = plan["tokens_per_second"] * plan["seconds_left"]
    assert planned_tokens == pytest.approx(steps[-1]["tokens"], rel=0.01)
    assert max(step["utilisation"] for step in steps) <= 1


def test_frozen_words_stay_as_they_are(trained, files, run):
    settings = {"freeze_words": True, "keep_best": False, "model.dropout": 0}
    result = maskwright.finetune(trained, *files, run, steps=3, set=settings)
    before, after = (transformers.AutoModel.from_pretrained(each) for each in (trained / "model", result.model))
    assert torch.equal(before.get_input_embeddings().weight, after.get_input_embeddings().weight)
    assert not torch.equal(before.layers[0].mlp.Wi.weight, after.layers[0].mlp.Wi.weight)


def test_a_runs_config_repeats_it(trained, files, tmp_path, run):
    first = maskwright.finetune(trained, files[0], out=run)
    second = maskwright.finetune(trained, files[0], out=tmp_path / "again", config=run / "config.yaml")
    assert settings_of(run) == settings_of(tmp_path / "again")
    assert json.dumps(first.metrics) == json.dumps(second.metrics)


@pytest.mark.parametrize(("size", "ratio"), [(0.04, 1), (0.14, 3), (0.5, 4)])
def test_large_word_embeddings_get_a_higher_rate(size, ratio, corpus, files, tmp_path, run):
    source = published.save(tmp_path / "source", "bert", corpus, initializer_range=size)
    maskwright.finetune(source, *files, run, steps=1, lr=1e-3)
    assert (settings_of(run)["lr"], settings_of(run)["optimizer"]["word_lr_ratio"]) == (1e-3, ratio)
