"""XLA's CPU plug-in with two devices. `make test-xla` runs this in an environment of its own."""

import importlib.util
import json
import os
import subprocess
import sys

import pytest
from helpers import FLAGS, events, losses, private_network, weights

import maskwright

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("torch_xla") or os.environ.get("PJRT_DEVICE") != "CPU", reason="run by `make test-xla`"
)
# The command line, counting compilations before each step and stopping at one of them.
WATCHED = """
import atexit, json, os, signal, sys
import faults
import torch_xla.runtime
from torch_xla.debug import metrics
from maskwright.cli import main

counts, stop_at = [], int(sys.argv.pop(1))
faults.before_each_step(lambda *_: counts.append(metrics.metric_data("CompileTime")[0]))
faults.signal_at(stop_at, signal.SIGTERM)
if "HOST_OF_TWO" in os.environ:  # the CPU plug-in takes every process for the only one
    torch_xla.runtime.process_index = lambda: int(os.environ["HOST_OF_TWO"])
    torch_xla.runtime.process_count = lambda: 2
    torch_xla.runtime.get_master_ip = lambda: "127.0.0.1"
programs = lambda: metrics.metric_data("ExecuteReplicatedTime")[0]
atexit.register(lambda: print(json.dumps({"compilations": counts, "programs": programs()})))
main()
"""


@pytest.fixture
def on_xla(corpus, run):
    def start(stop_at, *flags, cwd=None, **variables):
        arguments = [stop_at, "pretrain", corpus, "--out", run, *FLAGS, "--steps", 20, "--device", "xla", *flags]
        env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)} | variables
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen([sys.executable, "-c", WATCHED, *map(str, arguments)], env=env, cwd=cwd, **pipes)

    return start


def counts(process, status):
    stdout, stderr = process.communicate(timeout=600)
    assert process.returncode == status, stderr
    return json.loads(stdout.splitlines()[-1])


@pytest.mark.parametrize(("recipe", "recompute"), [("modern", False), ("albert", True)])
def test_xla_matches_the_cpu_resumes_and_stops_compiling(on_xla, train, run, tmp_path, recipe, recompute):
    flags = ["--recipe", recipe, "--set", f"activation_checkpointing={recompute}"]
    train(out=tmp_path / "cpu", recipe=recipe, steps=20, device="cpu")
    # Before the first checkpoint of trained weights, which has graphs of its own.
    compilations = counts(on_xla(10, *flags), 75)["compilations"]
    assert compilations[3] == compilations[-1], compilations
    counts(on_xla(0, *flags), 0)
    assert events(run, "start")[0]["device"] == "xla (2 × CPU)"
    assert events(run, "resume")[0]["step"] == 10
    assert losses(run) == pytest.approx(losses(tmp_path / "cpu"), abs=1e-3)
    assert weights(run)


@private_network
def test_two_hosts_run_the_same_programs_with_one_writer_and_dropout_follows_the_seed(on_xla, run, tmp_path):
    """They share no disk, and only the second gets the signal."""
    dropout = ["--set", "model.dropout=0.1"]
    for stops, status in (((0, 10), 75), ((0, 0), 0)):
        hosts = []
        for host, stop_at in enumerate(stops):
            (tmp_path / str(host)).mkdir(exist_ok=True)
            hosts.append(on_xla(stop_at, *dropout, "--out", "run", cwd=tmp_path / str(host), HOST_OF_TWO=str(host)))
        first, second = (counts(host, status) for host in hosts)
        assert first == second
    counts(on_xla(0, *dropout), 0)
    assert losses(tmp_path / "0" / "run") == pytest.approx(losses(run), abs=1e-4)
    assert events(tmp_path / "0" / "run", "step")[-1]["tokens"] == events(run, "step")[-1]["tokens"]
    assert not list((tmp_path / "1").iterdir())


def test_the_measured_rate_is_of_all_chips_and_hides_the_trip_to_the_host():
    program = """
import itertools, time
from maskwright import Settings
from maskwright.runtime import device, process_group
opened = device.open_device("xla", Settings(), process_group.ProcessGroup())
time.perf_counter = itertools.count().__next__
print(opened.matmul_rate)
"""
    operations_per_trip = float(subprocess.check_output([sys.executable, "-c", program]))
    assert operations_per_trip == 2 * 16 * (2 * 512**3)


def test_several_processes_on_one_host_are_refused(corpus, run):
    with pytest.raises(maskwright.InputError, match="--processes 2 cannot apply to XLA"):
        maskwright.pretrain(corpus, run, device="xla", processes=2)
