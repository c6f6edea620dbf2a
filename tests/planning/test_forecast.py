"""Dry runs for GPUs that are not here, and for runs that are hopeless."""

import shlex
from itertools import pairwise

import pytest
from helpers import Command

import maskwright
from maskwright.config.request import gather
from maskwright.errors import InputError
from maskwright.run import train as run_module


def test_a_large_text_is_planned_for_without_being_read(text, run, tmp_path):
    large = tmp_path / "large.txt"
    large.write_text(text.read_text() * 20)
    with large.open("r+b") as file:
        file.truncate(44 * 10**9)  # a hole, which takes no room
    result = maskwright.pretrain(large, run, dry_run=True, plan_for="8xh100", tokens="20B")
    plan = result.plan
    assert (result.state, plan["size"], plan["corpus_tokens"]) == ("planned", "base", 10**10)
    assert plan["batch_size"] == 8 * plan["micro_batch"] and plan["memory"] < 80e9
    assert plan["seconds_left"] * plan["tokens_per_second"] == pytest.approx(20e9)
    assert all(basis.startswith("estimated") for basis in plan["basis"].values())
    assert not run.exists()


def test_it_gives_the_speed_that_one_h100_was_measured_at(text, run):
    settings = {"model.vocab_size": 50_368, "micro_batch": 32, "fast.sampled_softmax": False}
    options = {"size": "base", "seq_len": 1024, "batch_size": 256, "steps": 10, "set": settings}
    one, eight, older = (
        maskwright.pretrain(text, run, plan_for=gpus, **options).plan for gpus in ("H100", "8 × h100", "a100-40GB")
    )
    assert one["tokens_per_second"] == pytest.approx(321_520, rel=0.15)
    assert (
        older["tokens_per_second"]
        < one["tokens_per_second"]
        < eight["tokens_per_second"]
        < 8 * one["tokens_per_second"]
    )


def test_the_command_gives_the_settings_that_were_planned(corpus, tmp_path):
    run = tmp_path / "a run; $(echo)"
    flags = [
        "--set",
        "phases=[{share: 1}, {share: 2, seq_len: 64}]",
        "--set",
        "fast.compile=false",
        "--tracker",
        "wandb",
    ]
    shown = (
        Command("pretrain", corpus, "--out", run, *flags, "--epochs", 2, "--dry-run", "--plan-for", "2xl4")
        .ends()
        .stdout
    )
    assert "tokens (measured)" in shown and "several GPUs have never been measured" in shown
    _, *words = shlex.split(shown.splitlines()[-1])
    assert words[:4] == ["pretrain", str(corpus), "--out", str(run)]
    again = Command(*words, "--plan-for", "2xl4", "--json").ends().json["plan"]["command"]
    assert sorted(shlex.split(again)[1:]) == sorted(words)
    stated = gather({}, overrides=[word for flag, word in pairwise(words) if flag == "--set"])
    assert (stated["fast.compile"], stated["tracker"], stated["phases"][1]["seq_len"]) == (False, ["wandb"], 64)
    assert {"--size", "--batch-size", "--processes"} <= {*words}


def test_fine_tuning_and_a_run_that_has_begun_are_planned_for(trained, corpus, table, run):
    plan = maskwright.finetune(trained, table, out=run, epochs=2, plan_for="16xa100").plan
    assert plan["passes"] == pytest.approx(2)
    assert plan["command"].startswith("srun --nodes=2 --ntasks=16 ")
    assert f"finetune {trained} --train {table} --out {run} --epochs 2" in plan["command"]
    assert maskwright.pretrain(corpus, trained, steps=400, plan_for="t4").plan["total_steps"] == 250


@pytest.mark.parametrize("gpus", ["", "8x", "0xh100", "eight h100", "8xh101"])
def test_unknown_hardware_is_refused_with_the_known(corpus, run, gpus):
    with pytest.raises(InputError, match="like 8xh100, with one of h100-pcie, "):
        maskwright.pretrain(corpus, run, plan_for=gpus)


def test_a_model_that_cannot_fit_there_is_refused(corpus, run):
    with pytest.raises(InputError, match=r"T4 \(16 GB\) has 16 GB"):
        maskwright.pretrain(corpus, run, plan_for="t4", set={"model.width": 4096, "model.layers": 24})


def test_a_hopeless_run_is_told_before_its_text_is_prepared_or_its_model_built(text, run, monkeypatch):
    monkeypatch.setattr(run_module, "make_plan", None)
    result = maskwright.pretrain(text, run, size="small", tokens="10T", dry_run=True)
    assert [finding.code for finding in result.findings] == ["too-long", "repeated-data"]
    assert not run.exists()
