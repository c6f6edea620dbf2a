"""The verdict on our own runs, and the displays that must agree with it."""

import os
import re
import socket
import subprocess
import sys
import time
from dataclasses import replace

import faults
import pytest
from helpers import MICRO, SHAPE, documents, events, wait_until

import maskwright
from maskwright.health import checks
from maskwright.health.verdict import assess
from maskwright.reporting import formatting
from maskwright.telemetry import jsonl
from maskwright.telemetry.events import End, Eval, Finding, Step, Usage
from maskwright.telemetry.heartbeats import Heartbeat
from maskwright.telemetry.history import History


@pytest.fixture
def history(trained):
    return jsonl.read_history(trained / "events.jsonl", History())


def log_findings(history):
    found = checks.new_findings(history)
    for finding in found:
        history.add(finding)
    return [(finding.code, finding.severity) for finding in found]


def finetuned(history, step, name, score, trivial, loss=0.5):
    start = replace(history.start, command="finetune", corpus={"examples": 1000, "validation_examples": 400})
    scores = {"metrics": {name: score}, "trivial_metrics": {name: trivial}, "distinct_predictions": 2}
    result = Eval(step=step, loss=loss, baseline=0.69, accuracy=score, **scores)
    return History(start, history.plan, steps=[Step(step=step, loss=loss)], evals=[result], end=End("finished", step))


@pytest.mark.parametrize(
    ("step", "name", "score", "trivial", "opening"),
    [
        (3, "accuracy", 0.45, 0.51, "Too short to tell."),
        (300, "accuracy", 0.45, 0.51, "Needs attention (below-baseline)."),
        (300, "accuracy", 0.8, 0.51, "Healthy."),
        (300, "f1", 0.12, 0.04, "Healthy."),
        (300, "f1", 1.0, 1.0, "Too easy to tell."),
    ],
)
def test_a_finetuned_model_is_judged_by_its_own_metric(history, step, name, score, trivial, opening):
    for loss in (0.3, 0.99):
        verdict = assess(finetuned(history, step, name, score, trivial, loss)).verdict
        assert verdict.startswith(f"{opening} Validation {name} {score:.3f}, against {trivial:.3f}")


@pytest.mark.parametrize(
    ("name", "score", "trivial"), [("accuracy", 0.52, 0.51), ("pearson", 0.05, 0), ("f1", 0.003, 0)]
)
def test_a_gap_that_chance_could_give_is_no_evidence(history, name, score, trivial):
    assert assess(finetuned(history, 300, name, score, trivial, loss=0.5)).verdict.startswith("Too close to tell.")
    assert assess(finetuned(history, 300, name, score, trivial, loss=0.7)).health == "unhealthy"


def test_every_view_gives_the_same_verdict(trained, run, tmp_path):
    sentences = [line for lines in documents(40) for line in lines]
    table = tmp_path / "labels.tsv"
    table.write_text("text\tlabel\n" + "".join(f"{line}\t{'ab'[len(line) % 2]}\n" for line in sentences))
    result = maskwright.finetune(trained, train=table, valid=table, out=run, steps=2, lr=1e-5)
    assert result.health != "healthy"
    assert maskwright.status(run).verdict == result.verdict
    assert result.verdict in (run / "model" / "README.md").read_text()
    page = (run / "report.html").read_text()
    assert result.verdict in page
    assert f"baseline {result.baselines['accuracy']:.3f}</text>" in page
    assert not re.search("objective.mask_rate|stride|model.inner_layers", page)


def test_notes_on_the_data_leave_a_run_that_learned_healthy(history):
    history.add(Finding("skipped-input", "warning", "Two files were skipped.", "Convert them."))
    status = assess(history)
    assert status.health == "healthy"
    assert status.verdict.endswith("See also: skipped-input.")


def test_a_running_verdict_quotes_the_present_loss(history):
    history.end = None
    for step in range(151, 160):
        history.add(Step(step=step, loss=0.77))
    assert assess(history).verdict.endswith("at step 150. Training loss 0.77 at step 159.")


def test_warnings_about_the_machine_are_withdrawn(history):
    calm = Usage(
        step=9, seconds=5, memory=10**9, memory_limit=10**10, device_memory=0, waiting_share=0, swapped_bytes=0
    )
    codes = ["data-starved", "swapping", "slow-rank"]
    history.usage = [replace(calm, waiting_share=0.9, swapped_bytes=10**9, rank_seconds=[1, 3])] * 3
    assert log_findings(history) == [(code, "warning") for code in codes]
    history.usage = [replace(calm, rank_seconds=[1, 1.2])] * 3
    assert log_findings(history) == [(code, "info") for code in codes]
    assert not log_findings(history)


def test_a_slowdown_is_reported_and_withdrawn(history):
    def train_at(speed, work_per_token=1e-5):
        for _ in range(20):
            last = history.steps[-1]
            rates = {"tokens_per_second": speed, "utilisation": speed * work_per_token}
            history.add(replace(last, step=last.step + 1, time=last.time + 1, **rates))
        return log_findings(history)

    history.steps = [replace(event, tokens_per_second=47_000, utilisation=0.47) for event in history.steps]
    assert train_at(30_000) == []
    assert train_at(2500) == [("slowdown", "warning")]
    assert train_at(45_000) == [("slowdown", "info")]
    history.findings.clear()
    assert train_at(5000, work_per_token=6e-5) == []  # the exact softmax
    history.add(replace(history.plan, step=history.step, seq_len=8192))
    assert train_at(2500) == []


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs to share one core")
def test_a_busy_program_on_the_runs_core_is_named(start, run):
    core = {min(os.sched_getaffinity(0))}
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as busy:
        try:
            os.sched_setaffinity(busy.pid, core)
            command = start("--steps", 10**6, before=faults.quick_usage)
            os.sched_setaffinity(command.process.pid, core)
            wait_until(lambda: any(event["code"] == "slowdown" for event in events(run, "finding")))
        finally:
            busy.kill()
    assert "ther programs take" in next(e["message"] for e in events(run, "finding") if e["code"] == "slowdown")


@pytest.mark.parametrize(("timeout", "idle", "is_stalled"), [("1h", 400, False), ("1h", 3700, True), ("20s", 25, True)])
def test_a_stall_is_judged_by_the_runs_own_timeout(history, timeout, idle, is_stalled):
    history.end = None
    history.start.settings["stall_timeout"] = timeout
    beat = Heartbeat(0, 1, socket.gethostname(), os.getpid(), 0, time.time(), "training", 9, idle, False, 1, 2)
    assert ("stalled" in [finding.code for finding in assess(history, [beat]).findings]) == is_stalled


def test_a_budget_of_dozens_of_epochs_is_warned_of_before_training(train):
    for epochs, expected in ((10, []), (100, ["repeated-data"])):
        findings = train(epochs=epochs, dry_run=True).findings
        assert [finding.code for finding in findings if finding.severity == "warning"] == expected


def test_the_plan_shows_every_phase_and_there_is_one_baseline(corpus, run, capsys):
    phases = [{"share": 3}, {"share": 1, "seq_len": 64, "lr": 1e-3}]
    maskwright.pretrain(corpus, run, steps=8, set=MICRO | {"phases": phases}, **SHAPE)
    printed = capsys.readouterr().err
    assert printed.index("phase 2: 25% of the budget, 4 × 64 tokens, peak learning rate 0.001") < printed.index(
        "step 1"
    )
    assert len({round(float(value), 2) for value in re.findall(r"baseline (\d\.\d+)", printed)}) == 1
    assert "Nothing to do" not in (run / "report.html").read_text()


def test_a_time_budget_shows_progress_by_the_clock(history):
    history.end = None
    history.start.settings["time"] = "44s"
    step = Step(step=history.plan.total_steps, loss=1.0, seconds_left=11)
    assert formatting.share_done(step, history) == 0.75
    assert formatting.step(step, history).startswith("step 150  loss")
