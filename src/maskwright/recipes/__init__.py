"""A recipe is a YAML file in this folder: default settings, and under `sizes` more defaults for each size."""

from dataclasses import dataclass
from pathlib import Path

from maskwright.config.request import Request, flatten, read_mapping
from maskwright.errors import InputError, nearest

_FOLDER = Path(__file__).parent
# Recipes state their rate for this width. benchmarks/defaults.py checks it there; the scaling to others is the
# 1/width of Yang et al., "Tensor Programs V" (2022), and has not been checked here.
_BASE_WIDTH = 128


@dataclass(frozen=True)
class Recipe:
    name: str
    defaults: Request
    sizes: dict[str, Request]

    def sized(self, size: str) -> Request:
        if size not in self.sizes:
            raise InputError("bad-setting", f"The {self.name} recipe has no size {size!r}.", nearest(size, self.sizes))
        return self.defaults | self.sizes[size] | {"size": size}


def names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.yaml"))


def load(name: str) -> Recipe:
    if name not in names():
        raise InputError("bad-setting", f"There is no recipe {name!r}.", nearest(name, names()))
    content = read_mapping(_FOLDER / f"{name}.yaml")
    sizes = content.pop("sizes")
    defaults = flatten(content) | {"recipe": name}
    if isinstance(sizes, str):  # another recipe's
        return Recipe(name, defaults, load(sizes).sizes)
    return Recipe(name, defaults, {size: flatten(values) for size, values in sizes.items()})


def lr_for_width(base_lr: float, width: int) -> float:
    """Return the default learning rate for pretraining, which the planner sets and the health checks compare with."""
    return base_lr * _BASE_WIDTH / width
