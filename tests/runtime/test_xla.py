"""XLA's CPU plug-in with two devices. `make test-xla` runs this in an environment of its own."""

import importlib.util
import json
import os
import signal
import subprocess
import sys

import pytest
from helpers import FLAGS, events, losses, weights

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("torch_xla") or os.environ.get("PJRT_DEVICE") != "CPU", reason="run by `make test-xla`"
)
# The command line, counting compilations before each step and stopping at one of them.
WATCHED = """
import atexit, json, os, sys
import faults
from torch_xla.debug import metrics
from maskwright.cli import main

counts, stop_at = [], int(sys.argv.pop(1))
faults.before_each_step(lambda *_: counts.append(metrics.metric_data("CompileTime")[0]))
faults.signal_at(stop_at, {signal})
atexit.register(lambda: print(json.dumps(counts)))
main()
""".replace("{signal}", str(int(signal.SIGTERM)))


@pytest.mark.parametrize("recipe", ["modern", "albert"])
def test_xla_matches_the_cpu_resumes_and_stops_compiling(train, corpus, run, tmp_path, recipe):
    def on_xla(stop_at, status):
        arguments = [
            stop_at,
            "pretrain",
            corpus,
            "--out",
            run,
            *FLAGS,
            "--recipe",
            recipe,
            "--steps",
            20,
            "--device",
            "xla",
        ]
        env = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
        done = subprocess.run(
            [sys.executable, "-c", WATCHED, *map(str, arguments)], env=env, capture_output=True, text=True
        )
        assert done.returncode == status, done.stderr
        return json.loads(done.stdout.splitlines()[-1])

    train(out=tmp_path / "cpu", recipe=recipe, steps=20, device="cpu")
    compilations = on_xla(10, 75)  # before the first checkpoint of trained weights, which has graphs of its own
    assert compilations[3] == compilations[-1], compilations
    on_xla(0, 0)
    assert events(run, "start")[0]["device"] == "xla (2 × CPU)"
    assert events(run, "resume")[0]["step"] == 10
    assert losses(run) == pytest.approx(losses(tmp_path / "cpu"), abs=1e-3)
    assert weights(run)
