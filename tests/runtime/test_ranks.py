"""Jobs of several ranks, each started here with a launcher's variables: the mathematics, mistakes and faults."""

import os
import signal
from functools import partial

import faults
import published
import pytest
from helpers import (
    Command,
    all_end,
    as_text,
    codes,
    documents,
    events,
    horovod,
    losses,
    private_network,
    wait_for_step,
    weights,
)

import maskwright
from maskwright import InputError
from maskwright.data.corpus import store
from maskwright.runtime import launchers

pytestmark = private_network


@pytest.mark.parametrize(("recipe", "batch"), [("modern", 8), ("albert", 2)])
def test_three_ranks_that_do_not_divide_the_batch_match_one(job, train, run, tmp_path, recipe, batch):
    train(out=tmp_path / "alone", recipe=recipe, batch_size=batch, steps=8)
    ranks = job(3, "--recipe", recipe, "--batch-size", batch, "--steps", 8, "--set", "micro_batch=2")
    all_end(ranks, 0)
    assert losses(run) == pytest.approx(losses(tmp_path / "alone"), abs=1e-4)
    assert events(run, "eval")[0]["loss"] == pytest.approx(events(tmp_path / "alone", "eval")[0]["loss"], abs=1e-4)
    assert [rank.stdout + rank.stderr for rank in ranks[1:]] == ["", ""]


def test_ranks_that_share_long_texts_windows_match_one(trained, run, tmp_path):
    rows = [f"{' '.join(lines)}\t{len(lines) % 2}\n" for lines in documents(7)]
    (table := tmp_path / "a.tsv").write_text("".join(["text\tlabel\n", *rows]))
    # Some batches have one text, and so nothing for the second rank.
    options = {"seq_len": 24, "batch_size": 2, "steps": 4, "lr": 0.01, "model.dropout": 0}
    maskwright.finetune(trained, table, table, tmp_path / "alone", set=options)
    flags = [word for key, value in options.items() for word in ("--set", f"{key}={value}")]
    flags = ["finetune", trained, "--train", table, "--valid", table, "--out", run, *flags]
    all_end([Command(*flags, env=horovod(rank, 2)) for rank in range(2)], 0)
    assert losses(run) == pytest.approx(losses(tmp_path / "alone"), abs=1e-4)


def test_one_ranks_signal_stops_all_and_another_count_resumes(job, start, run, trained):
    all_end(job(2, "--steps", 150, before={1: partial(faults.signal_at, 5, signal.SIGUSR1)}), 75)
    start("--steps", 150).ends(0)
    assert events(run, "resume")[0]["step"] == 5
    assert losses(run)[:12] == pytest.approx(losses(trained)[:12], abs=1e-4)


def test_skips_rollbacks_and_smaller_micro_batches_are_agreed(job, run):
    before = {0: partial(faults.out_of_memory_from, 3, 2), 1: partial(faults.wreck_weights_at, 8, float("nan"), 1)}
    all_end(job(2, "--steps", 20, "--save-every", 5, before=before), 0)
    assert codes(run) == {"out-of-memory", "non-finite"}


def test_one_rank_can_redo_a_step_of_a_stock_model_that_has_buffers(corpus, run, tmp_path):
    flags = ["pretrain", corpus, "--from", published.save(tmp_path / "mpnet", "mpnet", corpus), "--out", run]
    flags += ["--seq-len", 32, "--batch-size", 8, "--steps", 4, "--stall-timeout", "30s"]
    before = [None, partial(faults.out_of_memory_from, 3, 2)]
    all_end([Command(*flags, env=horovod(rank, 2), before=fault) for rank, fault in enumerate(before)], 0)
    assert "out-of-memory" in codes(run)


def test_a_step_exchanges_its_gradients_and_one_small_message(job, run, tmp_path):
    noted = tmp_path / "collectives.txt"
    flags = ["--steps", 12, "--set", "micro_batch=2", "--set", "schedule.shape=polynomial"]
    before = {
        0: partial(faults.note_gradient_memory, tmp_path / "memory.txt"),
        1: partial(faults.note_collectives, noted, 4, 9),
    }
    all_end(job(2, *flags, before=before), 0)
    gradient_bytes = 4 * events(run, "start")[0]["parameters"]
    # Also while they accumulate, gradients lie in DDP's one bucket, and not beside it.
    assert {*map(int, (tmp_path / "memory.txt").read_text().split())} == {gradient_bytes}
    kinds, sizes = zip(*map(str.split, noted.read_text().splitlines()), strict=True)
    assert kinds == ("allreduce", "allgather", "allgather") * 5  # the message's length goes first
    assert [size for size in map(int, sizes) if size > 1024] == [gradient_bytes] * 5


def test_three_ranks_resume_to_the_same_bytes(job, run, tmp_path):
    all_end(job(3, "--steps", 8, before={2: partial(faults.signal_at, 4, signal.SIGTERM)}), 75)
    all_end(job(3, "--steps", 8), 0)
    all_end(job(3, "--steps", 8, "--out", tmp_path / "straight"), 0)
    assert weights(run) == weights(tmp_path / "straight")


def test_ranks_agree_on_a_precision(job, run):
    before = {0: partial(faults.in_precision, "bf16"), 1: partial(faults.in_precision, "fp16")}
    all_end(job(2, "--steps", 8, before=before), 0)
    assert events(run, "start")[0]["precision"] == "fp16"
    # Mixed, the scaled rank's gradient gave norms in the tens of thousands. Steps that overflow have none.
    assert 0 < max(event["grad_norm"] or 0 for event in events(run, "step")) < 100


def test_replicas_that_drift_are_caught(job):
    all_end(job(2, "--steps", 9, before={1: partial(faults.wreck_weights_at, 3, 1.01, 1)}), 1).fails(1, "replica-drift")


def test_a_failed_save_ends_every_rank_with_its_cause(job):
    all_end(job(2, "--steps", 9, before={0: faults.full_disk}), 1).fails(1, "low-disk")


def test_two_ranks_on_one_gpu(job):
    assert (
        "GPU-0"
        in all_end(job(2, "--steps", 2, before=dict.fromkeys((0, 1), faults.same_gpu)), 2)
        .fails(2, "shared-device")
        .stderr
    )


def test_gpus_without_a_rank_are_a_finding(job, run):
    all_end(job(2, "--steps", 1, before=dict.fromkeys((0, 1), faults.eight_gpus)), 0)
    assert codes(run) == {"idle-devices"}


def test_an_absent_rank_is_named(start):
    ranks = [start("--stall-timeout", "7s", env=horovod(rank, 3)) for rank in (0, 1)]
    printed = all_end(ranks, 1).fails(1, "missing-rank").stderr
    assert "joined: ranks 0, 1; missing: rank 2" in printed
    assert "rank 2 had not joined" in printed


def test_an_absent_rank_0_is_named(start):
    assert "no rank 0" in start("--stall-timeout", "2s", env=horovod(1, 2)).fails(1, "missing-rank").stderr


def test_ranks_with_different_settings_are_refused(start):
    ranks = [start("--seed", rank, env=horovod(rank, 2)) for rank in (0, 1)]
    assert "seed is 0 and 1" in all_end(ranks, 2).fails(2, "rank-mismatch").stderr


def test_ranks_with_different_text_are_refused(start, tmp_path):
    ranks = []
    for rank in (0, 1):
        (tmp_path / str(rank)).mkdir()
        (tmp_path / str(rank) / "text.txt").write_text(as_text(documents(50, seed=rank)))
        ranks.append(start(text="text.txt", env=horovod(rank, 2), before=partial(os.chdir, tmp_path / str(rank))))
    all_end(ranks, 2).fails(2, "rank-mismatch")


def test_mpi_ranks_that_each_think_they_are_alone(start, run):
    start(env=horovod(0, 1) | {"OMPI_COMM_WORLD_RANK": 1, "OMPI_COMM_WORLD_SIZE": 4}).fails(2, "launcher-conflict")
    alone = {"PMI_RANK": 0, "PMI_SIZE": 1}
    twins = [start("--steps", 30, env=alone, before=partial(faults.slow_steps, 0.2)) for _ in range(2)]
    for twin in twins:
        twin.process.join(120)
    assert sorted(("launcher-conflict" in twin.stderr, twin.process.exitcode) for twin in twins) == [
        (False, 0),
        (True, 2),
    ]


@pytest.mark.parametrize("offset", [0, 60])
def test_a_dead_rank_is_named_whatever_its_clock(job, run, offset):
    first, second = job(2, "--steps", 10_000, before={1: partial(faults.on_host, "other", offset)})
    wait_for_step(run, 30)
    second.signal(signal.SIGKILL)
    assert f"lost rank 1 (process {second.process.pid}" in first.fails(1, "missing-rank").stderr


@pytest.mark.parametrize("fault", [partial(faults.hang_at, 4), partial(faults.signal_at, 4, signal.SIGSTOP)])
def test_a_frozen_rank_is_named(job, fault):
    first, _ = job(2, "--steps", 10_000, "--stall-timeout", "6s", before={1: fault})
    first.process.join(120)
    assert first.process.exitcode == 1
    assert "rank 1 (process" in first.stderr
    assert "last seen" in first.stderr


def test_a_frozen_rank_0_leaves_a_failed_run(job, run):
    frozen, other = job(
        2, "--steps", 50, "--stall-timeout", "4s", before={0: partial(faults.signal_at, 5, signal.SIGSTOP)}
    )
    other.fails(1, "stalled")
    frozen.signal(signal.SIGKILL)
    frozen.ends(-9)
    status = maskwright.status(run)
    assert (status.state, status.findings[0].code) == ("failed", "stalled")


def test_a_slow_rank_is_named(job, run):
    first = all_end(job(2, "--steps", 15, before={0: faults.quick_usage, 1: partial(faults.slow_forward, 0.35)}), 0)
    assert "warning [slow-rank]: Rank 1" in first.stderr


@pytest.mark.parametrize(("part_bytes", "times_read"), [(6000, 1), (10**9, 3)])
def test_ranks_share_prepare_and_give_one_processs_bytes(tmp_path, part_bytes, times_read):
    (tmp_path / "text").mkdir()
    for number in range(12):
        (tmp_path / "text" / f"{number:02}.txt").write_text(as_text(documents(15, seed=number % 10)))

    def prepare(name, env):
        before = partial(faults.small_parts, part_bytes, tmp_path / f"{name}.read")
        return Command("prepare", tmp_path / "text", "--out", tmp_path / name, "--workers", 1, env=env, before=before)

    all_end([*(prepare("together", horovod(rank, 3)) for rank in range(3)), prepare("alone", {})], 0)
    for name in store.FILES:
        assert (tmp_path / "together" / name).read_bytes() == (tmp_path / "alone" / name).read_bytes()
    assert len((tmp_path / "together.read").read_text().split()) == 12 * times_read


def test_hosts_without_a_shared_disk_train_and_resume(start, text, tmp_path):
    def on_two_hosts(steps):
        ranks = []
        for rank in (0, 1):
            (tmp_path / str(rank)).mkdir(exist_ok=True)
            env = horovod(rank, 2) | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29533}
            flags = ["--out", "run", "--steps", steps, "--tokenizer", "wordpiece"]
            ranks.append(start(*flags, text=text, env=env, before=partial(os.chdir, tmp_path / str(rank))))
        return all_end(ranks, 0)

    assert "run is another folder for rank 1" in on_two_hosts(4).stderr
    on_two_hosts(8)
    assert events(tmp_path / "0" / "run", "resume")
    assert not (tmp_path / "1" / "run" / "checkpoints").exists()


def test_doctor_names_the_odd_one_out(tmp_path):
    odd = partial(faults.all_of, partial(faults.on_host, "odd", 30), faults.other_torch_version)
    ranks = []
    for rank in range(3):
        env = horovod(rank, 3) | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": 29534}
        folder = tmp_path / ("local" if rank == 1 else "shared")
        ranks.append(Command("doctor", "--out", folder, "--json", env=env, before=odd if rank == 1 else None))
    result = all_end(ranks, 0).json
    assert [rank["sees_folder"] for rank in result["ranks"]] == [True, False, True]
    assert "gradients a second" in result["machine"]["all-reduce"]
    assert [finding["code"] for finding in result["findings"]] == ["rank-mismatch", "clock", "unshared-folder"]
    assert all(finding["message"].startswith("On odd (rank 1)") for finding in result["findings"])


def test_what_the_launchers_variables_mean():
    assert launchers.detect({"SLURM_PROCID": "0", "SLURM_NTASKS": "2", "SLURM_LOCALID": "0"}).size == 1
    step = {"SLURM_PROCID": "17", "SLURM_LOCALID": "1", "SLURM_STEP_NUM_TASKS": "20", "SLURM_NODEID": "2"}
    assert launchers.detect(step | {"SLURM_STEP_TASKS_PER_NODE": "8(x2),4"}) == launchers.Launch("srun", 17, 20, 1, 4)
    nodes = {"SLURM_PROCID": "1", "SLURM_STEP_NUM_TASKS": "2", "RANK": "9", "WORLD_SIZE": "16", "GROUP_WORLD_SIZE": "2"}
    launchers.check(None, nodes)
    with pytest.raises(InputError, match="separate models"):
        launchers.check(None, nodes | {"GROUP_WORLD_SIZE": "1"})
