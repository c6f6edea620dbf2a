"""Reduced precision and compiling, against the plain path. These use a GPU if there is one, and otherwise the CPU."""

import json

import pytest
import torch
from helpers import codes, losses

from maskwright.training.state import State


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_reduced_precision_follows_fp32(train, run, tmp_path, precision):
    train(out=tmp_path / "plain", steps=6, lr=2e-3, set={"precision": "fp32"})
    train(steps=6, lr=2e-3, set={"precision": precision})
    assert losses(run) == pytest.approx(losses(tmp_path / "plain"), abs=0.05)


def test_fp16_lowers_its_scale_after_an_overflow_and_calls_that_no_fault(train, run, monkeypatch):
    monkeypatch.setattr("maskwright.workflows.training_run.State", lambda: State(loss_scale=2.0**26))
    train(steps=20, set={"precision": "fp16"})
    saved = json.loads((run / "checkpoints" / "step-00000020" / "state.json").read_text())
    assert saved["record"]["state"]["loss_scale"] < 2**22
    assert losses(run)[-1] < losses(run)[0]
    assert not codes(run)


@pytest.mark.parametrize(("error", "expected"), [(0, set()), (0.5, {"slow-path"})])
def test_a_compiled_path_is_used_only_if_it_matches(train, run, trained, monkeypatch, error, expected):
    real = torch.compile

    def compiled(function, **options):
        traced = real(function, backend="inductor" if torch.cuda.is_available() else "eager", fullgraph=True, **options)
        return lambda *arguments: traced(*arguments) * (1 + error)

    monkeypatch.setattr(torch, "compile", compiled)
    train(steps=1, set={"fast.compile": True})
    assert codes(run) == expected
    assert losses(run)[0] == pytest.approx(losses(trained)[0], abs=0.02)
