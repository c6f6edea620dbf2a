"""Model families. To add one, write a module here that defines `FAMILY`, and add its name to `FamilyName`."""

import importlib
from functools import cache
from typing import Literal, get_args

from maskwright.families.base import Family

# Transformers' `model_type`, or `stock` for any other. The module has the same name, with `_` for `-`.
FamilyName = Literal[
    "stock", "modernbert", "bert", "roberta", "albert", "xlm", "electra", "distilbert", "xlm-roberta", "camembert"
]
NAMES: tuple[str, ...] = get_args(FamilyName)


@cache
def get(name: str) -> Family:
    family: Family = importlib.import_module(f"{__name__}.{name.replace('-', '_')}").FAMILY
    return family
