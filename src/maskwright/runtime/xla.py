"""TPUs, through torch_xla's SPMD: one process on each host, all of which run the same program on one mesh of chips."""

import math
import time
from typing import Any

import torch

from maskwright.errors import InputError
from maskwright.runtime.launchers import Launch

# The port that torch_xla's own rendezvous takes.
_PORT = 12355
# Enough work that the trip to the device and back does not count.
_CHAINED_PRODUCTS = 16
_ONE_PER_HOST = "Run the command once on each of the slice's hosts, with no launcher and no --processes."


def open_mesh() -> tuple[torch.device, str, Any]:
    """Return the device, the kind of its chips, and a mesh over those of all hosts."""
    import torch_xla
    import torch_xla.distributed.spmd

    runtime = _runtime()
    chips = runtime.global_runtime_device_count()
    mesh = torch_xla.distributed.spmd.Mesh(list(range(chips)), (chips,), ("rows",))
    return torch_xla.device(), runtime.device_type(), mesh


def place(launched: Launch, processes: int | None) -> Launch:
    """Return this process's place among the hosts of its slice, and refuse launches that do not match the slice."""
    if (processes or 1) > 1:
        raise InputError("launcher-conflict", f"--processes {processes} cannot apply to XLA.", _ONE_PER_HOST)
    import torch_xla.runtime

    is_tpu = torch_xla.runtime.device_type() == "TPU"
    if is_tpu and launched.local_size > 1:  # before the chips are opened, which a second process cannot do
        message = f"{launched.launcher} started {launched.local_size} ranks on this host, but one drives all its chips."
        raise InputError("launcher-conflict", message, _ONE_PER_HOST)
    runtime = _runtime()
    hosts = runtime.process_count()
    if is_tpu and launched.size not in (1, hosts):
        message = (
            f"{launched.launcher} started {launched.size} ranks, but this slice has {hosts}. Slices cannot be joined."
        )
        raise InputError("launcher-conflict", message, _ONE_PER_HOST)
    if hosts == 1 or launched.size > 1:
        return launched
    return Launch("the TPU slice", runtime.process_index(), hosts, address=(runtime.get_master_ip(), _PORT))


def matmul_rate(dtype: torch.dtype) -> float:
    """Return one chip's floating-point operations a second."""
    import torch_xla

    size = 8192 if _runtime().device_type() == "TPU" else 512
    matrix = torch.full((size, size), 1 / size, dtype=dtype, device=torch_xla.device())
    torch_xla.sync()
    best = math.inf
    for _ in range(3):  # the first also compiles
        start = time.perf_counter()
        product = matrix
        for _ in range(_CHAINED_PRODUCTS):
            product = product @ matrix
        product.sum().item()
        best = min(best, time.perf_counter() - start)
    return _CHAINED_PRODUCTS * 2 * size**3 / best


def _runtime() -> Any:
    import torch_xla.runtime

    if not torch_xla.runtime.is_spmd():
        torch_xla.runtime.use_spmd()
    return torch_xla.runtime
