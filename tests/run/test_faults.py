"""Each fault, provoked in a real process, gives its code and its exit status."""

import random
import re
import resource
import signal
import subprocess
import tempfile
from functools import partial

import faults
import psutil
import pytest
import safetensors.torch
from helpers import Command, as_text, codes, documents, events, losses, wait_for_step, weights

import maskwright
from maskwright import InputError
from maskwright.runtime import gpus, host


@pytest.fixture
def unusable_gpu(tmp_path):
    import torch

    if torch.cuda.is_available():
        pytest.skip("this machine's GPU works")
    tool = tmp_path / "nvidia-smi"
    tool.write_text("#!/bin/sh\necho 'NVIDIA GeForce GTX 1050 Ti, 470.82'\n")
    tool.chmod(0o755)
    return {"PATH": f"{tmp_path}:/usr/bin:/bin"}


def test_an_unusable_gpu_is_never_passed_over_in_silence(start, run, unusable_gpu):
    refusal = start("--dry-run", env=unusable_gpu).fails(2, "cpu-fallback").stderr
    assert "GTX 1050 Ti" in refusal
    assert "--device cpu" in refusal
    assert not run.exists()
    start("--dry-run", "--device", "cpu", env=unusable_gpu).ends(0)
    assert "note [cpu-fallback]" in start("--dry-run", env=unusable_gpu | {"CUDA_VISIBLE_DEVICES": ""}).ends(0).stderr
    assert Command("doctor", "--json", env=unusable_gpu).ends(0).json["findings"][0]["code"] == "cpu-fallback"


@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (gpus.TorchBuild("2.13", None, None, False), "CPU-only build"),
        (gpus.TorchBuild("2.13", "13.0", None, False), "driver 470.82 is too old"),
        (gpus.TorchBuild("2.13", "11.8", None, False, "no kernel image is available"), "card is too old"),
    ],
)
def test_the_reason_for_an_unusable_gpu(build, reason):
    assert reason in gpus.why_unusable(gpus.Gpu("NVIDIA", "GTX", driver="470.82"), build)[0]


def test_what_cannot_fit_in_the_cgroup_is_refused(corpus, run, tmp_path, monkeypatch):
    (tmp_path / "job").mkdir()
    (tmp_path / "job" / "memory.max").write_text("1500000000\n")
    (tmp_path / "cgroup").write_text("0::/job/step\n")
    monkeypatch.setattr(host, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(host, "OWN_CGROUPS", tmp_path / "cgroup")
    with pytest.raises(InputError, match=r"1.5 GB available.*optimizer state.*--size medium") as caught:
        maskwright.pretrain(corpus, run, size="large", steps=1, device="cpu")
    assert caught.value.code == "wont-fit"


def test_risky_settings_are_warned_about(start):
    flags = ["--recipe", "bert", "--warmup", 0, "--lr", 1, "--batch-size", 1, "--epochs", 1, "--dry-run", "--json"]
    assert {found["code"] for found in start(*flags).ends(0).json["findings"]} == {
        "no-warmup",
        "risky-lr",
        "small-batch",
    }


def test_running_out_of_memory_halves_the_micro_batch(start, run, trained):
    start("--steps", 150, before=partial(faults.out_of_memory_from, 5, 2)).ends(0)
    assert codes(run) == {"out-of-memory"}
    assert losses(run)[:15] == pytest.approx(losses(trained)[:15], abs=1e-3)


def test_onednns_failure_to_allocate_is_running_out_of_memory(start, run):
    lacks_kernel = partial(faults.onednn_fails, "could not create a primitive descriptor for a matmul primitive")
    start("--steps", 6, "--out", run.with_name("other"), before=lacks_kernel).fails(1, "internal-error")
    start("--steps", 6, before=partial(faults.onednn_fails, "could not create a primitive")).ends(0)
    assert codes(run) == {"out-of-memory"}


def test_running_out_of_memory_with_one_row_ends_the_run(start):
    start("--steps", 9, before=partial(faults.out_of_memory_from, 5, 0)).fails(1, "out-of-memory")


def test_one_bad_step_is_skipped(start, run):
    assert "skipped" in start("--steps", 30, before=partial(faults.nan_loss_at, [5])).ends(0).stderr
    assert losses(run)[4] is None
    assert not events(run, "resume")


@pytest.mark.parametrize(("value", "times", "code"), [(float("nan"), 1, "non-finite"), (0.0, 35, "collapse")])
def test_divergence_is_rolled_back_at_a_lower_rate(start, run, value, times, code):
    fault = partial(faults.wreck_weights_at, 105, value, times)
    start("--steps", 260, "--save-every", 10, "--set", "schedule.shape=constant", before=fault).ends(0)
    assert codes(run) == {code}
    assert 90 <= events(run, "resume")[0]["step"] <= 110
    assert events(run, "step")[-1]["lr"] < 0.5 * events(run, "step")[50]["lr"]
    assert maskwright.status(run).loss < maskwright.status(run).baseline - 1


def test_a_collapse_at_the_start_of_a_phase_is_noticed(start):
    phases = "phases=[{share: 1}, {share: 1, lr: 1, warmup: 0}]"
    start("--recipe", "roberta", "--steps", 240, "--set", phases, "--set", "max_rollbacks=0").fails(1, "collapse")


def test_a_short_run_that_blows_up_exports_nothing(start, run):
    assert re.search(r"error \[(collapse|non-finite)\]", start("--steps", 12, "--lr", 1000).ends(1).stderr)
    assert not (run / "model").exists()


def test_lasting_divergence_ends_the_run_and_keeps_a_healthy_checkpoint(start, run):
    start("--steps", 60, "--save-every", 1, before=partial(faults.nan_loss_at, range(12, 99))).fails(1, "non-finite")
    assert len(events(run, "resume")) == 3
    assert maskwright.status(run).state == "failed"
    assert not (run / "model").exists()
    saved = list(run.glob("checkpoints/*/model.safetensors"))
    assert saved
    assert all(tensor.isfinite().all() for path in saved for tensor in safetensors.torch.load_file(path).values())
    assert "non-finite" in (run / "report.html").read_text()


def test_a_run_that_ends_on_the_plateau_is_no_success(start, run, tmp_path):
    draw, words = random.Random(0), as_text(documents(50)).replace(".", "").split()
    (tmp_path / "noise.txt").write_text("\n".join(" ".join(draw.choices(words, k=40)) for _ in range(2000)))
    command = start("--steps", 220, "--tokenizer", "wordpiece", text=tmp_path / "noise.txt").ends(0)
    assert command.stdout.startswith("Not learning (plateau)")
    assert "wrong context" in command.stderr
    assert "Not learning" in (run / "model" / "README.md").read_text()


def test_overfitting(start, run, tmp_path):
    (tmp_path / "little.txt").write_text(as_text(documents(5)))
    (tmp_path / "valid.txt").write_text(as_text(documents(60, seed=1)))
    flags = ["--steps", 400, "--valid", tmp_path / "valid.txt", "--set", "eval_every=40", "--set", "keep_best=true"]
    command = start(*flags, text=tmp_path / "little.txt").ends(0)
    assert "overfitting" in codes(run)
    assert f"Using step {min(events(run, 'eval'), key=lambda event: event['loss'])['step']} of" in command.stderr


def test_learning_by_heart_from_the_first_step(train, run, tmp_path):
    draw, letters = random.Random(0), [chr(0x4E00 + number) for number in range(300)]
    (tmp_path / "few.txt").write_text("\n".join("".join(draw.choices(letters, k=30)) for _ in range(30)))
    train(text=tmp_path / "few.txt", steps=110, tokenizer="wordpiece", set={"model.width": 64})
    assert "overfitting" in codes(run)


def test_waiting_for_data(start, run):
    assert re.search(r"\d+% of the last", start("--steps", 20, before=partial(faults.slow_disk, 0.15)).ends(0).stderr)
    assert codes(run) == {"data-starved"}


def test_a_stuck_run_names_its_stage_and_dumps_its_stacks(start, run):
    command = start("--steps", 9, "--stall-timeout", "3s", "--json", before=partial(faults.hang_at, 5)).fails(
        1, "stalled"
    )
    assert "training" in command.json["error"]["message"]
    assert "faults.py" in (run / "stacks-rank0.txt").read_text()
    assert maskwright.status(run).state == "failed"


def test_a_slow_step_is_not_a_stall(start, run):
    start(
        "--steps", 1, "--stall-timeout", "3s", "--set", "micro_batch=1", before=partial(faults.slow_forward, 0.6)
    ).ends(0)
    assert not codes(run)


@pytest.mark.parametrize("fault", [faults.closed_pipe, partial(faults.signal_at, 3, signal.SIGHUP)])
def test_a_run_outlives_its_terminal(start, run, fault):
    start("--steps", 10, before=fault).ends(0)
    assert weights(run)


def test_a_failed_write_keeps_the_last_checkpoint(start, run, trained):
    command = start("--steps", 150, "--save-every", 5, before=partial(faults.slow_steps, 0.05))
    wait_for_step(run, 7)
    psutil.Process(command.process.pid).rlimit(resource.RLIMIT_FSIZE, (40_000, 40_000))
    assert re.search(r"needs [\d,]+ bytes", command.fails(1, "write-failed").stderr)
    start("--steps", 150).ends(0)
    assert weights(run) == weights(trained)


@pytest.fixture
def small_disk(run):
    run.mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", run], capture_output=True).returncode:
        pytest.skip("cannot mount a small file system here")
    yield run
    subprocess.run(["umount", "--lazy", run], check=True)


def test_a_full_temporary_folder_is_named(small_disk, trained, text, monkeypatch):
    (small_disk / "filler").write_bytes(bytes(4 * 2**20 - 20_000))
    monkeypatch.setattr(tempfile, "tempdir", str(small_disk))
    for data in (text, maskwright.Texts([text.read_text()])):
        with pytest.raises(maskwright.MaskwrightError, match=f"{small_disk} .*TMPDIR") as failure:
            maskwright.evaluate(trained, data)
        assert failure.value.code == "low-disk"


def test_no_room_is_asked_for_checkpoints_that_will_never_be_written(train):
    options = {"steps": 10, "dry_run": True, "set": {"keep_checkpoints": 10**9}}
    assert train(save_every=5, **options).state == "planned"
    with pytest.raises(InputError, match="keep_checkpoints"):
        train(**options)


def test_a_full_disk(start, small_disk):
    start("--steps", 50, "--set", "model.width=256").fails(2, "low-disk")
    command = start("--steps", 150, "--save-every", 5, before=partial(faults.slow_steps, 0.05))
    wait_for_step(small_disk, 7)
    while command.process.is_alive():
        subprocess.run(f"cat /dev/zero >> {small_disk}/filler", shell=True, capture_output=True)
    command.fails(1, "low-disk")
    (small_disk / "filler").unlink()
    assert "Resuming from step" in start("--steps", 150).ends(0).stderr


def test_a_second_run_is_refused_and_a_killed_one_is_dead(start, run):
    first = start("--steps", 10_000, before=partial(faults.slow_steps, 0.05))
    wait_for_step(run, 25)
    assert str(first.process.pid) in start("--steps", 10_000).fails(2, "already-running").stderr
    assert maskwright.status(run).state == "running"
    first.signal(signal.SIGKILL)
    first.ends(-9)
    status = Command("status", run, "--json").ends(0).json
    assert (status["state"], status["findings"][0]["code"]) == ("dead", "killed")
    assert re.search(r"step \d+, while training.* MB of memory, of a limit of", status["findings"][0]["message"])
