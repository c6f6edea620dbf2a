"""`status` and the report, on our logs and on other trainers'."""

import math
import random
import shutil
from dataclasses import replace

import pytest
from helpers import Command, events

import maskwright
from maskwright.health import checks
from maskwright.health.divergence import DivergenceDetector
from maskwright.telemetry import jsonl
from maskwright.telemetry.events import Finding, Resume, Samples, Step, Usage, encode
from maskwright.telemetry.history import History


def test_status_of_a_healthy_run(trained):
    printed = Command("status", trained).ends(0).stdout
    assert printed.startswith("Healthy.")
    assert "baseline" in printed
    assert "█" in printed


def test_a_torn_line_and_a_resume(trained, run):
    shutil.copytree(trained, run)
    with (run / "events.jsonl").open("a") as file:
        file.write(encode(Resume(40)) + '\n{"event": "from the future"}\n{"event": "step", "st')
    assert maskwright.status(run).step == 40


def test_a_long_log_is_sampled_but_keeps_every_rare_event(tmp_path):
    lines = [encode(Step(step=step, loss=3.0)) for step in range(1, 40_001)]
    lines.insert(12_345, encode(Finding("rare", "warning", "Once.", "None.", 12_345)))
    (tmp_path / "events.jsonl").write_text("\n".join(lines) + "\n")
    read = jsonl.read_history(tmp_path / "events.jsonl", History())
    assert (read.step, read.steps[0].step, list(read.findings)) == (40_000, 1, [("rare", "")])
    assert len(read.steps) < 5000


def test_swapping_and_a_slow_rank(trained):
    read = jsonl.read_history(trained / "events.jsonl", History())
    usage = Usage(
        step=9, seconds=5, memory=10**9, memory_limit=10**10, device_memory=0, waiting_share=0, swapped_bytes=0
    )
    read.usage = [replace(usage, rank_seconds=[1, 1.2])] * 3
    assert not checks.new_findings(read)
    read.usage = [replace(usage, swapped_bytes=10**9, rank_seconds=[1, 3])] * 3
    assert [finding.code for finding in checks.new_findings(read)] == ["swapping", "slow-rank"]


@pytest.mark.parametrize(("chance", "floor", "noise"), [(7, 2, 0.3), (7, 7, 0.3), (0.69, 0.2, 0.25), (2.2, 0.6, 0.5)])
def test_noise_is_not_a_collapse(chance, floor, noise):
    draw, watch = random.Random(0), DivergenceDetector()
    curve = (abs(floor + (chance - floor) * math.exp(-step / 300) + draw.gauss(0, noise)) for step in range(20_000))
    assert not any(watch.observe(step, loss, chance) for step, loss in enumerate(curve))


def test_users_text_stays_text(trained, run):
    shutil.copytree(trained, run)
    nasty = "<script>alert(1)</script> [bold]\x1b[2J"
    with (run / "events.jsonl").open("a") as file:
        for event in (
            Samples(1, [{"text": nasty, "answer": nasty, "guesses": [nasty]}]),
            Finding("x", "warning", nasty, nasty, 3),
        ):
            file.write(encode(event) + "\n")
    page = (run / Command("report", run).ends(0).stdout.strip()).read_text()
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert 'src="http' not in page
    assert page.index("Needs attention") < page.index("<svg")
    printed = Command("status", run).ends(0).stdout
    assert "[bold]" in printed
    assert "\x1b" not in printed
    assert events(trained, "samples")[0]["samples"]
