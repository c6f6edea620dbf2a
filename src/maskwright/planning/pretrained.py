"""Starting from another model: the settings that it passes on, and its weights."""

from maskwright.config.request import Request, flag, flatten
from maskwright.errors import InputError
from maskwright.hf.load import Pretrained
from maskwright.model.model import Model
from maskwright.telemetry.log import Log

_MAY_CHANGE = (
    "model.dropout",
    "model.attention_dropout",
    "model.init_std",
    "model.mean_pooling",
    "model.generator_layers",
)
_HEAD_NAMES = {
    "pair": "pair head",
    "phrases": "phrase head",
    "classifier": "task head",
    "word_bias": "masked-LM head",
    "generator": "generator",
}


def inherited_settings(source: Pretrained, given: Request) -> Request:
    """Return the source's `model` settings, refusing any given one that would change its shape."""
    inherited = flatten({"model": source.config.model_dump()})
    for key in ("size", *inherited):
        if key in given and key not in _MAY_CHANGE and given[key] != inherited.get(key):
            message = f"{flag(key)} cannot be {given[key]}: the model's shape comes from {source.name}."
            raise InputError("bad-setting", message, "Drop that setting.")
    return inherited


def load_weights(source: Pretrained, model: Model, log: Log) -> None:
    """Copy the source's weights into the model, and say which heads it lacks."""
    new_heads = [_HEAD_NAMES[name] for name in source.load_into(model) if name in _HEAD_NAMES]
    if new_heads:
        verb = "starts" if len(new_heads) == 1 else "start"
        log.note(f"Weights are from {source.name}; the {' and the '.join(new_heads)} {verb} new, as expected.")
    else:
        log.note(f"Weights are from {source.name}.")
