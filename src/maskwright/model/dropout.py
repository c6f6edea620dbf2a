"""Dropout that a thread can draw from a generator of its own.

Threads that took turns at torch's one generator would do so in no fixed order, and a run could not be repeated.
"""

import math
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn


class _Thread(threading.local):
    # NumPy promises that this generator's raw stream never changes.
    bits: np.random.PCG64 | None = None


_thread = _Thread()


@contextmanager
def seeded(seed: Sequence[int]) -> Iterator[None]:
    """Give this thread its own draws, for tensors on the CPU. Activation checkpointing would not repeat them."""
    _thread.bits = np.random.PCG64(seed)
    try:
        yield
    finally:
        _thread.bits = None


def is_seeded() -> bool:
    return not torch.compiler.is_compiling() and _thread.bits is not None


def dropout(values: Tensor, rate: float) -> Tensor:
    if not (rate and is_seeded()):
        return F.dropout(values, rate)
    assert _thread.bits
    # Sixteen bits a value, which is several times as fast as torch's draws.
    draws = _thread.bits.random_raw(math.ceil(values.numel() / 4)).view(np.uint16)[: values.numel()]
    factors = (draws >= int(rate * 2**16)) * np.float32(1 / (1 - rate))
    return values * torch.from_numpy(factors).view(values.shape).to(values.dtype)


class Dropout(nn.Dropout):
    def forward(self, values: Tensor) -> Tensor:
        return dropout(values, self.p) if self.training and self.p else values
