"""`parallelize` changes how a model runs, and nothing else about it."""

import torch

from maskwright.config.architecture import ModelConfig
from maskwright.model.model import Model
from maskwright.runtime.process_group import ProcessGroup
from maskwright.training.parallelize import Execution, parallelize


def test_recomputing_keeps_the_names_and_hooks_and_can_be_undone():
    model = Model(ModelConfig(layers=2, width=16, vocab_size=20, max_positions=8), ["words"])
    names = list(model.state_dict())
    calls = []
    model.encoder.blocks[0].register_forward_hook(lambda *_: calls.append("block"))
    model.encoder.blocks[0].attention.register_forward_hook(lambda *_: calls.append("attention"))
    for recompute, expected in ((True, ["attention", "block", "attention"]), (False, ["attention", "block"])):
        calls.clear()
        parallelize(model, Execution(8, recompute=recompute), ProcessGroup())
        model({"ids": torch.arange(8)[None]}).sum().backward()
        assert calls == expected
        assert list(model.state_dict()) == names
