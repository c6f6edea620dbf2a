"""Every recipe and task keeps its tensors on the device, and by default takes graphed steps that never wait for it."""

import json
from functools import partial

import faults
import pytest
import simulated_device
from helpers import Command, codes, events, losses
from test_losses import CASES, write_inputs

from maskwright import recipes
from maskwright.config.tasks import TASKS


@pytest.fixture
def simulate(tmp_path, run):
    write_inputs(tmp_path / "inputs")

    def call(case, *flags, fault=None):
        """Returns the faults that the device has found."""
        settings = CASES[case] | {"steps": 3, "batch_size": 4, "phases": []}
        for key in settings.keys() & {"from", "valid"}:
            settings[key] = str(tmp_path / "inputs" / settings[key])
        text = tmp_path / "inputs" / settings.pop("text")[0]
        command = ["finetune", settings.pop("from"), "--train"] if "task" in settings else ["pretrain"]
        (tmp_path / "settings.json").write_text(json.dumps(settings))
        report = tmp_path / "faults.txt"
        before = partial(faults.all_of, partial(simulated_device.install, report), *filter(None, [fault]))
        Command(*command, text, "--out", run, "--config", tmp_path / "settings.json", *flags, before=before).ends(0)
        return set(report.read_text().splitlines())

    return call


def test_the_cases_cover_every_recipe_and_task():
    assert {case.get("recipe") or case.get("task") for case in CASES.values()} >= {*recipes.names(), *TASKS}


@pytest.mark.parametrize("case", [case for case in CASES if case not in ("modern-padded", "continued")])
def test_a_default_run_is_graphed_and_has_no_fault(simulate, run, case):
    assert simulate(case) == set()
    assert "Each step is one CUDA graph, since a plain step uses" in " ".join(events(run, "plan")[0]["execution"])
    assert "slow-path" not in codes(run)
    assert len(losses(run)) == 3 and None not in losses(run)


@pytest.mark.parametrize(
    ("case", "setting"),
    [
        ("modern", "activation_checkpointing=true"),
        ("classify", "fast.cuda_graph=false"),
        ("embed-pairs", "micro_batch=1"),
        ("classify", "seq_len=10"),  # in windows
    ],
)
def test_the_other_paths_have_none(simulate, run, case, setting):
    assert simulate(case, "--set", setting) == set()
    assert simulate(case, "--set", setting, "--steps", 4) == set()
    assert events(run, "resume")


@pytest.mark.parametrize(
    ("change", "found"),
    [
        (simulated_device.stray, "stray tensor in aten.add"),
        (simulated_device.wait, "in a graph: aten._local_scalar_dense"),
        (simulated_device.host_copy, "in a graph: aten._to_copy"),
        (simulated_device.changing_constant, "a replay differs"),
    ],
)
def test_a_planted_fault_is_found(simulate, change, found):
    (fault,) = simulate("roberta", "--steps", 1, fault=partial(simulated_device.plant, change))
    assert found in fault
