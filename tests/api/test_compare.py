"""`compare`, and one report on several runs."""

import shutil
import statistics
from pathlib import Path

import pytest
from helpers import Command, events

import maskwright
from maskwright.api.compare import _judge


def test_models_are_tuned_alike_and_a_repeat_trains_nothing(trained, table, tmp_path):
    model = shutil.copytree(trained / "model", tmp_path / "<b>mine")
    flags = [
        "compare",
        model,
        "--train",
        table,
        "--seeds",
        2,
        "--steps",
        6,
        "--compare-random",
        "--out",
        tmp_path / "out",
    ]
    result = Command(*flags, "--json").ends().json
    assert [each["model"] for each in result["models"]] == [str(model), f"{model} with random weights"]
    for each in result["models"]:
        assert len(list(Path(each["runs"][0]).parent.iterdir())) == 4
        started = [events(Path(run), "start")[0]["settings"] for run in each["runs"]]
        assert [(settings["seed"], settings["lr"]) for settings in started] == [(0, each["lr"]), (1, each["lr"])]
        evals = [events(Path(run), "eval") for run in each["runs"]]
        scores = [{one["step"]: one for one in own}[own[-1]["best_step"]]["metrics"]["accuracy"] for own in evals]
        assert each["metrics"]["accuracy"] == {"mean": statistics.fmean(scores), "std": statistics.stdev(scores)}
    assert "<b>mine" not in Path(result["report"]).read_text()

    logs = {path: path.read_bytes() for path in tmp_path.glob("out/*/*/events.jsonl")}
    assert result["verdict"] in Command(*flags).ends().stdout
    assert all(path.read_bytes().count(b'"step", "time"') == log.count(b'"step", "time"') for path, log in logs.items())


@pytest.mark.parametrize(
    ("second", "is_significant", "words"),
    [([0.70, 0.71, 0.72], True, "more than the noise"), ([0.70, 0.79, 0.85], False, "within the noise")],
)
def test_the_verdict_tells_a_lead_from_noise(second, is_significant, words):
    best, found, verdict = _judge({"b": second, "a": [0.80, 0.81, 0.82], "c": [0.1, 0.1, 0.1]}, "f1")
    assert (best, found) == ("a", is_significant)
    assert words in verdict
    assert not _judge({"a": [0.9], "b": [0.1]}, "f1")[1]
    assert not _judge({"a": [0.5, 0.5], "b": [0.5, 0.5]}, "f1")[1]


def test_several_runs_share_one_page(train, tmp_path):
    runs = [train(out=tmp_path / name, steps=3, lr=lr).out for name, lr in (("<i>a", 0.001), ("b", 0.002))]
    page = Path(maskwright.report(runs).path)
    assert page == tmp_path / "<i>a/comparison.html"
    assert all(words in page.read_text() for words in ("&lt;i&gt;a", "<th>lr</th>", "0.002", "Validation loss"))
    assert "<i>" not in page.read_text()
    (tmp_path / "mine.html").write_text("mine")
    with pytest.raises(maskwright.InputError, match="would overwrite"):
        maskwright.report(runs, out=tmp_path / "mine.html")
