"""Choosing what the user left open: budget, size, batch, learning rate and warm-up."""

import math
from dataclasses import dataclass

from maskwright.config.architecture import Architecture
from maskwright.config.request import SIZE_KEYS, Request, changed, make_settings
from maskwright.config.schema import BUDGET, Settings
from maskwright.recipes import Recipe
from maskwright.runtime.device import Device
from maskwright.training import memory
from maskwright.training.schedule import budget

_DEFAULT_EPOCHS, _DEFAULT_TIME = 30, "1h"
_LONGEST_UNASKED_SECONDS = 24 * 3600
# A pretrained model has much to lose.
_CONTINUING_LR_SHARE = 0.25


@dataclass(frozen=True)
class Resources:
    """What there is to train with. `flops` is one device's measured rate."""

    corpus_tokens: int
    device: Device
    flops: float
    processes: int

    def tokens_per_second(self, settings: Settings) -> float:
        """On one device; a rough figure, for choosing between sizes that differ several times over."""
        shape = settings.model
        output = settings.objective.mask_rate * min(shape.vocab_size or 0, 8192) * shape.table_width
        per_token = 6 * (_computed_parameters(shape) + output)
        if self.device.kind == "cpu":
            return (0.5 if self.device.precision == "fp32" else 0.35) * self.flops / per_token
        # Below width 768, matrices are too small to keep an accelerator busy.
        return 0.35 * min(1.0, shape.width / 768) * self.flops / per_token


def _computed_parameters(shape: Architecture) -> int:
    return shape.layers * shape.inner_layers * shape.block_parameters


def resolve(recipe: Recipe, known: Request, request: Request, resources: Resources) -> Settings:
    """`known` is what the corpus and any starting model dictate."""
    if "from" in request:
        return _complete(make_settings(recipe.defaults, known, request), resources)
    if "size" in request or any(key in request for key in SIZE_KEYS):
        return _complete(make_settings(_preset(recipe, request), known, request), resources)
    sized = [
        _complete(make_settings(_preset(recipe, request | {"size": size}), known, request), resources)
        for size in recipe.sizes
    ]
    return [sized[0], *(settings for settings in sized if _is_affordable(settings, resources))][-1]


def _preset(recipe: Recipe, request: Request) -> Request:
    """With dimensions given by hand, the nearest size supplies the rest."""
    width = request.get("model.width")
    nearest = min(recipe.sizes, key=lambda size: abs(recipe.sizes[size]["model.width"] - (width or 0)))
    preset = recipe.sized(request.get("size", nearest))
    if width and width != preset["model.width"]:
        preset |= {"model.ffn_width": None, "model.heads": width // 64 if width % 64 == 0 else 2}
    return preset | {"size": request.get("size")}


def _is_affordable(settings: Settings, resources: Resources) -> bool:
    """A larger model wins only once it gets enough tokens, and the more so the larger it is."""
    parameters, tokens = _computed_parameters(settings.model), _tokens(settings, resources, resources.processes)
    return (
        tokens >= 3 * parameters * (parameters / 2e6) ** 0.8
        and parameters <= 2 * resources.corpus_tokens
        and memory.estimate(settings, resources.device, False).rows_within(resources.device.memory) >= 1
        and bool(settings.time or tokens / resources.tokens_per_second(settings) < _LONGEST_UNASKED_SECONDS)
    )


def _tokens(settings: Settings, resources: Resources, processes: int) -> float:
    unit, amount = budget(settings)
    if unit == "steps":
        return amount * (settings.batch_size or 1) * settings.seq_len
    return (
        amount
        * {"tokens": 1, "epochs": resources.corpus_tokens, "time": resources.tokens_per_second(settings) * processes}[
            unit
        ]
    )


def _complete(settings: Settings, resources: Resources) -> Settings:
    if not any(getattr(settings, unit) for unit in BUDGET):
        quick = (
            _DEFAULT_EPOCHS * resources.corpus_tokens
            < 3600 * resources.tokens_per_second(settings) * resources.processes
        )
        settings = changed(settings, {"epochs": _DEFAULT_EPOCHS} if quick else {"time": _DEFAULT_TIME})
    lr = settings.optimizer.base_lr * 128 / settings.model.width * (_CONTINUING_LR_SHARE if settings.from_ else 1)
    chosen = {
        "batch_size": settings.batch_size or max(1, _tokens_per_update(settings, resources) // settings.seq_len),
        "lr": settings.lr or float(f"{lr:.2g}"),
        "model.max_positions": settings.model.max_positions or max(512, settings.longest_row),
    }
    return changed(settings, chosen)


def _tokens_per_update(settings: Settings, resources: Resources) -> int:
    """Grows with the square root of the run's tokens. The number of processes has no say."""
    # With a budget in steps, the same rule solved for the batch.
    wanted = 1.7 * settings.steps if settings.steps else 1.3 * math.sqrt(_tokens(settings, resources, 1))
    return int(2 ** min(max(11, round(math.log2(max(1, wanted)))), 18))
