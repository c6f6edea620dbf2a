"""Narrows a model's feed-forward layers to the units that matter most on some text."""

from collections.abc import Iterable
from contextlib import ExitStack
from functools import partial
from typing import cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from maskwright.model.encoder import Block, Inputs
from maskwright.model.model import Model

# Of the units' mean variance: it keeps the fit from leaning on units that the sample hardly used. A guess.
_RIDGE = 0.01


@torch.no_grad()
def narrowed(model: Model, layers: Iterable[int], ffn_width: int, batches: Iterable[Inputs]) -> dict[str, Tensor]:
    """Return the model's weights with so many units in each of these layers, which also stand in for the others."""
    encoder = model.encoder
    inner = model.config.inner_layers
    numbers = {encoder.block_order[layer * inner + at] for layer in layers for at in range(inner)}
    blocks = {f"encoder.blocks.{number}": cast(Block, encoder.blocks[number]) for number in numbers}
    # The units' summed products. One more unit, which is always 1, gives their sums and their count.
    moments = {name: torch.zeros([model.config.inner_width + 1] * 2) for name in blocks}

    def collect(sums: Tensor, is_token: Tensor, _layer: nn.Module, arguments: tuple[Tensor]) -> None:
        units = F.pad(arguments[0][is_token], (0, 1), value=1.0)
        sums.addmm_(units.T, units)

    for rows in batches:
        with ExitStack() as hooks:
            for name, block in blocks.items():
                hook = partial(collect, moments[name], rows["documents"] > 0)
                hooks.enter_context(block.down.register_forward_pre_hook(hook))
            model(rows)
    weights = model.state_dict()
    for name, block in blocks.items():
        weights |= {f"{name}.{key}": tensor for key, tensor in _narrowed(block, moments[name], ffn_width).items()}
    return weights


def _narrowed(block: Block, moments: Tensor, ffn_width: int) -> dict[str, Tensor]:
    moments = moments.double() / moments[-1, -1]
    has_bias = block.down.bias is not None
    means = moments[-1, :-1] * has_bias  # only a bias can take up a constant
    covariance = moments[:-1, :-1] - means.outer(means)
    down = block.down.weight.double()
    kept = (covariance.diagonal() * down.square().sum(0)).topk(ffn_width).indices.sort().values
    # By least squares, the kept units also give what they can of the dropped ones' output.
    among_kept = covariance[kept][:, kept]
    ridge = (_RIDGE * among_kept.diagonal().mean() + 1e-12) * torch.eye(ffn_width)
    of_dropped = down.index_fill(1, kept, 0) @ covariance[:, kept]
    new_down = down[:, kept] + torch.linalg.solve(among_kept + ridge, of_dropped.T).T
    weights = {name: tensor[kept] for name, tensor in block.state_dict().items() if name.startswith(("up.", "gate."))}
    weights["down.weight"] = new_down.float()
    if has_bias:
        weights["down.bias"] = (block.down.bias + down @ means - new_down @ means[kept]).float()
    return weights
