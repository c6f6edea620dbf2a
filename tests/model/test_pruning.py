"""Narrowing a feed-forward layer."""

import pytest
import torch

from maskwright.config.architecture import ModelConfig
from maskwright.model import pruning
from maskwright.model.model import Model, assembled


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_idle_units_and_copies_of_others_are_dropped_at_no_cost(family):
    torch.manual_seed(0)
    config = ModelConfig(family=family, layers=2, width=16, ffn_width=24, vocab_size=200, max_positions=32)
    model = Model(config, ["token"], 3).eval()
    with torch.no_grad():
        for block in model.encoder.blocks:
            block.down.weight[:, :8] = 0
            block.down.weight[:, 8:16] = 4 * block.down.weight[:, 8:16].sign()
            for name, weight in block.named_parameters():
                if name.startswith(("up.", "gate.")):
                    weight[16:] = weight[8:16]
    rows = {"ids": torch.randint(200, (40, 32)), "documents": torch.ones(40, 32, dtype=torch.long)}
    expected = model.outputs(rows)

    def error(weights):
        narrow = assembled(config.model_copy(update={"ffn_width": 8}), ["token"], 3, lambda _: weights)
        return (narrow.outputs(rows) - expected).norm() / expected.norm()

    fitted = pruning.narrowed(model, range(2), 8, [rows])
    unfitted = {name: weight[:, 8:16] for name, weight in model.state_dict().items() if name.endswith("down.weight")}
    assert error(fitted) < 0.1 * error(fitted | unfitted)
