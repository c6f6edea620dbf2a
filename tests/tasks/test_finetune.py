"""Fine-tuning and predicting, against stock pipelines and independent metrics."""

import json
import random
import shutil
import signal
from functools import partial
from itertools import pairwise

import faults
import numpy as np
import published
import pytest
import safetensors.torch
import scipy.stats
import seqeval.metrics
import sklearn.metrics
import torch
import transformers
from helpers import Command, documents, events, losses, shared, weights
from torchmetrics.functional.text import squad

import maskwright
from maskwright import InputError, Settings
from maskwright.data.readers import tag_schemes
from maskwright.data.readers.annotated import from_words
from maskwright.tasks import dataset, metrics, registry
from maskwright.tasks.tag import Tag, Tagging

LINES = [line for lines in documents(60, seed=3) for line in lines]
QUICK = {"steps": 60, "batch_size": 16, "lr": 5e-3}


def split(tmp_path, suffix, rows, head="", join="\n".join):
    for name, part in (("train", rows[:-50]), ("valid", rows[-50:])):
        (tmp_path / f"{name}.{suffix}").write_text(head + join(part))
    return tmp_path / f"train.{suffix}", tmp_path / f"valid.{suffix}"


def at_sea(line):
    return "sea" if "sailor" in line or "pilot" in line else "land"


@pytest.fixture
def sentences(tmp_path):
    return split(tmp_path, "tsv", [f"{line}\t{at_sea(line)}" for line in LINES], "sentence\tlabel\n")


def test_classify_agrees_with_the_stock_pipeline(trained, sentences, run):
    flags = ["--steps", 60, "--lr", 0.005, "--compare-random", "--json"]
    command = Command("finetune", trained, "--train", sentences[0], "--valid", sentences[1], "--out", run, *flags).ends(
        0
    )
    assert "--task classify --text-column sentence --label-column label" in command.stderr
    assert command.json["metrics"]["accuracy"] > 0.95 > command.json["baselines"]["accuracy"]
    assert command.json["random_weights_metrics"].keys() == {"accuracy", "f1", "matthews"}
    assert command.stderr.count("The head is fitted") == 1  # not on random features
    ours = [json.loads(line) for line in Command("predict", run / "model", sentences[1]).ends(0).stdout.splitlines()]
    stock = transformers.pipeline("text-classification", str(run / "model"))(LINES[-50:])
    assert [answer.pop("line") for answer in ours] == list(range(2, 52))
    assert ours == [answer | {"score": pytest.approx(answer["score"], abs=1e-4)} for answer in stock]


@pytest.mark.parametrize("recipe", ["bert", "roberta", "albert", "xlm"])
def test_every_architecture_regresses_on_pairs(recipe, train, tmp_path, run):
    source = train(out=tmp_path / "source", recipe=recipe, steps=1).model
    rows = [{"a": a, "b": b, "y": len(a + b) / 50} for a, b in pairwise(LINES)]
    files = split(tmp_path, "jsonl", list(map(json.dumps, rows)))
    assert maskwright.finetune(source, *files, run, steps=5).metrics.keys() == {"pearson", "spearman", "mse"}
    stock = transformers.pipeline("text-classification", str(run / "model"))(
        [{"text": r["a"], "text_pair": r["b"]} for r in rows[-50:]]
    )
    ours = maskwright.predict(run, files[1]).predictions
    assert [answer["score"] for answer in ours] == pytest.approx([answer["score"] for answer in stock], abs=1e-4)


def test_tag_agrees_with_the_stock_pipeline(trained, tmp_path, run):
    tags = {1: "B-person", 2: "I-person", 8: "B-place"}
    blocks = ["".join(f"{word}\t{tags.get(at, 'O')}\n" for at, word in enumerate(line.split())) for line in LINES]
    files = split(tmp_path, "txt", blocks, "-DOCSTART- O\n\n", "\t\n".join)
    assert maskwright.finetune(trained, *files, run, **QUICK).metrics["f1"] > 0.9
    ours = maskwright.predict(run, files[1]).predictions
    stock = transformers.pipeline("token-classification", str(run / "model"), aggregation_strategy="first")(LINES[-50:])
    assert [[(e["label"], e["text"]) for e in answer["entities"]] for answer in ours] == [
        [(e["entity_group"], e["word"]) for e in found] for found in stock
    ]


def test_answer_slides_over_long_passages_and_can_abstain(trained, tmp_path, run):
    paragraphs = []
    for number, lines in enumerate(documents(300, seed=4)):
        context = " ".join(lines)
        answers = [{"text": "barley", "answer_start": context.find("barley")}] if "barley" in context else []
        paragraphs.append(
            {"context": context, "qas": [{"id": str(number), "question": "What is sown?", "answers": answers}]}
        )
    files = split(tmp_path, "json", paragraphs, join=lambda part: json.dumps({"data": [{"paragraphs": part}]}))
    result = maskwright.finetune(trained, *files, run, **QUICK | {"steps": 100, "seq_len": 48})
    assert result.metrics["exact_match"] > 0.9 > result.baselines["exact_match"]
    answers = maskwright.predict(run / "model", files[1]).predictions
    assert {answer["answer"] for answer in answers} >= {"", "barley"}
    stock, tokenizer = (
        kind.from_pretrained(run / "model")
        for kind in (transformers.AutoModelForQuestionAnswering, transformers.AutoTokenizer)
    )
    short = [paragraphs[0] | {"context": line} for line in LINES[:40]]
    for paragraph in short:
        paragraph["qas"] = [{"id": "0", "question": "What is sown?"}]
    files[1].write_text(json.dumps({"data": [{"paragraphs": short}]}))
    theirs = []
    for line in LINES[:40]:  # Transformers 5 has no pipeline for this
        inputs = tokenizer("What is sown?", line, return_tensors="pt")
        with torch.no_grad():
            output = stock(**inputs)
        span = inputs["input_ids"][0, output.start_logits.argmax() : output.end_logits.argmax() + 1]
        theirs.append(tokenizer.decode(span, skip_special_tokens=True))
    assert [answer["answer"] for answer in maskwright.predict(run / "model", files[1]).predictions] == theirs
    assert "barley" in theirs


def test_a_published_model_for_questions_may_abstain(corpus, tmp_path):
    """Its labels do not say whether it has learned to. This one scores nothing but the first token."""
    folder = published.save(tmp_path / "model", "bert", corpus, transformers.AutoModelForQuestionAnswering)
    model = transformers.AutoModelForQuestionAnswering.from_pretrained(folder)
    model.bert.embeddings.position_embeddings.weight.data[0, 0] = 100
    model.qa_outputs.weight.data = torch.eye(32)[[0, 0]]
    for layer in model.bert.encoder.layer:
        layer.attention.output.dense.weight.data.zero_()
        layer.output.dense.weight.data.zero_()
    model.save_pretrained(folder)
    (tmp_path / "a.jsonl").write_text(json.dumps({"question": "Who?", "context": LINES[0], "answers": []}) + "\n")
    assert maskwright.evaluate(folder, tmp_path / "a.jsonl").metrics["exact_match"] == 1


def test_xlm_trains_in_one_language_and_is_scored_in_another(train, text, sentences, tmp_path, run):
    (tmp_path / "loud.txt").write_text(text.read_text().upper())
    (tmp_path / "both.yaml").write_text(f"- {{path: {text}, language: en}}\n- {{path: loud.txt, language: xx}}\n")
    source = train(text=tmp_path / "both.yaml", out=tmp_path / "source", recipe="xlm", steps=1).model
    as_trained = {"calibrate": False, "keep_best": False}
    for language in ("en", "xx"):
        maskwright.finetune(
            source, *sentences, run / language, language="en", valid_language=language, steps=5, set=as_trained
        )
    assert weights(run / "en") == weights(run / "xx")
    stock = transformers.AutoModelForSequenceClassification.from_pretrained(run / "xx" / "model")
    inputs = transformers.AutoTokenizer.from_pretrained(source)(LINES[-50:], padding=True, return_tensors="pt")
    labels = torch.tensor([stock.config.label2id[at_sea(line)] for line in LINES[-50:]])
    for language in ("en", "xx"):
        languages = torch.full_like(inputs["input_ids"], stock.config.lang2id[language])
        loss = stock(**inputs, langs=languages, labels=labels).loss.item()
        assert events(run / language, "eval")[-1]["loss"] == pytest.approx(loss, abs=1e-4)
    assert events(run / "en", "eval")[-1]["loss"] != pytest.approx(loss, abs=1e-4)


def test_phrases(trained, tmp_path, run):
    def tree(line):
        _, mood, who, does, *_ = line.split()
        label = 4 if who in ("baker", "judge", "pilot") else 0 if who in ("miner", "sailor") else 2
        return f"({label} ({label} (2 {mood}) (2 {who})) (2 (2 {does}) (2 things)))"

    files = split(tmp_path, "txt", list(map(tree, LINES)))
    result = maskwright.finetune(trained, *files, run, **QUICK | {"steps": 100})
    assert result.metrics.keys() == {
        f"{part}_accuracy{classes}" for part in ("phrase", "root") for classes in ("", "_3", "_2")
    }
    assert result.metrics["root_accuracy"] > 0.9 > result.baselines["root_accuracy"]
    answer = maskwright.predict(run / "model", files[1], phrases=True).predictions[0]
    assert [len(phrase["text"].split()) for phrase in answer["phrases"]] == [4, 2, 2]


def test_resume_is_exact(trained, sentences, run, tmp_path):
    def finetune(out, **how):
        return Command(
            "finetune",
            trained,
            "--train",
            sentences[0],
            "--valid",
            sentences[1],
            "--out",
            out,
            "--steps",
            8,
            "--lr",
            0.003,
            **how,
        )

    finetune(run, before=partial(faults.signal_at, 3, signal.SIGTERM)).ends(75)
    finetune(run).ends(0)
    finetune(tmp_path / "straight").ends(0)
    assert weights(run) == weights(tmp_path / "straight")
    assert losses(run) == losses(tmp_path / "straight")


@pytest.mark.parametrize(
    ("row", "words"),
    [("Some text here.\tair", "line 52 has the label 'air'"), ("No label here.", "line 52 has nothing")],
)
def test_bad_rows_are_named(trained, sentences, run, row, words):
    sentences[1].write_text(f"{sentences[1].read_text()}\n{row}\n")
    with pytest.raises(InputError, match=f"valid.tsv, {words}"):
        maskwright.finetune(trained, *sentences, run)
    assert not run.exists()


@pytest.mark.parametrize(
    ("name", "inferred", "examples"),
    [
        ("glue/SST-2/train.tsv", ["classify", "sentence", None, "label"], 67_349),
        ("glue/RTE/train.tsv", ["classify", "sentence1", "sentence2", "label"], 2490),
        ("glue/STS-B/train.tsv", ["regress", "sentence1", "sentence2", "score"], 5749),
        ("glue/STS-B/dev.tsv", ["regress", "sentence1", "sentence2", "score"], 1500),
        ("glue/CoLA/train.tsv", ["classify", "4", None, "2"], 8551),
        ("glue/CoLA/dev.tsv", ["classify", "4", None, "2"], 1043),
        ("ner/wnut17/train.conll", ["tag"], 3394),
        ("squad/xquad.en.json", ["answer"], 1190),
        ("squad/squad2-dev-half.json", ["answer"], 6078),
        ("sst/train.txt", ["phrases"], 8544),
    ],
)
def test_public_files_are_read_as_distributed(name, inferred, examples):
    found = registry.infer_settings(registry.inspect(shared(name), Settings(), "train"), Settings())
    assert list(found.values()) == inferred
    assert len(examples_in(shared(name))) == examples


@pytest.mark.parametrize("classes", [2, 4])
def test_metrics_agree_with_scikit_learn_and_scipy(classes):
    draw = np.random.default_rng(0)
    truth = draw.integers(classes, size=200)
    predicted = np.where(draw.random(200) < 0.5, truth, draw.integers(classes, size=200))
    expected = {
        "accuracy": sklearn.metrics.accuracy_score(truth, predicted),
        "f1": sklearn.metrics.f1_score(truth, predicted, labels=[1] if classes == 2 else None, average="macro"),
        "matthews": sklearn.metrics.matthews_corrcoef(truth, predicted),
        "pearson": scipy.stats.pearsonr(truth, predicted)[0],
        "spearman": scipy.stats.spearmanr(truth, predicted)[0],
        "mse": sklearn.metrics.mean_squared_error(truth, predicted),
    }
    assert metrics.classification(truth, predicted, classes) | metrics.regression(truth, predicted) == pytest.approx(
        expected
    )


@pytest.mark.parametrize(
    ("truth", "answer", "f1", "exact"),
    [
        (["The Cat"], "cat,", 1, 1),
        (["a dog", "big red cat"], "red cat sat down", 4 / 7, 0),
        ([], "", 1, 1),
        ([], "cat", 0, 0),
    ],
)
def test_answer_metrics(truth, answer, f1, exact):
    assert metrics.answering(truth, answer) == (pytest.approx(f1), exact)


def examples_in(path):
    file = registry.inspect(path, Settings(), "train")
    settings = Settings(**registry.infer_settings(file, Settings()))
    return list(registry.task_class(settings.task).read(file, settings))


@pytest.mark.parametrize("title", ["", "Spoken commands\n\n"])
def test_a_short_first_example_is_not_taken_for_a_header(tmp_path, title):
    rows = [("play some jazz", "music"), ("wake me at six", "alarm"), *((f"play song {n}", "music") for n in range(9))]
    (tmp_path / "a.tsv").write_text(title + "".join(f"{text}\t{label}\n" for text, label in rows))
    assert [(item.text, item.label) for item in examples_in(tmp_path / "a.tsv")] == rows


def test_a_late_bare_quote_stays_text(tmp_path):
    texts = [*(f"plain line {n}" for n in range(6000)), '"Opens a quote', 'and "another" one']
    (tmp_path / "a.tsv").write_text("text\tlabel\n" + "".join(f"{text}\t{len(text) % 2}\n" for text in texts))
    assert [item.text for item in examples_in(tmp_path / "a.tsv")] == texts


@pytest.mark.parametrize("answers", [[{"text": "b", "answer_start": 2}], {"text": ["b"], "answer_start": [2]}])
def test_both_layouts_of_answers_are_read_and_none_is_not_no_answer(answers, tmp_path):
    question = {"question": "Which?", "context": "a b"}
    (path := tmp_path / "a.jsonl").write_text(json.dumps(question | {"answers": answers}) + "\n")
    assert [(item.answers, item.start) for item in examples_in(path)] == [(["b"], 2)]
    path.write_text(path.read_text() + json.dumps(question))
    with pytest.raises(InputError, match="question 2"):
        examples_in(path)


def test_columns_that_were_named_are_kept_as_typed_and_checked(trained, sentences, run):
    for _ in range(2):
        maskwright.finetune(trained, *sentences, run, steps=1, label_column="LABEL")
    with pytest.raises(InputError, match="sentense"):
        maskwright.predict(run, sentences[1], text_column="sentense")


def test_answer_metrics_agree_with_torchmetrics():
    draw, words = random.Random(0), ["The", "a", "an", "cat", "Cat,", "red-cat", "théâtre", "1,000", "(sat)", "then"]
    phrases = [" ".join([*draw.choices(words, k=draw.randrange(3)), draw.choice(words[3:])]) for _ in range(900)]
    truth, predicted = [phrases[at : at + 1 + at % 2] for at in range(0, 900, 3)], phrases[2::3]
    theirs = squad(
        [{"id": str(at), "prediction_text": answer} for at, answer in enumerate(predicted)],
        [{"id": str(at), "answers": {"text": answers}} for at, answers in enumerate(truth)],
    )
    ours = np.mean(list(map(metrics.answering, truth, predicted)), 0)
    assert 100 * ours == pytest.approx([theirs["f1"].item(), theirs["exact_match"].item()], 1e-4)


def tagging(truth, predicted):
    items, answers = ([from_words(["word"] * len(tags), tags) for tags in each] for each in (truth, predicted))
    data = dataset.Dataset(items)
    found = [Tagging(None, None, dict.fromkeys(answer.spans, 1.0)) for answer in answers]
    return Tag([], None, Settings()).score(data, data, found)


@pytest.mark.parametrize("positions", ["BI", "BIES"])
def test_entity_metrics_agree_with_seqeval(positions):
    draw, tags = random.Random(0), ["O", "O", *(f"{position}-{kind}" for position in positions for kind in "xy")]
    truth = [draw.choices(tags, k=draw.randrange(1, 12)) for _ in range(300)]
    predicted = [[tag if draw.random() < 0.7 else draw.choice(tags) for tag in row] for row in truth]
    theirs = {
        name: getattr(seqeval.metrics, f"{name}_score")(truth, predicted) for name in ("f1", "precision", "recall")
    }
    assert tagging(truth, predicted) == pytest.approx(theirs)


def test_entities_are_read_as_conlls_scorer_reads_them():
    tags = ["I-a", "I-a", "B-a", "I-b", "O", "B-c", "E-c", "S-c", "I-c"]
    assert tag_schemes.entities(tags) == [(0, 2, "a"), (2, 3, "a"), (3, 4, "b"), (5, 7, "c"), (7, 8, "c"), (8, 9, "c")]
    assert tagging([["B-a", "I-a", "B-b"]], [["B-a", "O", "B-b"]]) == {
        "f1": 0.5,
        "precision": 0.5,
        "recall": 0.5,
    }


def test_larger_weights_get_a_higher_rate(trained, tmp_path):
    (tmp_path / "a.tsv").write_text("text\tlabel\n" + "the old baker\tyes\nthe tired pilot\tno\n" * 9)
    path, rates = shutil.copytree(trained / "model", tmp_path / "model") / "model.safetensors", []
    for size in (0.02, 0.08, 0.16):
        weights = {name: torch.full_like(each, size) for name, each in safetensors.torch.load_file(path).items()}
        safetensors.torch.save_file(weights, path, {"format": "pt"})
        files = [tmp_path / "a.tsv"] * 2
        rates.append(
            maskwright.finetune(path.parent, *files, tmp_path / "run", dry_run=True, set={"fit_head": False}).plan["lr"]
        )
    assert rates == [2e-3, 2e-3, 3e-3]


def test_predict_numbers_its_lines_and_works_in_chunks(trained, sentences, run, tmp_path, monkeypatch):
    maskwright.finetune(trained, *sentences, run, steps=1)
    path = tmp_path / "new.txt"
    path.write_text("\n".join([*LINES[:2], "", *LINES[2:5]]))
    whole = Command("predict", run, path, "--json").ends(0).json["predictions"]
    assert [answer["line"] for answer in whole] == [1, 2, 4, 5, 6]
    monkeypatch.setattr(dataset, "CHUNK_ITEMS", 2)
    assert maskwright.predict(run, path).predictions == [pytest.approx(answer, abs=1e-5) for answer in whole]
