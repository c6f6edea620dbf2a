"""Inputs and outputs in a bucket, on a real S3-compatible server."""

import contextlib
import itertools
import json
import shutil
import signal
import sys
import threading
import uuid
from functools import partial
from pathlib import Path

import faults
import local_s3
import published
import pytest
import transformers
from helpers import FLAGS, Command, as_text, documents, losses, private_network, wait_until, weights

import maskwright
from maskwright import InputError
from maskwright.storage.buckets import remote
from maskwright.storage.buckets.mirror import Mirror, snapshot
from maskwright.telemetry.log import Log

pytestmark = private_network


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if not (program := shutil.which("minio")):
        pytest.skip("minio is not installed")
    with local_s3.serving(program, tmp_path_factory.mktemp("minio")) as started:
        yield started


@pytest.fixture
def s3(server):
    return server[1]


@pytest.fixture
def relay(server):
    relay = local_s3.Relay(server[0])
    yield relay
    relay.close()


@pytest.fixture
def place():
    return f"s3://bucket/{uuid.uuid4().hex}"


@pytest.fixture
def machine(relay, tmp_path):
    """Runs a command with the cache of this name."""
    return lambda name, *arguments, **how: Command(
        *arguments, env=local_s3.variables(relay.port) | {"MASKWRIGHT_CACHE": tmp_path / name}, **how
    )


@pytest.fixture
def pretrain(machine, corpus, place):
    return lambda name, *flags, **how: machine(
        name, "pretrain", corpus, "--out", f"{place}/run", *FLAGS, "--steps", 150, "--save-every", 10, *flags, **how
    )


def downloaded(s3, place, tmp_path):
    s3.get(f"{place}/run/", f"{tmp_path}/copy/", recursive=True)
    return tmp_path / "copy"


def test_killed_during_an_upload_it_resumes_on_a_fresh_machine(pretrain, relay, s3, place, trained, tmp_path):
    reached = threading.Event()

    def hold_step_20(piece):
        if piece.startswith(b"PUT") and b"step-00000020/optimizer" in piece:
            reached.set()
            return True
        return False

    def committed():
        with contextlib.suppress(FileNotFoundError):
            manifests = s3.cat(f"{place}/run/.maskwright-bucket.*", on_error="omit")
            return {name for content in manifests.values() for name in json.loads(content)["files"]}
        return set()

    first = pretrain("first", before=partial(faults.hang_at, 12))
    wait_until(lambda: "checkpoints/step-00000010/state.json" in committed())
    first.signal(signal.SIGKILL)
    relay.on_upload = hold_step_20
    second = pretrain("second", before=partial(faults.hang_at, 22))
    wait_until(lambda: reached.is_set() and s3.exists(f"{place}/run/checkpoints/step-00000020/model.safetensors"))
    second.signal(signal.SIGKILL)
    second.ends(-9)
    assert not s3.exists(f"{place}/run/checkpoints/step-00000020/state.json")

    shutil.rmtree(tmp_path / "second")
    requests = itertools.count()
    relay.on_upload = lambda piece: piece.startswith((b"PUT", b"GET")) and next(requests) % 25 == 5
    last = pretrain("second", "--json").ends(0)
    assert (last.json["model"], last.json["findings"]) == (f"{place}/run/model", [])
    copy = downloaded(s3, place, tmp_path)
    assert losses(copy) == losses(trained)
    assert weights(copy) == weights(trained)
    # The one before the decay, and the last two.
    assert sorted(int(path.name[5:]) for path in (copy / "checkpoints").iterdir()) == [76, 140, 150]


def test_from_text_in_a_bucket_to_a_fine_tuned_model_there(machine, s3, place, table, tmp_path):
    for name, seed in (("a.txt", 1), ("more/b.txt", 2)):
        s3.pipe(f"{place}/text/{name}", as_text(documents(50, seed)).encode())
    s3.pipe(f"{place}/sources.yaml", b"sources: [{path: text/a.txt}, {path: 'text/m*/*.txt'}]")
    s3.put_file(table, f"{place}/table.tsv")

    def run(name, *arguments):
        return machine(name, *arguments, "--json").ends(0).json

    prepared = run("a", "prepare", f"{place}/text", "--out", f"{place}/corpus")
    assert (prepared["documents"], prepared["out"]) == (100, f"{place}/corpus")
    assert run("b", "prepare", f"{place}/sources.yaml", "--out", tmp_path / "listed")["tokens"] == prepared["tokens"]
    machine("a", "pretrain", f"{place}/text", "--out", f"{place}/corpus").fails(2, "output-exists")
    s3.rm(f"{place}/text/a.txt")
    assert run("a", "prepare", f"{place}/text", "--out", tmp_path / "fewer")["documents"] == 50

    run("b", "pretrain", f"{place}/corpus", "--out", f"{place}/run", *FLAGS, "--steps", 4)
    s3.pipe(f"{place}/run/model/README.md", b"My card")
    s3.pipe(f"{place}/run/checkpoints/notes.txt", b"Mine")
    assert run("c", "pretrain", "--out", f"{place}/run", "--steps", 8)["step"] == 8
    assert s3.cat(f"{place}/run/model/README.md") == b"My card"
    assert s3.cat(f"{place}/run/checkpoints/notes.txt") == b"Mine"
    assert run("d", "status", f"{place}/run")["state"] == "finished"
    assert run("d", "export", f"{place}/run", "--out", tmp_path / "export")["step"] == 8
    run("d", "finetune", f"{place}/run", "--train", f"{place}/table.tsv", "--out", f"{place}/tuned", "--steps", 2)
    assert s3.exists(f"{place}/tuned/model/model.safetensors")


def test_a_refused_command_changes_nothing_there(pretrain, machine, s3, place):
    pretrain("a", "--set", "model.vocab_size=50").fails(2, "tokenizer-mismatch")
    assert not s3.find(place)
    s3.pipe(f"{place}/run/model/weights.bin", b"Mine")
    assert f"{place}/run/model/weights.bin" in pretrain("a").fails(2, "output-exists").stderr
    assert len(s3.find(place)) == 1
    machine("a", "prepare", f"{place}/absent.txt", "--out", f"{place}/corpus").fails(2, "missing-input")
    pretrain("a", "--out", "s3://no-such-bucket/run").fails(2, "bucket")


def test_work_that_could_not_be_uploaded_is_uploaded_by_the_next_command(pretrain, s3, place, trained, tmp_path):
    pretrain("first", before=partial(faults.signal_at, 5, signal.SIGTERM)).ends(75)
    assert "All is saved in" in pretrain("second", before=faults.failing_uploads).fails(1, "bucket").stderr
    assert "already finished" in pretrain("second").ends(0).stderr
    assert weights(downloaded(s3, place, tmp_path)) == weights(trained)


def test_a_job_that_has_been_replaced_stops(pretrain, s3, place):
    first = pretrain("first", "--steps", 10_000, before=partial(faults.slow_steps, 0.05))

    def newest_step():
        return max((int(name.split("/")[-2][5:]) for name in s3.find(place) if name.endswith("state.json")), default=0)

    wait_until(newest_step)
    first.signal(signal.SIGSTOP)
    frozen_at = newest_step()
    second = pretrain("second", "--steps", 10_000, before=partial(faults.slow_steps, 0.05))
    wait_until(lambda: newest_step() > frozen_at + 30)
    first.signal(signal.SIGCONT)
    first.fails(2, "already-running")
    second.signal(signal.SIGTERM)
    second.ends(75)


def test_a_job_that_another_overtakes_leaves_its_run_whole(pretrain, s3, place, trained, tmp_path):
    gate = tmp_path / "gate"
    slow = pretrain("slow", "--seed", 1, before=partial(faults.hold_planning, gate))
    wait_until(gate.exists)
    pretrain("quick").ends(0)
    stored = remote_versions(s3, place)
    gate.unlink()
    slow.fails(2, "already-running")
    # Neither does a command that is refused take the folder.
    pretrain("third", "--seed", 2).ends(2)
    assert remote_versions(s3, place) == stored
    assert weights(downloaded(s3, place, tmp_path)) == weights(trained)


def remote_versions(s3, place):
    return {name: details["ETag"] for name, details in s3.find(place, detail=True).items()}


class Interrupted:
    """A bucket's client that calls `interrupt` just before its write of this number."""

    def __init__(self, client, number, interrupt):
        self.client = client
        self.number = number
        self.interrupt = interrupt
        self.writes = itertools.count()

    def __getattr__(self, name):
        if name in ("pipe_file", "put_file", "rm_file") and next(self.writes) == self.number:
            self.interrupt()
        return getattr(self.client, name)


@pytest.fixture
def job(s3, place, tmp_path, monkeypatch):
    """Starts a job that has the cache of this name."""
    monkeypatch.setattr(remote, "filesystem", lambda address: s3)

    def start(name):
        (tmp_path / name).mkdir(exist_ok=True)
        mirror = Mirror(place, tmp_path / name, ["events.jsonl", "checkpoints"])
        mirror.pull(lambda size: None, Log())
        return mirror

    return start


def save(mirror, step):
    shutil.rmtree(mirror.folder / "checkpoints", ignore_errors=True)
    (mirror.folder / f"checkpoints/{step}").mkdir(parents=True)
    for name in ("events.jsonl", f"checkpoints/{step}/state.json"):
        (mirror.folder / name).write_text(f"{mirror.folder.name} {'.' * step}")
    mirror.push()


def contents(folder):
    return {path.relative_to(folder).as_posix(): path.read_text() for path in folder.rglob("*.json*")}


# An upload writes three manifests and deletes three, and writes two files and deletes one.
@pytest.mark.parametrize("write", range(9))
def test_a_takeover_holds_at_any_point_of_an_upload(write, job, s3):
    old = job("old")
    save(old, 1)
    successors = []
    old._store = Interrupted(s3, write, lambda: successors.append(job("new")) or save(successors[0], 4))
    with pytest.raises(InputError, match="Another job"):
        save(old, 2)
        save(old, 3)
    save(successors[0], 5)
    resumed = job("resumed")
    assert contents(resumed.folder) == {"events.jsonl": "new .....", "checkpoints/5/state.json": "new ....."}
    save(resumed, 6)


@pytest.mark.parametrize("write", range(7))
def test_of_two_jobs_that_start_alike_only_one_can_commit(write, job, s3):
    save(job("earlier"), 1)
    one, other = job("one"), job("other")
    refused = []

    def attempt(mirror):
        try:
            save(mirror, 2)
        except InputError:
            refused.append(mirror)

    one._store = Interrupted(s3, write, lambda: attempt(other))
    attempt(one)
    assert refused == [other if write else one]
    assert set(contents(job("resumed").folder).values()) == {"one .." if write else "other .."}


def test_work_that_never_reached_the_bucket_is_set_aside(job, tmp_path):
    loser = job("loser")
    save(job("winner"), 1)
    with pytest.raises(InputError):
        save(loser, 2)
    own = contents(loser.folder)
    assert contents(job("loser").folder) == contents(tmp_path / "winner")
    (aside,) = tmp_path.glob("loser-*")
    assert contents(aside) == own
    save(job("loser"), 3)
    assert contents(job("winner").folder) == contents(loser.folder)
    assert not list(tmp_path.glob("winner-*"))


def test_a_cache_is_set_aside_if_the_bucket_has_lost_its_work(job, s3, place, tmp_path):
    save(job("only"), 1)
    own = contents(tmp_path / "only")
    s3.rm(place, recursive=True)
    assert not contents(job("only").folder)
    assert [contents(aside) for aside in tmp_path.glob("only-*")] == [own]


@pytest.mark.parametrize(
    "harm", [Path.unlink, lambda path: path.write_text("cut"), lambda path: shutil.rmtree(path.parent)]
)
def test_a_harmed_cache_is_mended_from_the_bucket(harm, job):
    mirror = job("only")
    save(mirror, 1)
    shutil.copytree(mirror.folder / "checkpoints/1", mirror.folder / "checkpoints/2")
    (mirror.folder / "checkpoints/2/weights.json").write_text("whole")
    mirror.push()
    own = contents(mirror.folder)
    harm(mirror.folder / "checkpoints/2/weights.json")
    assert contents(job("only").folder) == own


def test_a_folder_whose_manifest_has_no_number_is_resumed(job, s3, place):
    s3.pipe({f"{place}/checkpoints/1/state.json": b"old", f"{place}/.maskwright-owner": b"w"})
    entries = {"checkpoints/1/state.json": [3, 10**18, s3.info(f"{place}/checkpoints/1/state.json")["ETag"]]}
    manifest = {"maskwright_bucket": 1, "writer": "w", "files": entries, "pending": []}
    s3.pipe(f"{place}/.maskwright-bucket", json.dumps(manifest).encode())
    mirror = job("new")
    assert contents(mirror.folder) == {"checkpoints/1/state.json": "old"}
    save(mirror, 2)
    assert contents(job("next").folder) == contents(mirror.folder)


def test_a_log_does_not_grow_while_it_is_uploaded(tmp_path):
    (tmp_path / "events.jsonl").write_text("one\n")
    with snapshot(tmp_path, ["events.jsonl"]) as (copies, _), (tmp_path / "events.jsonl").open("a") as log:
        print("two", file=log, flush=True)
        assert (copies / "events.jsonl").read_text() == "one\n"


def test_a_missing_extra_gives_its_install_command(text, monkeypatch):
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    with pytest.raises(InputError, match='pip install "gcsfs>='):
        maskwright.prepare(text, "gs://bucket/corpus")


def test_a_student_resumes_on_another_machine_without_running_its_teacher_again(machine, place, corpus, tmp_path):
    teacher = published.save(tmp_path / "teacher", "bert", corpus, transformers.AutoModelForSequenceClassification)
    (texts := tmp_path / "texts.txt").write_text(as_text(documents(20)))
    command = ["distill", teacher, "--train", texts, "--out", place, "--steps", 6]
    stopped = machine("first", *command, before=partial(faults.signal_at, 3, signal.SIGTERM)).ends(75)
    resumed = machine("second", *command, before=faults.without_extras).ends(0)
    assert "Running the teacher" in stopped.stderr and "Running the teacher" not in resumed.stderr
    assert "Resuming from step 3" in resumed.stderr
