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
from maskwright.telemetry import heartbeats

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
def test_a_job_matches_one_process(name, spawn, corpus, run, train, tmp_path, request):
    launcher = LAUNCHERS.get(name, [])
    need(*launcher[:1])
    env = request.getfixturevalue("slurm") if "srun" in name else {}
    printed = output(
        spawn(*launcher, *pretrain(corpus, run, "--steps", 10), *([] if launcher else [name, 2]), env=env), 0
    )
    train(out=tmp_path / "alone", steps=10)
    assert events(run, "start")[0]["processes"] == 2
    assert losses(run) == pytest.approx(losses(tmp_path / "alone"), abs=1e-4)
    assert [printed.count(line) for line in ("rank  host", "Device: ", "report.html")] == [1, 1, 1], printed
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


def test_the_sbatch_example_continues_after_the_warning_signal_and_after_a_lost_rank(spawn, corpus, run, slurm):
    script = Path(__file__).parents[2] / "examples" / "pretrain.sbatch"
    flags = [*pretrain(corpus, run)[2:], "--steps", 250, "--save-every", 10]
    job = output(spawn("sbatch", "--parsable", "--ntasks=2", script, *flags, env=slurm), 0).strip()
    wait_for_step(run, 5)
    output(spawn("scancel", "--signal=USR1", job, env=slurm), 0)
    wait_until(lambda: events(run, "resume"))
    os.kill(heartbeats.read(run)[1].pid, signal.SIGKILL)
    wait_until((run / "report.html").exists, 240)
    assert events(run, "end")[0]["state"] == "stopped"
    assert [event["processes"] for event in events(run, "start")] == [2, 2, 2]
    assert len(losses(run)) == 250


def test_torchrun_restarts_after_a_lost_rank_and_goes_on_without_a_lost_node(spawn, corpus, run, trained):
    elastic = [BIN / "torchrun", "--nnodes=1:2", "--max-restarts=3", "--local-addr=127.0.0.1"]
    elastic += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:29512", "--rdzv-id=test"]
    quick = "last_call_timeout=5,keep_alive_interval=1"
    command = pretrain(corpus, run, "--save-every", 3)
    first, second = (spawn(*elastic, f"--rdzv-conf=is_host={host},{quick}", "-m", *command) for host in (1, 0))
    wait_for_step(run, 10)
    psutil.Process(second.pid).children()[0].kill()
    wait_until(lambda: events(run, "resume"))
    for process in (*psutil.Process(second.pid).children(), second):
        process.kill()
    output(first, 0)
    assert [event["processes"] for event in events(run, "start")] == [2, 2, 1]
    assert events(run, "resume")[0]["step"] >= 6
    assert losses(run)[:20] == pytest.approx(losses(trained)[:20], abs=1e-4)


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
    """Each host's name resolves to loopback, and no interface is named."""
    names, set_link = two_nodes

    def start_node(node, *command, **variables):
        inside = ["ip", "netns", "exec", names[node], "env", "-u", "GLOO_SOCKET_IFNAME"]
        return spawn(*inside, *command, env={name: str(value) for name, value in variables.items()})

    torchrun = [BIN / "torchrun", "--nnodes=2", "--master-addr=10.77.0.1", "--master-port=29511"]
    command = pretrain(corpus, run, "--save-every", 3, "--stall-timeout", "10s")
    first, second = (start_node(node, *torchrun, f"--node-rank={node}", "-m", *command) for node in (0, 1))
    wait_for_step(run, 10)
    set_link("down")
    assert "the network" in output(first, 1)
    wait_until(lambda: not psutil.Process(second.pid).children())
    second.kill()
    assert maskwright.status(run).state == "failed"
    set_link("up")
    # As srun starts them: with no address for rank 0.
    step = {"SLURM_STEP_NUM_TASKS": 2, "SLURM_LOCALID": 0, "SLURM_STEP_TASKS_PER_NODE": "1(x2)"}
    for node in [
        start_node(node, *pretrain(corpus, run), SLURM_PROCID=node, SLURM_NODEID=node, **step) for node in (0, 1)
    ]:
        output(node, 0)
    assert losses(run)[:15] == pytest.approx(losses(trained)[:15], abs=1e-4)
    assert maskwright.status(run).health == "healthy"
