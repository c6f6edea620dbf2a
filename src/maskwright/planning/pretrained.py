"""Training that starts from another model: the settings that it dictates, and its weights."""

from maskwright.config.request import Request, flag, flatten
from maskwright.errors import InputError
from maskwright.hf.load import Pretrained
from maskwright.model.model import Model
from maskwright.telemetry.log import Log

_MAY_CHANGE = ("model.dropout", "model.attention_dropout", "model.init_std", "model.mean_pooling")
_HEAD_NAMES = {"pair": "pair head", "phrases": "phrase head", "classifier": "task head", "word_bias": "masked-LM head"}


def inherited_settings(source: Pretrained, request: Request) -> Request:
    shape = flatten({"model": source.shape.model_dump()})
    for key in ("size", *shape):
        if key in request and key not in _MAY_CHANGE and request[key] != shape.get(key):
            message = f"{flag(key)} cannot be {request[key]}: the model's shape comes from {source.name}."
            raise InputError("bad-setting", message, "Drop that setting.")
    return shape


def load(source: Pretrained, model: Model, log: Log) -> None:
    new = [_HEAD_NAMES[name] for name in source.load_into(model) if name in _HEAD_NAMES]
    log.note(
        f"Weights are from {source.name}"
        + (f"; the {' and the '.join(new)} start{'s' * (len(new) == 1)} new, as expected." if new else ".")
    )
