"""The check of fast attention passes the right mask, and fails every wrong one."""

from functools import partial

import pytest
import torch

from maskwright.config.architecture import ModelConfig
from maskwright.model import encoder
from maskwright.model.attention import mask_mod
from maskwright.runtime.context import RunContext
from maskwright.runtime.device import Device
from maskwright.runtime.process_group import ProcessGroup
from maskwright.runtime.signals import StopFlag
from maskwright.telemetry.log import Log
from maskwright.training import parallelize
from maskwright.training.attention_check import attention_problem

CONFIG = ModelConfig(layers=6, width=64, heads=2, local_window=32, vocab_size=100, max_positions=128)
ROWS = {"ids": torch.zeros(2, 128, dtype=torch.long)}
MISTAKES = {
    "no documents": lambda inputs, reach: mask_mod(inputs | {"documents": 0 * inputs["documents"]}, reach),
    "a late boundary": lambda inputs, reach: mask_mod(inputs | {"documents": inputs["documents"].roll(1, 1)}, reach),
    "no window": lambda inputs, reach: mask_mod(inputs, None),
    "a window too wide by one": lambda inputs, reach: mask_mod(inputs, reach and reach + 1),
    "a window too narrow by one": lambda inputs, reach: mask_mod(inputs, reach and reach - 1),
}


def problem(precision, execution):
    context = RunContext(ProcessGroup(), Log(), StopFlag(), Device(torch.device("cpu"), "cpu", precision, 10**9))
    return attention_problem(CONFIG, execution, ROWS, context)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("mistake", [None, *MISTAKES])
def test_a_wrong_mask_fails_even_where_the_plain_path_shares_it(monkeypatch, precision, mistake):
    if mistake:
        monkeypatch.setattr(encoder, "mask_mod", MISTAKES[mistake])
    assert bool(problem(precision, parallelize.Execution(256))) == bool(mistake)


@pytest.mark.parametrize("sees_everything", [False, True])
def test_flex_attention_fails_without_its_mask(monkeypatch, sees_everything):
    torch.compiler.reset()
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    if sees_everything:
        block_mask = parallelize.block_mask
        monkeypatch.setattr(parallelize, "block_mask", lambda _, ids: block_mask(lambda b, h, q, k: k >= 0, ids))
    found = problem("fp32", parallelize.Execution(256, compile=True, flex_attention=True))
    assert found == ("its hidden states differ from the plain path's" if sees_everything else None)
