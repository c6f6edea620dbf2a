"""Made-up text, and the real command line in real processes."""

import json
import multiprocessing
import os
import random
import sys
import tempfile
import time
from pathlib import Path

import pytest

from maskwright.reporting import charts

# A model and a batch so small that a step takes milliseconds.
MICRO = {"model.layers": 1, "model.width": 32, "model.heads": 2}
SHAPE = {"seq_len": 32, "batch_size": 8}
FLAGS = [
    "--seq-len",
    32,
    "--batch-size",
    8,
    *(word for key, value in MICRO.items() for word in ("--set", f"{key}={value}")),
]

_FACTS = [
    ("baker", "kneads", "dough", "kitchen"),
    ("sailor", "mends", "nets", "harbour"),
    ("doctor", "reads", "charts", "ward"),
    ("farmer", "sows", "barley", "field"),
    ("painter", "mixes", "colours", "studio"),
    ("miner", "digs", "coal", "shaft"),
    ("teacher", "marks", "essays", "school"),
    ("pilot", "checks", "gauges", "cockpit"),
    ("judge", "hears", "cases", "court"),
]
_MOODS = ["old", "young", "tired", "happy", "quiet", "clever", "tall", "patient"]
_TIMES = ["today", "at night", "every morning", "on Sundays", "in winter", "again"]


def sentence(draw):
    who, does, what, where = draw.choice(_FACTS)
    return (
        f"The {draw.choice(_MOODS)} {who} {does} {draw.randrange(2, 60)} {what} in the {where} {draw.choice(_TIMES)}."
    )


def documents(count, seed=0):
    draw = random.Random(seed)
    return [[sentence(draw) for _ in range(draw.randrange(3, 9))] for _ in range(count)]


def as_text(docs):
    return "\n\n".join(map("\n".join, docs)) + "\n"


def shared(name):
    folder = os.environ.get("MASKWRIGHT_TEST_DATA")
    if not folder or not Path(folder, name).exists():
        pytest.skip("needs the public data files: set MASKWRIGHT_TEST_DATA")
    return Path(folder, name).resolve()


def events(run, kind=None):
    path = run / "events.jsonl"
    found = [json.loads(line) for line in path.read_text().split("\n")[:-1]] if path.exists() else []
    return [event for event in found if kind in (None, event["event"])]


def losses(run):
    """By step; a step that was redone counts once."""
    return list({event["step"]: event["loss"] for event in events(run, "step")}.values())


def codes(run):
    """Of the warnings and errors, but for the slowdown that other tests may cause."""
    return {event["code"] for event in events(run, "finding") if event["severity"] != "info"} - {"slowdown"}


def weights(run):
    return (run / "model" / "model.safetensors").read_bytes()


def wandb_records(path):
    """Read a run's file: after a header, records that each have a checksum, a length and a type, in 32 KB blocks."""
    from wandb.proto import wandb_internal_pb2

    content = path.read_bytes()
    at, record = 7, b""
    while at + 7 <= len(content):
        if -at % 32768 < 7:
            at += -at % 32768
        length, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        record += content[at + 7 : at + 7 + length]
        at += 7 + length
        if kind in (1, 4):
            yield wandb_internal_pb2.Record.FromString(record)
            record = b""


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.005)


def wait_for_step(run, step):
    wait_until(lambda: any(event["step"] >= step for event in events(run, "step")))


# Each command is forked from a server that has done the slow imports.
_PROCESSES = multiprocessing.get_context("forkserver")
_PROCESSES.set_forkserver_preload(
    [
        "pytest",
        "maskwright.cli",
        "maskwright.run.train",
        "maskwright.reporting.report",
        "transformers.models.modernbert.modeling_modernbert",
        "transformers.models.auto.tokenization_auto",
    ]
)
STARTED = []


def blank_chart(_figure):
    return "<svg></svg>"


def _main(arguments, environment, before, outputs, renders):
    from maskwright.cli import main

    if not renders:
        charts._as_svg = blank_chart
    for descriptor, path in zip((1, 2), outputs, strict=True):
        os.dup2(os.open(path, os.O_WRONLY), descriptor)
    os.environ.update(environment)
    sys.argv = ["maskwright", *arguments]
    if before:
        before()
    main()


class Command:
    """`maskwright ARGUMENTS` in a process of its own. `before` runs there first, to plant a fault."""

    def __init__(self, *arguments, env=None, before=None):
        self._files = [tempfile.NamedTemporaryFile() for _ in range(2)]  # noqa: SIM115
        outputs = [file.name for file in self._files]
        environment = {name: str(value) for name, value in (env or {}).items()}
        self.process = _PROCESSES.Process(
            target=_main,
            args=(list(map(str, arguments)), environment, before, outputs, charts._as_svg is not blank_chart),
        )
        self.process.start()
        STARTED.append(self.process)

    @property
    def stdout(self):
        return Path(self._files[0].name).read_text()

    @property
    def stderr(self):
        return Path(self._files[1].name).read_text()

    @property
    def json(self):
        return json.loads(self.stdout)

    def signal(self, number):
        os.kill(self.process.pid, number)

    def ends(self, status=0):
        self.process.join(180)
        assert self.process.exitcode == status, self.stderr
        assert "Traceback" not in self.stderr, self.stderr
        return self

    def fails(self, status, code):
        assert f"error [{code}]" in self.ends(status).stderr, self.stderr
        return self


def horovod(rank, size):
    return {"HOROVOD_RANK": rank, "HOROVOD_SIZE": size, "HOROVOD_LOCAL_RANK": rank, "HOROVOD_LOCAL_SIZE": size}


def all_end(ranks, status):
    """Returns the first."""
    for rank in ranks:
        rank.ends(status)
    return ranks[0]


private_network = pytest.mark.skipif(
    "MASKWRIGHT_PRIVATE_NETWORK" not in os.environ, reason="multi-process jobs run only under tests/private-network"
)
