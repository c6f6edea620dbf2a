"""Real launchers start real jobs, which match one process."""

import os
import shlex
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import psutil
import pytest
from helpers import FLAGS, events, losses, private_network, wait_for_step, wait_until, weights

import maskwright

pytestmark = private_network
BIN = Path(sys.executable).parent
TORCHRUN = [BIN / "torchrun", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", "-m"]
LAUNCHERS = {
    "torchrun": TORCHRUN,
    "srun": ["srun", "--ntasks=2"],
    "srun torchrun": ["srun", "--ntasks=1", *TORCHRUN],
    "Open MPI": shlex.split(
        "mpirun.openmpi --allow-run-as-root --oversubscribe --bind-to none "
        "--mca btl self,vader --mca oob_tcp_if_include lo -n 2"
    ),
    "MPICH": shlex.split("mpiexec.hydra -launcher fork -iface lo -hosts 127.0.0.1 -n 2"),
}


def need(*programs):
    for program in programs:
        if not shutil.which(program, path=f"{os.environ['PATH']}:/usr/sbin"):
            pytest.skip(f"{program} is not installed")


@pytest.fixture(scope="module")
def slurm():
    need("slurmctld", "munged", "srun")
    script, folder = Path(__file__).parents[1] / "slurm-local", tempfile.mkdtemp()
    subprocess.run([script, "up", folder], check=True, capture_output=True)
    yield {"SLURM_CONF": f"{folder}/slurm.conf"}
    subprocess.run([script, "down", folder], check=True)
    shutil.rmtree(folder)


@pytest.fixture
def spawn(tmp_path):
    """Starts a command with its output in `process.log`, and ends what is left of it after the test."""
    started = []

    def call(*command, env=None):
        log = tmp_path / f"output-{len(started)}.txt"
        environment = os.environ | {"PATH": f"{BIN}:{os.environ['PATH']}:/usr/sbin"} | (env or {})
        del environment["TORCH_CPP_LOG_LEVEL"]
        with log.open("w") as file:
            started.append(
                subprocess.Popen(list(map(str, command)), env=environment, stdout=file, stderr=file, cwd=tmp_path)
            )
        started[-1].log = log
        return started[-1]

    yield call
    for process in (process for process in started if process.poll() is None):
        for member in [*psutil.Process(process.pid).children(recursive=True), process]:
            member.kill()


def output(process, *statuses):
    assert process.wait(240) in statuses, process.log.read_text()
    return process.log.read_text()


def pretrain(corpus, run, *flags):
    return ["maskwright", "pretrain", corpus, "--out", run, *FLAGS, "--steps", 150, *flags]


@pytest.mark.parametrize("name", ["--processes", *LAUNCHERS])
def test_a_job_matches_one_process(name, spawn, corpus, run, trained, request):
    launcher = LAUNCHERS.get(name, [])
    need(*launcher[:1])
    env = request.getfixturevalue("slurm") if "srun" in name else {}
    printed = output(spawn(*launcher, *pretrain(corpus, run), *([] if launcher else [name, 2]), env=env), 0)
    assert events(run, "start")[0]["processes"] == 2
    assert losses(run)[:10] == pytest.approx(losses(trained)[:10], abs=1e-4)
    assert [printed.count(line) for line in ("rank  host", "Device: ", "Healthy.")] == [1, 1, 1], printed
    assert "warning" not in printed.lower()


def test_one_torchrun_can_hold_two_jobs_in_turn(spawn, trained, run, tmp_path):
    (tmp_path / "a.tsv").write_text("text\tlabel\n" + "the old baker\tyes\nthe tired pilot\tno\n" * 9)
    flags = ["--train", "a.tsv", "--valid", "a.tsv", "--out", run, "--steps", 2, "--compare-random"]
    output(spawn(*TORCHRUN, "maskwright", "finetune", trained, *flags), 0)
    assert weights(run / "random-weights")


def test_several_tasks_that_each_start_a_job_are_refused(spawn, corpus, run, slurm):
    printed = output(spawn("srun", "--ntasks=2", *TORCHRUN, *pretrain(corpus, run), env=slurm), 1)
    assert "launcher-conflict" in printed
    assert "srun --ntasks=1 torchrun" in printed
    assert not run.exists()


def test_the_sbatch_example_saves_on_the_warning_signal_and_continues_when_requeued(
    spawn, corpus, run, slurm, tmp_path
):
    script = Path(__file__).parents[2] / "examples" / "pretrain.sbatch"
    submitted = spawn(
        "sbatch", "--parsable", "--ntasks=2", script, *pretrain(corpus, run)[2:], "--steps", 250, env=slurm
    )
    job = output(submitted, 0).strip()
    wait_for_step(run, 5)
    output(spawn("scancel", "--signal=USR1", job, env=slurm), 0)
    wait_until((run / "report.html").exists, 240)
    assert [event["state"] for event in events(run, "end")] == ["stopped", "finished"]
    assert [event["step"] for event in events(run, "step")] == list(range(1, 251))


def test_a_torchrun_restart_continues(spawn, corpus, run):
    job = spawn(*TORCHRUN[:-1], "--max-restarts=1", "-m", *pretrain(corpus, run, "--save-every", 3))
    wait_for_step(run, 10)
    ranks = {child.environ()["RANK"]: child for child in psutil.Process(job.pid).children()}
    ranks["1"].send_signal(signal.SIGKILL)
    assert "The job lost rank 1" in output(job, 0)
    assert events(run, "resume")[0]["step"] >= 6
    assert weights(run)


def test_a_signal_to_the_parent_saves_every_local_process(spawn, corpus, run):
    job = spawn(*pretrain(corpus, run, "--processes", 2, "--steps", 10_000))
    wait_for_step(run, 3)
    job.send_signal(signal.SIGTERM)
    assert output(job, 75).count("Stopped by") == 1
    assert maskwright.status(run).state == "stopped"


@pytest.fixture
def two_nodes():
    need("ip")
    names = [f"maskwright-{os.getpid()}-{node}" for node in (0, 1)]

    def ip(line):
        return subprocess.run(
            ["ip", *line.split()], capture_output=True, env={"PATH": "/usr/sbin:/sbin:/usr/bin"}
        ).returncode

    try:
        if any(ip(f"netns add {name}") for name in names) or ip(
            f"link add wire netns {names[0]} type veth peer wire netns {names[1]}"
        ):
            pytest.skip("cannot create network namespaces here")
        for node, name in enumerate(names):
            for line in (f"addr add 10.77.0.{node + 1}/24 dev wire", "link set wire up", "link set lo up"):
                assert not ip(f"-n {name} {line}")
        yield names, lambda state: ip(f"-n {names[1]} link set wire {state}")
    finally:
        for name in names:
            ip(f"netns del {name}")


def test_two_nodes_train_together_and_a_cut_link_is_named(spawn, two_nodes, corpus, run, trained):
    names, set_link = two_nodes

    def start_nodes(*flags):
        torchrun = [BIN / "torchrun", "--nnodes=2", "--master-addr=10.77.0.1", "--master-port=29511"]
        return [
            spawn(
                "ip",
                "netns",
                "exec",
                name,
                *torchrun,
                f"--node-rank={node}",
                "-m",
                *pretrain(corpus, run, *flags),
                env={"GLOO_SOCKET_IFNAME": "wire"},
            )
            for node, name in enumerate(names)
        ]

    first, second = start_nodes("--save-every", 3, "--stall-timeout", "12s")
    wait_for_step(run, 10)
    set_link("down")
    assert "the network" in output(first, 1)
    wait_until(lambda: not psutil.Process(second.pid).children())
    second.kill()
    assert maskwright.status(run).state == "failed"
    set_link("up")
    for node in start_nodes():
        output(node, 0)
    assert losses(run)[:15] == pytest.approx(losses(trained)[:15], abs=1e-4)
    assert maskwright.status(run).health == "healthy"
