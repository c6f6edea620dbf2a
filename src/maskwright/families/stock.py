"""Any other architecture, which `hf/stock.py` runs through its own Transformers class.

Its `model` settings are read from `model.stock_config`, and serve only to estimate memory and speed.
"""

from typing import get_args

from maskwright.families.base import Family, FastPath, Values, WeightNames


def _refusal(model: Values) -> tuple[str, str] | None:
    if model["stock_config"]:
        return None
    return "A stock model takes its architecture from a published one.", "Name that with --from."


FAMILY = Family(
    recipe="roberta",
    is_stock=True,
    obstacles=dict.fromkeys(get_args(FastPath), "the model runs through its stock Transformers class"),
    refusal=_refusal,
    class_prefix="AutoModel",
    config_keys={},
    weights=WeightNames(prefix="", encoder={}, block={}, heads={}),
)
