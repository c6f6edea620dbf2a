"""Chooses what the user left open in a pretraining run: the budget, the size, the batch and the learning rate.

benchmarks/defaults.py checks these rules for `tiny` models and budgets of up to a minute. Beyond that they are guesses.
"""

import math
from dataclasses import dataclass, replace

from maskwright.config.fields import TOKENIZER_KINDS
from maskwright.config.request import SIZE_KEYS, Request, make_settings, overlay, resolved
from maskwright.config.schema import ResolvedSettings, Settings
from maskwright.objectives import registry
from maskwright.recipes import Recipe, lr_for_width
from maskwright.runtime.device import Device
from maskwright.training import memory
from maskwright.training.schedule import budget_in_tokens

# Without a budget, a run lasts an hour, or this many epochs if that is less.
_DEFAULT_EPOCHS = 30
# A size is not chosen if it would make a run that was given no time limit last longer than this.
_LONGEST_UNASKED_SECONDS = 24 * 3600
# A pretrained model gets a lower learning rate, so that it does not forget what it knows.
_CONTINUING_LR_SHARE = 0.25
_NEW_VOCABULARY_LR_SHARE = 0.75
# An update holds this many times the square root of the run's tokens, as a power of two within these limits.
_BATCH_FACTOR = 1.3
_LEAST_BATCH_TOKENS = 2**11
_MOST_BATCH_TOKENS = 2**18


@dataclass(frozen=True)
class Resources:
    """The data and the hardware that a run has."""

    corpus_tokens: int
    device: Device
    # One device's measured speed.
    flops: float
    processes: int

    def tokens_per_second(self, settings: Settings) -> float:
        """Estimate one device's speed: roughly, for choosing between sizes that differ several times over."""
        config = settings.model
        assert config.vocab_size
        cost = registry.for_pretraining(settings).cost(settings, settings.seq_len)
        output = cost.scored_share * min(config.vocab_size, 8192) * config.table_width  # sampled softmax
        flops_per_token = 6 * ((config.depth + cost.extra_blocks) * config.block_parameters + output)
        if self.device.kind == "cpu":
            utilisation = 0.5 if self.device.precision == "fp32" else 0.35
        else:  # below width 768, matrices are too small to keep an accelerator busy
            utilisation = 0.35 * min(1.0, config.width / 768)
        return utilisation * self.flops / flops_per_token

    def planned_tokens(self, settings: Settings) -> float:
        return budget_in_tokens(settings, self.corpus_tokens, self.tokens_per_second(settings) * self.processes)


def resolve(recipe: Recipe, known: Request, given: Request, resources: Resources) -> ResolvedSettings:
    """Return complete settings. `known` is what the corpus and any starting model decide; `given`, the user."""
    settings = _choose_size(recipe, known, given, resources)
    if resources.processes == 1 or "batch_size" in recipe.defaults | given:
        return settings
    # More devices can choose a larger, slower model, which must not shrink the batch. So the batch follows the tokens
    # that all the devices would train on with the size that one of them would choose.
    alone = _choose_size(recipe, known, given, replace(resources, processes=1))
    tokens = resources.planned_tokens(alone)
    if not make_settings(recipe.defaults, given).has_budget:
        tokens = min(tokens, _DEFAULT_EPOCHS * resources.corpus_tokens)
    return resolved(settings, {"batch_size": _batch_size(settings, tokens)})


def _choose_size(recipe: Recipe, known: Request, given: Request, resources: Resources) -> ResolvedSettings:
    if "from" in given:
        return _complete(overlay(recipe.defaults, known, given), resources)
    if "size" in given or any(key in given for key in SIZE_KEYS):
        return _complete(overlay(_preset(recipe, given), known, given), resources)
    smallest_first = [_complete(overlay(recipe.sized(size), known, given), resources) for size in recipe.sizes]
    affordable = [settings for settings in smallest_first if _is_affordable(settings, resources)]
    return affordable[-1] if affordable else smallest_first[0]


def _preset(recipe: Recipe, given: Request) -> Request:
    """Return the defaults of the size that was named; with dimensions given by hand, of the nearest size."""
    width = given.get("model.width")
    nearest = min(recipe.sizes, key=lambda size: abs(recipe.sizes[size]["model.width"] - (width or 0)))
    preset = recipe.sized(given.get("size", nearest))
    if width and width != preset["model.width"]:
        preset["model.ffn_width"] = None
        preset["model.heads"] = width // 64 if width % 64 == 0 else 2
    preset["size"] = given.get("size")
    return preset


def _is_affordable(settings: ResolvedSettings, resources: Resources) -> bool:
    """Say whether this size gets enough tokens and text, fits in memory, and ends in reasonable time."""
    parameters = settings.model.depth * settings.model.block_parameters
    tokens = resources.planned_tokens(settings)
    # Four tokens a parameter, and more beyond 3M parameters: a larger model is slower to overtake a smaller one.
    enough_tokens = tokens >= parameters * max(4, 3 * (parameters / 2e6) ** 0.8)
    enough_text = parameters <= 2 * resources.corpus_tokens
    needs = memory.estimate(registry.for_pretraining(settings), settings, resources.device, recompute=False)
    fits = needs.rows_within(resources.device.memory) >= 1
    ends_in_time = bool(settings.time) or tokens / resources.tokens_per_second(settings) < _LONGEST_UNASKED_SECONDS
    return enough_tokens and enough_text and fits and ends_in_time


def _complete(values: Request, resources: Resources) -> ResolvedSettings:
    settings = make_settings(values)
    if not settings.has_budget:
        settings = make_settings(values, {"time": "1h"})
        if _DEFAULT_EPOCHS * resources.corpus_tokens < resources.planned_tokens(settings):
            settings = make_settings(values, {"epochs": _DEFAULT_EPOCHS})
    lr = lr_for_width(settings.optimizer.base_lr, settings.model.width)
    if settings.from_:
        lr *= _NEW_VOCABULARY_LR_SHARE if settings.tokenizer in TOKENIZER_KINDS else _CONTINUING_LR_SHARE
    choices = {
        "batch_size": settings.batch_size or _batch_size(settings, resources.planned_tokens(settings)),
        "lr": settings.lr or float(f"{lr:.2g}"),
        "model.max_positions": settings.model.max_positions or max(512, settings.longest_row),
    }
    return resolved(settings, choices)


def _batch_size(settings: Settings, run_tokens: float) -> int:
    # With a budget in steps, the same rule is solved for the batch; 1.7 is about _BATCH_FACTOR squared.
    wanted = 1.7 * settings.steps if settings.steps else _BATCH_FACTOR * math.sqrt(run_tokens)
    power_of_two: int = 2 ** round(math.log2(max(1, wanted)))
    tokens = min(max(_LEAST_BATCH_TOKENS, power_of_two), _MOST_BATCH_TOKENS)
    return max(1, tokens // settings.seq_len)
