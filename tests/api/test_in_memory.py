"""Data from memory, and progress in a notebook."""

import datasets
import jupyter_client
import pandas as pd
import pyarrow
import pytest
from helpers import MICRO, documents, losses

import maskwright
from maskwright import InputError, Texts

TEXTS = ["\n".join(lines) for lines in documents(60)]
KINDS = {
    "generator": lambda: Texts(text for text in TEXTS),
    "pandas": lambda: pd.DataFrame({"n": range(60), "body": TEXTS}, index=[f"a {n}" for n in range(60)]),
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


@pytest.mark.parametrize(
    ("data", "message"), [(Texts([]), "no rows"), (Texts([1, 2]), "cannot be read"), (["Some prose here."], "Texts")]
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
