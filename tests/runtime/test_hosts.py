"""What differs between real hosts: file systems, containers, libraries' errors and operating systems."""

import errno
import os
import signal
import sys
from functools import partial
from pathlib import Path

import faults
import loky
import pytest
from helpers import codes, events, wait_for_step

from maskwright import InputError, MaskwrightError
from maskwright.data.corpus import build, store
from maskwright.errors import is_out_of_memory
from maskwright.run import launch
from maskwright.runtime import gpus, host
from maskwright.runtime.context import RankContext
from maskwright.runtime.launchers import Launch
from maskwright.runtime.process_group import ConnectionLost, ProcessGroup
from maskwright.runtime.signals import StopFlag
from maskwright.storage import output_folder
from maskwright.telemetry.log import Log


def test_without_flock_a_live_job_is_respected_and_a_killed_one_resumes_elsewhere(start, run):
    def on(name, error, *more):
        return partial(faults.all_of, partial(faults.on_host, name), partial(faults.without_flock, error), *more)

    first = start("--steps", 500, before=on("node1", errno.ENOSYS, partial(faults.hang_at, 3)))
    wait_for_step(run, 1)
    assert "on node1" in start("--steps", 500, before=on("node2", errno.ENOLCK)).fails(2, "already-running").stderr
    first.signal(signal.SIGKILL)
    first.ends(-9)
    start("--steps", 500, before=on("node2", errno.ENOSYS, partial(faults.signal_at, 5, signal.SIGTERM))).ends(75)
    assert events(run, "resume")
    assert not codes(run)


def test_a_hung_mount_is_named(start):
    stalled = start("--steps", 50, "--stall-timeout", "2s", before=partial(faults.hung_mount_at, 3))
    assert "does not answer" in stalled.fails(1, "stalled").stderr


def test_a_rank_waits_until_it_sees_the_corpus(corpus, tmp_path, monkeypatch):
    late = tmp_path / "corpus"
    monkeypatch.setattr(build.time, "sleep", lambda _: late.symlink_to(corpus))
    rank = RankContext(ProcessGroup(Launch("srun", 1, 2)), Log(), StopFlag())
    assert build._open_when_visible(late, rank).index == store.open_corpus(corpus).index


@pytest.mark.parametrize(
    ("quota", "affinity", "variables", "expected"),
    [
        (16, 192, {}, 2),
        (4, 192, {}, 1),
        (192, 192, {}, 24),
        (192, 192, {"SLURM_CPUS_ON_NODE": "32"}, 4),
        (192, 16, {}, 16),
        (192, 16, {"RANK": "0", "WORLD_SIZE": "8"}, 2),
    ],
)
def test_eight_ranks_share_their_jobs_cores(monkeypatch, quota, affinity, variables, expected):
    monkeypatch.setattr(loky, "cpu_count", lambda: min(quota, affinity))
    monkeypatch.setattr(os, "cpu_count", lambda: 192)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(affinity)), raising=False)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert host.cores_per_rank(8) == expected


def test_a_gpu_that_nvidia_smi_lists_is_not_hidden_by_the_container_toolkit(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("NVIDIA_VISIBLE_DEVICES", "void")
    assert gpus.hidden_by(gpus.Gpu("NVIDIA", "NVIDIA L4", driver="580.65")) is None
    assert gpus.hidden_by(gpus.Gpu("NVIDIA", "NVIDIA GPU at 0000:01:00.0"))


def test_nccls_own_fault_is_quoted_and_a_lost_peer_is_not_one():
    def fail(message):
        with ProcessGroup(Launch("srun", 1, 2)).collective():
            raise RuntimeError(f"NCCL error in: NCCLUtils.cpp:77, NCCL version 2.27.5\n{message}")

    with pytest.raises(MaskwrightError, match=r"rank 1.*/dev/shm/nccl-x.*--shm-size"):
        fail("ncclSystemError: System call failed.\nLast error:\nError while creating /dev/shm/nccl-x")
    with pytest.raises(ConnectionLost):
        fail("ncclRemoteError: A call failed possibly due to a network error or a remote process exiting prematurely.")


@pytest.mark.parametrize("result", ["UR_RESULT_ERROR_OUT_OF_DEVICE_MEMORY", "UR_RESULT_ERROR_OUT_OF_RESOURCES"])
def test_intels_out_of_memory_errors(result):
    assert is_out_of_memory(RuntimeError(f"Native API failed. Native API returns: 39 ({result})"))


def test_windows_gets_one_process(monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert launch._wanted_processes(None, Launch()) == 1
    with pytest.raises(InputError, match="Windows"):
        launch._wanted_processes(2, Launch())


def test_the_lock_is_deleted_after_its_release_on_windows(tmp_path, monkeypatch):
    unlink = Path.unlink

    def as_windows_does(path, **options):
        if any(os.path.realpath(link) == str(path) for link in Path("/proc/self/fd").iterdir()):
            raise PermissionError(errno.EACCES, "used by another process")
        unlink(path, **options)

    monkeypatch.setattr(Path, "unlink", as_windows_does)
    monkeypatch.setattr(output_folder, "_CAN_DELETE_OPEN_FILES", False)
    with pytest.raises(InputError, match="the real cause"), output_folder.OutputFolder(tmp_path, "run").locked():
        raise InputError("bad-input", "the real cause", "")
    assert not list(tmp_path.iterdir())
