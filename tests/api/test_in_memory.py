"""Data from memory, and progress in a notebook."""

import os
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path

import datasets
import faults
import jupyter_client
import numpy as np
import pandas as pd
import pyarrow
import pytest
from helpers import MICRO, documents, losses, wait_until

import maskwright
from maskwright import InputError, Texts
from maskwright.api.inputs import are_paths

TEXTS = ["\n".join(lines) for lines in documents(60)]
KINDS = {
    "generator": lambda: Texts(text for text in TEXTS),
    "pandas": lambda: pd.DataFrame({"n": range(60), "body": TEXTS}, index=[f"a {n}" for n in range(60)]),
    "list": lambda: TEXTS,
    "array": lambda: np.array(TEXTS),
    "dict": lambda: {"n": range(60), "text": TEXTS},
    "records": lambda: [{"text": text} for text in TEXTS],
    "series": lambda: pd.Series(TEXTS),
    "arrow": lambda: pyarrow.table({"text": TEXTS}),
    "filtered": lambda: datasets.Dataset.from_dict({"text": ["left out", *TEXTS]}).select([*range(60, 0, -1)][::-1]),
    "streamed": lambda: datasets.Dataset.from_dict({"text": TEXTS}).to_iterable_dataset(),
    "splits": lambda: datasets.DatasetDict(
        train=datasets.Dataset.from_dict({"text": TEXTS}), test=datasets.Dataset.from_dict({"text": ["held out"]})
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_data_in_memory_gives_the_corpus_of_its_file(kind, tmp_path):
    (tmp_path / "text.txt").write_text("\n\n".join(TEXTS))
    expected = maskwright.prepare(tmp_path / "text.txt", tmp_path / "expected")
    assert maskwright.prepare(KINDS[kind](), tmp_path / "corpus").audit == expected.audit
    assert not (tmp_path / "corpus/.data").exists()


def test_a_run_from_memory_resumes_and_refuses_other_data(train, run):
    train(Texts(TEXTS), valid=Texts(TEXTS[:9]), steps=2)
    assert train(Texts(TEXTS), valid=Texts(TEXTS[:9]), steps=4).step == len(losses(run)) == 4
    with pytest.raises(InputError, match="other text"):
        train(Texts(TEXTS[1:]), valid=Texts(TEXTS[:9]), steps=6)
    assert len(list((run / ".data").iterdir())) == 2
    assert maskwright.evaluate(run, Texts(TEXTS)).targets > 100


def test_class_names_are_kept(trained, run):
    rows = {"text": TEXTS, "label": [int("old" in text) for text in TEXTS]}
    data = datasets.Dataset.from_dict(rows).cast_column("label", datasets.ClassLabel(names=["young", "old"]))
    maskwright.finetune(trained, data, data, run, steps=1)
    answers = maskwright.predict(run, pd.DataFrame(rows)).predictions
    assert len(answers) == 60
    assert {answer["label"] for answer in answers} <= {"young", "old"}


ROWS = [(lines[0], int("old" in lines[0])) for lines in documents(80)]
LABELLED = {
    "tuples": lambda: ROWS,
    "dicts": lambda: [{"review": text, "stars": label} for text, label in ROWS],
    "columns": lambda: {"text": [text for text, _ in ROWS], "label": np.array([label for _, label in ROWS])},
    "zip": lambda: zip(*zip(*ROWS, strict=True), strict=True),
    "two lists": lambda: tuple(map(list, zip(*ROWS, strict=True))),
    "named tuples": lambda: list(pd.DataFrame(ROWS, columns=["text", "label"]).itertuples()),
    "to_dict": lambda: pd.DataFrame(ROWS, columns=["text", "label"]).to_dict(),
    "mixed types": lambda: pd.DataFrame(ROWS, columns=["text", "label"]).assign(note=[1, "a"] * 40),
    "splits": lambda: {"train": ROWS, "test": ROWS[:3]},
    "no number": lambda: pd.DataFrame([*ROWS, ("No label.", None)], columns=["text", "label"]),
    "no string": lambda: pd.DataFrame([("No label.", None), *((text, str(label)) for text, label in ROWS)]),
    "no key": lambda: [{"text": "No label."}, *({"text": text, "label": label} for text, label in ROWS)],
}


@pytest.fixture(scope="module")
def tuned(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tuned")
    (folder / "rows.tsv").write_text("text\tlabel\n" + "".join(f"{text}\t{label}\n" for text, label in ROWS))
    maskwright.finetune(trained, folder / "rows.tsv", out=folder / "run", steps=2)
    return folder / "run"


@pytest.fixture(scope="module")
def on_pairs(trained, tmp_path_factory):
    pairs = [(text, other, label) for (text, label), (other, _) in zip(ROWS[:40], ROWS[40:], strict=True)]
    return maskwright.finetune(trained, pairs, out=tmp_path_factory.mktemp("pairs"), steps=1).out


@pytest.mark.parametrize("kind", LABELLED)
def test_labelled_rows_in_memory_give_the_model_of_their_file(kind, trained, tuned, run):
    result = maskwright.finetune(trained, LABELLED[kind](), out=run, steps=2)
    assert losses(run) == losses(tuned)
    assert ("odd-examples" in {finding.code for finding in result.findings}) == kind.startswith("no ")


def test_a_list_gets_one_answer_for_each_text(tuned, monkeypatch):
    monkeypatch.chdir(tuned.parent)
    texts = ["run", "", "good film", ROWS[0][0], 1984, None]
    answers = maskwright.predict(tuned, texts).predictions
    assert len(answers) == len(texts)
    for same in (texts[3], texts[3:4], {"text": texts[3]}, [{"text": texts[3]}], np.array(texts[3:4])):
        assert maskwright.predict(tuned, same).predictions == [
            answers[3] | {"score": pytest.approx(answers[3]["score"], abs=1e-5)}
        ]
    assert maskwright.predict(tuned, []).predictions == []
    for unclear in (["rows.tsv"], pd.Series(["rows.tsv"]), {"text": texts[2:4], "source": "web"}):
        with pytest.raises(InputError) as refusal:
            maskwright.predict(tuned, unclear)
        assert refusal.value.code == "bad-input"


def test_a_list_is_text_only_on_evidence():
    assert not are_paths(["今天的天气很好，我们去公园。", "明天可能会下雨。"])
    assert are_paths(["数据/新闻语料库文本", "my old notes.txt", "My Documents", "s3://bucket/a b c"])


def test_pairs_and_single_texts_are_not_taken_for_each_other(tuned, on_pairs):
    pairs = [("old", "baker"), ("young", "judge")]
    assert len(maskwright.predict(on_pairs, pairs).predictions) == 2
    labelled_pairs = [{"premise": text, "hypothesis": text[::-1], "label": label} for text, label in ROWS]
    for call in (
        partial(maskwright.predict, on_pairs, ["The old baker."]),
        partial(maskwright.predict, tuned, pairs),
        partial(maskwright.evaluate, on_pairs, ROWS),
        partial(maskwright.evaluate, on_pairs, LABELLED["dicts"](), text_column="review"),
        partial(maskwright.evaluate, tuned, labelled_pairs),
    ):
        with pytest.raises(InputError) as refusal:
            call()
        assert refusal.value.code == "text-column"


def test_a_scorer_of_pairs_does_not_become_an_embedding_model_unasked(on_pairs, run):
    pairs = [{"query": text[:20], "positive": text} for text, _ in ROWS]
    with pytest.raises(InputError, match="--task embed"):
        maskwright.finetune(on_pairs, pairs, out=run, dry_run=True)
    assert maskwright.finetune(on_pairs, pairs, out=run, task="embed", dry_run=True).state == "planned"


def test_evaluate_says_which_split_and_checkpoint_it_scores(tuned, start, run):
    result = maskwright.evaluate(tuned, {"train": ROWS, "validation": ROWS[:30], "test": ROWS[:20]})
    assert result.examples == 30
    assert {finding.code for finding in result.findings} & {"chosen-split", "unfinished-run"} == {"chosen-split"}
    start("--steps", 20, before=partial(faults.signal_at, 5, signal.SIGTERM)).ends(75)
    assert [finding.code for finding in maskwright.evaluate(run, TEXTS).findings] == ["unfinished-run"]


def test_an_error_names_the_data_and_not_its_file(trained, run):
    with pytest.raises(InputError, match=r"^The list, row 81 ") as refusal:
        maskwright.finetune(trained, [*((t, str(n)) for t, n in ROWS), ("x", "")], out=run)
    assert ".arrow" not in str(refusal.value)


def test_text_in_the_temporary_folder_does_not_outlive_a_kill(tmp_path):
    script = (
        "import maskwright, maskwright.api.predict as module, os;"
        "module.stream_answers = lambda model, file, *_: print(file, flush=True) or os.killpg(0, 9);"
        "maskwright.predict('model', [{'text': 'Private words.'}])"
    )
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, start_new_session=True)
    assert (done.returncode, Path(done.stdout.decode()).is_relative_to(tmp_path)) == (-9, True)
    wait_until(lambda: not list(tmp_path.iterdir()))


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (Texts([]), "no rows"),
        (Texts([1, 2]), "cannot be read"),
        ("Some prose here.", "Texts"),
        (["my old notes.txt", "My Documents"], "does not exist"),
        ([("a", "b"), ("c",)], "differ in length"),
        (["Some words are here.", {"text": "More"}], "all strings"),
        (7, "not a path"),
    ],
)
def test_bad_data_is_refused_without_a_trace(data, message, train, run):
    with pytest.raises(InputError, match=message):
        train(data, steps=1)
    assert not run.exists()


def test_a_notebook_gets_one_display_that_is_redrawn(corpus, run, tmp_path):
    manager = jupyter_client.KernelManager(transport="ipc", ip=str(tmp_path / "k"))
    manager.start_kernel()
    messages = []
    try:
        client = manager.client()
        client.start_channels()
        client.wait_for_ready(60)
        code = f"import maskwright; maskwright.pretrain({str(corpus)!r}, {str(run)!r}, time='3s', set={MICRO})"
        assert client.execute_interactive(code, output_hook=messages.append, timeout=120)["content"]["status"] == "ok"
        client.stop_channels()
    finally:
        manager.shutdown_kernel(now=True)
    kinds = [message["msg_type"] for message in messages]
    frames = [each["content"]["data"]["text/plain"] for each in messages if each["msg_type"] == "update_display_data"]
    assert kinds.count("display_data") == 1
    assert len({frame for frame in frames if "tokens/s" in frame}) > 1
