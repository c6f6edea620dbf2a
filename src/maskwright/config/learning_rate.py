"""The default learning rate for pretraining, which the planner sets and the health checks compare with."""

# Recipes state their rate for this width. benchmarks/defaults.py checks it there; the scaling to others is the
# 1/width of Yang et al., "Tensor Programs V" (2022), and has not been checked here.
_BASE_WIDTH = 128


def for_width(base_lr: float, width: int) -> float:
    return base_lr * _BASE_WIDTH / width
