"""A signal stops an export, a push and a comparison."""

import signal
import socket
from functools import partial

import faults
import pytest
from helpers import Command, wait_until, weights

import maskwright


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_export_leaves_the_earlier_one(number, train, trained, run, tmp_path):
    train(steps=2)
    gate, out = tmp_path / "gate", tmp_path / "out" / "model"
    maskwright.export(run, out)
    before = sorted(out.iterdir())
    command = Command("export", trained, "--out", out, "--onnx", before=partial(faults.hold_export, gate))
    wait_until(gate.exists)
    command.signal(number)
    command.ends(75)
    assert (sorted(out.iterdir()), weights(out.parent)) == (before, weights(run))


def test_a_push_stops_in_the_middle_of_a_request(trained, run):
    with socket.create_server(("127.0.0.1", 0)) as hub:
        hub.settimeout(30)
        address = f"http://127.0.0.1:{hub.getsockname()[1]}"
        environment = {"HF_TOKEN": "hf_x", "NO_PROXY": "127.0.0.1"}
        arguments = ("export", trained, "--out", run, "--push", "me/model")
        command = Command(*arguments, env=environment, before=partial(faults.hub_at, address))
        with hub.accept()[0]:
            command.signal(signal.SIGINT)
            command.ends(75)
        hub.setblocking(False)
        with pytest.raises(BlockingIOError):
            hub.accept()


def test_a_run_that_is_stopped_in_its_export_completes_it_next_time(start, run, tmp_path):
    command = start("--steps", 2, before=partial(faults.hold_export, tmp_path / "gate"))
    wait_until((tmp_path / "gate").exists)
    command.signal(signal.SIGTERM)
    command.ends(75)
    assert (maskwright.status(run).state, (run / "model").exists()) == ("stopped", False)
    start("--steps", 2).ends(0)
    assert (maskwright.status(run).state, (run / "model").exists()) == ("finished", True)


def test_a_signal_at_the_end_of_one_run_stops_a_comparison(trained, table, run):
    late_signal = partial(faults.signal_in_report, signal.SIGINT)
    Command("compare", trained, "--train", table, "--out", run, "--steps", 1, before=late_signal).ends(75)
    assert len(list(run.glob("*/lr-*"))) == 1
