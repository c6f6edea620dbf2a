"""The settings for running a trained model on new input."""

from maskwright.config.request import Request, flatten, make_settings
from maskwright.config.schema import Settings
from maskwright.hf.load import Pretrained
from maskwright.planning import pretrained


def settings_for(source: Pretrained, given: Request, *, embeds: bool = False) -> Settings:
    """Return the model's own settings under the given ones. With `embeds`, any encoder is an embedding model."""
    inherited = flatten({"model": source.config.model_dump(), "seq_len": min(512, source.config.max_positions)})
    if embeds or source.task_settings.get("task") == "embed":
        return make_settings(inherited, pretrained.embedding_settings(source), {"task": "embed"}, given)
    # Whether a published model takes pairs is a guess, which a named column overrules.
    overruled = {"pair_column": None} if source.is_published and "text_column" in given else {}
    return make_settings(inherited, source.task_settings | overruled, given)
