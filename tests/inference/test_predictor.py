"""`maskwright.load`, and `predict` through it: every task, on both backends."""

import csv
import importlib.metadata
import json
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import numpy as np
import pandas
import pytest
import torch
import transformers
from helpers import Command, documents
from packaging.requirements import Requirement
from sentence_transformers import SentenceTransformer
from test_losses import write_inputs

import maskwright
from maskwright import InputError

TEXTS = [" ".join(lines[: 1 + number % 3]) for number, lines in enumerate(documents(70, seed=3))]
PAIRS = list(zip(TEXTS, reversed(TEXTS), strict=True))
TREES = ["(3 (2 old) (3 (2 baker) (2 kneads)))", "(1 (2 (2 The) (2 judge)) (3 (2 hears) (2 (2 cases) (2 again))))"]
# Each task's training file, and what a program passes to its model.
TASKS = {
    "classify": ("classes.tsv", TEXTS),
    "multilabel": ("classes.tsv", TEXTS),
    "regress": ("pairs.tsv", PAIRS),
    "tag": ("tags.conll", TEXTS),
    "answer": ("questions.jsonl", [("Who?", text) for text in TEXTS]),
    "phrases": ("trees.txt", TREES),
    "embed": ("pairs.tsv", TEXTS),
}
SERVING = ["numpy", "onnxruntime", "pydantic", "PyYAML", "tokenizers"]


@pytest.fixture(scope="module")
def tuned(tmp_path_factory, trained):
    """Returns a task's run, or its export with an ONNX model. Tests must not change them."""
    folder = tmp_path_factory.mktemp("tuned")
    write_inputs(folder)

    @cache
    def made(task, onnx=False):
        if onnx:
            return Path(maskwright.export(made(task), folder / f"{task}-onnx", onnx=True).out)
        file = folder / TASKS[task][0]
        maskwright.finetune(trained, file, file, folder / task, task=task, steps=3, set={"keep_best": False})
        return folder / task

    return made


def assert_close(ours, theirs):
    if isinstance(theirs, dict):
        assert ours.keys() == theirs.keys()
        assert_close(list(ours.values()), [theirs[key] for key in ours])
    elif isinstance(theirs, list):
        for each in zip(ours, theirs, strict=True):
            assert_close(*each)
    else:
        assert ours == (pytest.approx(theirs, abs=2e-4) if isinstance(theirs, float) else theirs)


@pytest.mark.parametrize("task", TASKS)
def test_answers_are_the_commands_whatever_the_batch_or_thread(task, tuned, tmp_path):
    inputs = TASKS[task][1]
    predictor = maskwright.load(tuned(task))
    answers = predictor.predict(inputs)
    assert (predictor.task, predictor.backend, len(answers)) == (task, "torch", len(inputs))
    with ThreadPoolExecutor(4) as pool:
        assert_close([alone for (alone,) in pool.map(lambda each: predictor.predict([each]), inputs)], answers)

    names = {"regress": ("text1", "text2"), "answer": ("question", "context")}.get(task)
    file = tmp_path / ("inputs.jsonl" if names else "inputs.txt")
    file.write_text(
        "".join((json.dumps(dict(zip(names, each, strict=True))) if names else each) + "\n" for each in inputs)
    )
    printed = maskwright.predict(tuned(task) / "model", file).predictions
    assert [answer.pop("line") for answer in printed] == list(range(1, len(inputs) + 1))
    assert_close([answer | {"id": None} for answer in printed], [answer | {"id": None} for answer in answers])


@pytest.mark.slow
@pytest.mark.parametrize("task", TASKS)
def test_onnx_gives_torchs_answers_and_scores(task, tuned):
    file, inputs = TASKS[task]
    predictor = maskwright.load(tuned(task, onnx=True))
    assert predictor.backend == "onnx"
    with ThreadPoolExecutor(4) as pool:
        answers = [answer for half in pool.map(predictor.predict, [inputs[:1], inputs[1:]]) for answer in half]
    assert_close(answers, maskwright.load(tuned(task, onnx=True), backend="torch").predict(inputs))
    scores = [maskwright.evaluate(tuned(task, onnx), tuned(task).with_name(file)).metrics for onnx in (True, False)]
    assert scores[0] == pytest.approx(scores[1], abs=0.01)


@pytest.mark.slow
def test_the_graph_pools_as_sentence_transformers_does(trained, tuned, run, tmp_path):
    embedding = {"pooling": "max", "truncate_dim": 8, "pool_prompt": False, "prompts": [["query", "The old "]]}
    maskwright.finetune(
        trained, tuned("embed").with_name("pairs.tsv"), out=run, task="embed", steps=1, set={"embedding": embedding}
    )
    shipped = maskwright.export(run, tmp_path / "shipped", onnx=True).out
    expected = SentenceTransformer(shipped).encode_query(TEXTS)
    for backend in ("onnx", "torch"):
        vectors = maskwright.load(shipped, backend=backend).embed(TEXTS, prompt="query")
        np.testing.assert_allclose(vectors, expected, atol=1e-4)


@pytest.mark.slow
def test_serving_needs_only_the_packages_that_the_manual_names(tuned, tmp_path):
    assert f"pip install {' '.join(SERVING)}\n" in (Path(__file__).parents[2] / "docs/serving.md").read_text()
    site = tmp_path / "site"
    site.mkdir()
    (site / "maskwright").symlink_to(Path(maskwright.__file__).parent)
    wanted = list(SERVING)
    for name in wanted:
        package = importlib.metadata.distribution(name)
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            if not (site / top).exists():
                (site / top).symlink_to(package.locate_file(top))
        needs = (each for each in map(Requirement, package.requires or []) if not each.marker)
        wanted += [each.name for each in needs if "hub" not in each.name]  # which tokenizers needs only to download
    script = (
        f"import sys; sys.path.append({str(site)!r}); import importlib.util, json, maskwright\n"
        "assert not importlib.util.find_spec('torch')\n"
        "print(json.dumps([maskwright.load(model).predict(texts) for model, texts in json.load(sys.stdin)]))"
    )
    jobs = [(str(tuned(task, onnx=True)), inputs[:2]) for task, (_, inputs) in TASKS.items()]
    done = subprocess.run([sys.executable, "-IS", "-c", script], input=json.dumps(jobs), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert_close(json.loads(done.stdout), [maskwright.load(model).predict(texts) for model, texts in jobs])


@pytest.mark.parametrize("onnx", [False, True])
def test_it_leaves_the_process_alone(onnx, tuned, tmp_path, monkeypatch, capfd):
    model = tuned("classify", onnx)
    capfd.readouterr()
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    monkeypatch.setattr(os, "environ", {key: value for key, value in os.environ.items() if "TORCH" not in key})
    for owner, name in [(signal, "signal"), (torch, "set_num_threads"), (subprocess, "Popen")]:
        monkeypatch.setattr(owner, name, lambda *_, name=name, **__: pytest.fail(f"{name} was called"))
    monkeypatch.setattr("maskwright.runtime.host.keep_freed_memory", lambda: pytest.fail("malloc was set"))

    def state():
        stamps = {path: path.stat().st_mtime_ns for path in [tmp_path, model, *model.rglob("*")]}
        return dict(os.environ), stamps, torch.get_rng_state().tolist()

    before = state()
    assert maskwright.load(model).predict(TEXTS) == maskwright.predict(model, TEXTS).predictions
    assert state() == before
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("onnx", [False, True])
def test_it_can_be_sent_to_another_process(onnx, tuned):
    predictor = maskwright.load(tuned("classify", onnx))
    sent = pickle.loads(pickle.dumps(predictor))
    assert (sent.backend, sent.predict(TEXTS)) == (predictor.backend, predictor.predict(TEXTS))


def test_top_labels_are_the_stock_pipelines(tuned):
    expected = transformers.pipeline("text-classification", str(tuned("classify") / "model"))(TEXTS[:5], top_k=2)
    answers = maskwright.load(tuned("classify")).predict(TEXTS[:5], top=2)
    assert_close([answer["top"] for answer in answers], expected)
    (several,) = maskwright.load(tuned("multilabel")).predict(TEXTS[:1], top=np.int64(9))
    assert [each["score"] for each in several["top"]] == sorted(several["scores"].values(), reverse=True)


@pytest.mark.parametrize(
    ("task", "texts", "options", "words"),
    [
        ("classify", "One text.", {}, "must be a list"),
        ("classify", pandas.DataFrame({"text": ["a"]}), {}, "must be a list"),
        ("classify", {"a", "b"}, {}, "must be a list"),
        ("classify", [None], {}, "takes a string"),
        ("classify", [("a", "b")], {}, "takes a string"),
        ("classify", ["cut \ud83d"], {}, "half a character"),
        ("classify", ["a"], {"top": 0}, "--top"),
        ("classify", ["a"], {"prompt": "query"}, "--prompt cannot apply"),
        ("regress", ["a"], {}, "takes a pair"),
        ("tag", ["a"], {"top": 2}, "--top cannot apply"),
        ("embed", ["a"], {"prompt": "querry"}, "query"),
    ],
)
def test_bad_input_is_named(task, texts, options, words, tuned):
    with pytest.raises(InputError, match=words):
        maskwright.load(tuned(task)).predict(texts, **options)


@pytest.mark.parametrize("task", ["classify", "tag", "embed"])
def test_empty_input_has_its_answers(task, tuned):
    predictor = maskwright.load(tuned(task))
    assert predictor.predict([]) == []
    assert [len(predictor.predict(texts)) for texts in ([""], [" ", "a"], pandas.Series(["a", "b", "c"]))] == [1, 2, 3]


def test_a_model_without_a_task_or_a_sound_graph_is_refused(trained, tuned, tmp_path):
    with pytest.raises(InputError, match="has not been fine-tuned"):
        maskwright.load(trained)
    with pytest.raises(InputError, match="with an ONNX model"):
        maskwright.load(tuned("classify"), backend="onnx")
    maskwright.export(tuned("classify"), tmp_path)
    (tmp_path / "model.onnx").write_text("of another model, and cut short")
    assert maskwright.load(tmp_path).backend == "torch"
    (tmp_path / ".maskwright-export").unlink()
    with pytest.raises(InputError, match=r"Cannot load .*model\.onnx"):
        maskwright.load(tmp_path)


@pytest.mark.slow
def test_an_int8_graph_comes_first(tuned, tmp_path):
    copy = shutil.copytree(tuned("classify", onnx=True), tmp_path / "copy", ignore=shutil.ignore_patterns(".*"))
    (copy / "model.onnx").rename(copy / "model_int8.onnx")
    (copy / "model.onnx").write_text("never opened")
    assert maskwright.load(copy).backend == "onnx"


def test_predict_notices_that_a_model_has_changed(tuned, tmp_path):
    for task, key in [("classify", "label"), ("tag", "tags")]:
        maskwright.export(tuned(task), tmp_path)
        assert key in maskwright.predict(tmp_path, TEXTS[:1]).predictions[0]


def test_kept_columns_go_to_a_csv_that_a_spreadsheet_leaves_as_text(tuned, tmp_path):
    cells = ["=1+1", "+SUM(A1)", "-2+3", "@x", "\t=1", " =1", "-5", "007", 'a "b",\nc', "café"]
    pandas.DataFrame({"=id": cells, "text": TEXTS[: len(cells)]}).to_json(
        tmp_path / "in.jsonl", orient="records", lines=True
    )
    arguments = ["predict", tuned("classify"), tmp_path / "in.jsonl", "--keep", "=id", "--keep", "text", "--top", 2]
    out = tmp_path / "new" / "answers.csv"
    assert Command(*arguments, "--out", out, "--json").ends().json["written"] == len(cells)
    with out.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    assert [row["'=id"] for row in rows] == [f"'{cell}" for cell in cells[:6]] + cells[6:]
    printed = list(map(json.loads, Command(*arguments).ends().stdout.splitlines()))
    assert [answer["=id"] for answer in printed] == cells
    expected = [(each["text"], each["label"], each["top"][1]["score"]) for each in printed]
    assert [(row["text"], row["label"], float(row["top2.score"])) for row in rows] == expected


def test_out_replaces_only_its_own_file_and_only_when_complete(tuned, tmp_path):
    out = tmp_path / "answers.jsonl"
    for count in (3, 2):
        assert maskwright.predict(tuned("classify"), TEXTS[:count], keep="text", out=out).written == count
    before = out.read_text()
    assert [json.loads(line)["text"] for line in before.splitlines()] == TEXTS[:2]
    table = tuned("classify").with_name("classes.tsv")
    for options, words in [({"keep": "label"}, "of its own"), ({"keep": "txet"}, "text")]:
        with pytest.raises(InputError, match=words):
            maskwright.predict(tuned("classify"), table, out=out, **options)
    with pytest.raises(InputError, match="is to be read"):
        maskwright.predict(tuned("classify"), out, out=out)
    assert out.read_text() == before
    assert maskwright.predict(tuned("classify"), [], out=out).written == len(out.read_text()) == 0
    out.write_text("mine")
    with pytest.raises(InputError, match="would overwrite"):
        maskwright.predict(tuned("classify"), table, out=out)
    with pytest.raises(InputError, match=r"\.csv or \.jsonl"):
        maskwright.predict(tuned("classify"), table, out=tmp_path / "answers.xlsx")


def test_the_answers_to_a_folder_name_their_files(tuned, tmp_path):
    for name, text in zip("ab", TEXTS, strict=False):
        (tmp_path / f"{name}.txt").write_text(text)
    answers = maskwright.predict(tuned("classify"), tmp_path).predictions
    assert [answer.pop("file") for answer in answers] == ["a.txt", "b.txt"]
    assert answers == maskwright.predict(tuned("classify"), TEXTS[:2]).predictions


def test_kept_columns_stay_with_their_rows_where_one_is_skipped(tuned):
    rows = [{"number": number, "tokens": words} for number, words in enumerate([["The", "baker"], [], ["A", "judge"]])]
    answers = maskwright.predict(tuned("tag"), rows, keep="number").predictions
    assert [(answer["number"], answer["tokens"][1]) for answer in answers] == [(0, "baker"), (2, "judge")]


@pytest.mark.parametrize(("task", "column"), [("tag", "text"), ("answer", "text1"), ("phrases", None)])
def test_a_list_that_has_answers_can_have_them_written(task, column, tuned, tmp_path):
    inputs = TASKS[task][1][:2]
    maskwright.predict(tuned(task), inputs, keep=column, out=tmp_path / "answers.jsonl")
    written = list(map(json.loads, (tmp_path / "answers.jsonl").read_text().splitlines()))
    if column:
        assert [answer.pop(column) for answer in written] == {"text": inputs, "text1": ["Who?"] * 2}[column]
    assert_close(written, maskwright.load(tuned(task)).predict(inputs))


def test_dates_and_lists_are_kept(tuned, tmp_path):
    seen = pandas.to_datetime(["2020-01-02 03:04:05.000000006", None])
    table = pandas.DataFrame({"text": TEXTS[:2], "seen": seen, "day": seen.date, "top": [["a"], []]})
    maskwright.predict(tuned("classify"), table, keep=["seen", "day", "top"], out=tmp_path / "answers.csv")
    kept = pandas.read_csv(tmp_path / "answers.csv", keep_default_na=False).to_numpy()[:, :3].tolist()
    assert kept == [["2020-01-02 03:04:05.000000006", "2020-01-02", '["a"]'], ["", "", "[]"]]


def test_the_questions_of_squads_articles_are_kept(tuned, tmp_path):
    paragraphs = [{"context": text, "qas": [{"id": who, "question": f"{who}?"} for who in "ab"]} for text in TEXTS[:2]]
    (tmp_path / "squad.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    answers = maskwright.predict(
        tuned("answer"), tmp_path / "squad.json", keep=["id", "question", "context"]
    ).predictions
    expected = [(who, f"{who}?", text) for text in TEXTS[:2] for who in "ab"]
    assert [(answer["id"], answer["question"], answer["context"]) for answer in answers] == expected


@pytest.mark.parametrize(("name", "separator"), [("texts.csv", ","), ("texts.tsv", "\t")])
def test_a_tagger_reads_a_table_of_texts(name, separator, tuned, tmp_path):
    texts = ["The old baker kneads bread.", "", "A judge hears cases, again and again."]
    pandas.DataFrame({"id": ["a", "b", "c"], "text": texts}).to_csv(tmp_path / name, sep=separator, index=False)
    answers = maskwright.predict(tuned("tag"), tmp_path / name, keep="id").predictions
    assert [answer["id"] for answer in answers] == ["a", "b", "c"]
    assert [answer["tokens"] for answer in answers] == [re.findall(r"\w+|\S", text) for text in texts]
