"""Moves an AMD processor's fp32 matrix products from MKL to oneDNN, where that leaves them exact.

MKL does not use AVX-512 there, and oneDNN is about twice as fast. torch hands it fp32 products only along with leave
to round them to bf16, which today it takes only on Intel's AMX. In case that changes, a product is checked first.
"""

import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch

# fp32 is right to about 1e-7, and bf16 to 1e-3.
_TOLERANCE = 1e-5
_PRODUCTS: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]


@contextmanager
def fastest_exact_products() -> Iterator[None]:
    """Use oneDNN within the block if it is exact. The setting is the whole process's, so it is put back."""
    with _precision("bf16"):
        is_worth_it = _is_amd_with_avx512() and _is_exact()
    with _precision("bf16") if is_worth_it else nullcontext():
        yield


def default_products() -> AbstractContextManager[None]:
    """Undo that within the block, to time a model as a user's own program would run it."""
    return _precision("none")


@contextmanager
def _precision(name: str) -> Iterator[None]:
    before = _PRODUCTS.fp32_precision
    _PRODUCTS.fp32_precision = name
    try:
        yield
    finally:
        _PRODUCTS.fp32_precision = before


def uses_onednn() -> bool:
    return not torch.compiler.is_compiling() and _PRODUCTS.fp32_precision == "bf16"


def _is_amd_with_avx512() -> bool:
    on_linux = Path("/proc/cpuinfo")
    description = on_linux.read_text() if on_linux.exists() else platform.processor()
    return "AuthenticAMD" in description and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _is_exact() -> bool:
    left, right = torch.randn(2, 2, 256, 256, generator=torch.Generator().manual_seed(0))
    exact = left.double() @ right.double()
    found = (left @ right, torch.stack([left[at] @ right[at] for at in range(2)]))
    return all((product - exact).norm() <= _TOLERANCE * exact.norm() for product in found)
