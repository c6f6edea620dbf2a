"""Chooses a classifier's pooling and first head, from how well each does on the frozen encoder."""

import math
import time
from typing import NamedTuple

import torch
from torch import nn

from maskwright.config.request import Request, resolved
from maskwright.config.schema import ResolvedSettings
from maskwright.hf import stock
from maskwright.hf.load import Pretrained
from maskwright.model.init import init_weights
from maskwright.model.model import Model
from maskwright.objectives import head_fit
from maskwright.objectives.head_fit import Features, Layer
from maskwright.objectives.supervised import Supervised
from maskwright.runtime.context import RunContext

# Of a time budget.
_TIME_SHARE = 0.2
# What dropout may add to the head's loss, as a share of guessing's. A guess.
_BEARABLE_NOISE = 0.5
_ROWS_WITH_DROPOUT = 128
# After training, the mean is usually better for one text, and for a pair the first state, if pretraining had a pooler
# read that. So the other is chosen only if its head's loss is lower by this share.
_LEAD_OF_UNUSUAL_POOLING = 0.02


class Start(NamedTuple):
    """A run's first weights, on the host."""

    weights: dict[str, torch.Tensor]
    mean_pooling: bool
    # Of its head, on training rows that this was not fitted on.
    loss: float
    share_of_guessing: float
    # False if the source's own head was the best.
    is_fitted: bool
    # Where features differ little from row to row, a head needs large weights, and dropout drowns its answers.
    bears_dropout: bool


def first_model(source: Pretrained, settings: ResolvedSettings, model: Model) -> list[str]:
    """Give a model the weights that it has before any fitting. Returns the modules that the source has none for."""
    init_weights(model)
    if settings.fit_head and model.config.traits.is_stock:
        _pass_features_through(model)
    if settings.random_weights:
        return ["classifier"]
    new = source.load_into(model)
    if model.output_layer and "classifier" not in new:  # it answers in the labels' own units
        layer = model.get_submodule(model.output_layer)
        assert isinstance(layer, nn.Linear)
        layer.bias.data.sub_(settings.target_mean).div_(settings.target_std)
        layer.weight.data.div_(settings.target_std)
    return new


def choose(source: Pretrained, objective: Supervised, given: Request, context: RunContext, on: str) -> Start:
    """Run a sample of the training rows through the encoder, and fit a head on what comes out, which `on` names."""
    task = objective.task
    settings = objective.settings
    config = settings.model
    is_free = task.head == "sequence" and config.traits.can_pool_by_mean and "model.mean_pooling" not in given
    poolings = [True, False] if is_free else [config.mean_pooling]
    rows = head_fit.sample(objective)
    context.stage(f"fitting the head on {on}", len(rows))
    deadline = time.monotonic() + _TIME_SHARE * settings.budget.amount if settings.time else math.inf
    torch.manual_seed(settings.seed)
    with_pooler = resolved(settings, {"model.mean_pooling": False}).model
    model = stock.model_class(config)(with_pooler, [task.head], len(task.labels))
    has_own_head = "classifier" not in first_model(source, settings, model)
    # A device may replace the parameters' data, but leaves these tensors.
    weights = model.state_dict()
    model.choose_attention(context.device.kind, settings.longest_row)
    model.to(context.device.torch_device).eval()
    found = head_fit.features(objective, model, objective.train, context, poolings, rows, deadline)
    options = {mean: head_fit.divided(objective, each) for mean, each in zip(poolings, found, strict=True)}
    if names := task.names_as_examples():
        named = head_fit.features(objective, model, task.encode(names), context, poolings)
        for (mean, (train, held_out)), each in zip(options.items(), named, strict=True):
            options[mean] = (head_fit.joined(train, each), held_out)
    noisy = head_fit.features(objective, model.train(), objective.train, context, poolings, rows[:_ROWS_WITH_DROPOUT])
    output = [f"{model.output_layer}.{kind}" for kind in ("weight", "bias")]
    del model
    context.device.release_cache()

    own = Layer(weights[output[0]], weights[output[1]]) if has_own_head else None
    choice = _best_head(objective, options, own, source.config.mean_pooling, context) if context.world.is_main else None
    choice = context.world.broadcast_object(choice)
    assert choice
    mean_pooling, best, is_fitted = choice
    weights |= zip(output, (best.weight, best.bias), strict=True)
    guessing = max(1e-6, objective.chance_loss)
    chosen = poolings.index(mean_pooling)
    noise = head_fit.loss_from_dropout(objective, best, found[chosen], noisy[chosen], config.dropout)
    bears_dropout = context.world.broadcast_object(noise < _BEARABLE_NOISE * guessing)
    return Start(weights, mean_pooling, best.loss, best.loss / guessing, is_fitted, bears_dropout)


def _best_head(
    objective: Supervised,
    options: dict[bool, tuple[Features, Features]],
    own: Layer | None,
    own_pooling: bool,
    context: RunContext,
) -> tuple[bool, Layer, bool]:
    """Return the pooling, the head, and whether it was fitted. `options` has features to fit on and to choose by."""
    mean = next(iter(options))
    if len(options) > 1:
        losses = {pooling: head_fit.first_try(objective, *features).loss for pooling, features in options.items()}
        usual = not objective.settings.pair_column or objective.settings.model.traits.classifier_transform
        mean = not usual if losses[not usual] < (1 - _LEAD_OF_UNUSUAL_POOLING) * losses[usual] else usual
    fitted = head_fit.fit(objective, *options[mean], context.advance)
    if own and own_pooling in options:
        own = head_fit.scored(objective, own, options[own_pooling][1])
        if own.loss <= fitted.loss:
            return own_pooling, own, False
    return mean, fitted, True


@torch.no_grad()
def _pass_features_through(model: Model) -> None:
    """Start a stock head's hidden layers as the identity. Random ones would blur what its output layer is fitted on."""
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear) and model.head_of(f"{name}.weight") and name != model.output_layer:
            nn.init.eye_(layer.weight)
