"""One small interface over CUDA and ROCm, XPU, MPS, XLA and the CPU."""

import importlib.util
import math
import os
import time
import warnings
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from maskwright import units
from maskwright.config.schema import Settings
from maskwright.errors import InputError, first_line
from maskwright.runtime import gpus, host, launchers, xla
from maskwright.runtime.process_group import ProcessGroup
from maskwright.telemetry.events import NOTHING_TO_DO, Finding
from maskwright.telemetry.log import Log

_VENDORS = {"cuda": ("NVIDIA", "AMD"), "xpu": ("Intel",)}


@dataclass(frozen=True)
class Device:
    torch_device: torch.device
    name: str
    precision: str
    memory: int
    uuid: str | None = None
    # XLA only: the devices that one process spreads each batch over.
    mesh: Any = None

    @property
    def kind(self) -> str:
        return self.torch_device.type

    @property
    def dtype(self) -> torch.dtype:
        return {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[self.precision]

    def autocast(self) -> AbstractContextManager[Any]:
        dtype = torch.float16 if self.precision == "fp16" else torch.bfloat16
        return torch.autocast(self.kind, dtype, enabled=self.precision != "fp32")

    def to_device(self, tensors: Mapping[str, Tensor], *, by_row: bool = True) -> dict[str, Tensor]:
        if self.kind == "cuda":
            return {
                name: self.pinned(value).to(self.torch_device, non_blocking=True) for name, value in tensors.items()
            }
        moved = {name: value.to(self.torch_device) for name, value in tensors.items()}
        if self.mesh is not None and by_row:
            import torch_xla.distributed.spmd

            for value in moved.values():
                torch_xla.distributed.spmd.mark_sharding(value, self.mesh, ("rows", *[None] * (value.ndim - 1)))
        return moved

    def pinned(self, values: Tensor) -> Tensor:
        """Return the tensor in memory that CUDA can copy from while the host goes on."""
        return values.pin_memory() if self.kind == "cuda" and values.is_cpu else values

    def fetch_later(self, values: Tensor) -> Callable[[], list[float]]:
        """Queue a copy of a vector to the host, and return a function that waits for that copy alone."""
        if self.kind != "cuda":
            return values.clone().tolist
        on_host = torch.empty_like(values, device="cpu", pin_memory=True).copy_(values, non_blocking=True)
        copied = torch.cuda.Event()
        copied.record()

        def fetch() -> list[float]:
            copied.synchronize()
            return on_host.tolist()

        return fetch

    def mark_step(self) -> None:
        """Compile and start the operations that XLA has only recorded so far. Other devices need nothing."""
        if self.kind == "xla":
            import torch_xla

            torch_xla.sync()

    def seed(self, seed: int) -> None:
        """Seed this device's generator. `torch.manual_seed` seeds every kind, which takes a millisecond."""
        if self.kind in (*_VENDORS, "mps"):
            torch.get_device_module(self.kind).manual_seed(seed)
        elif self.kind == "xla":
            import torch_xla

            torch_xla.manual_seed(seed % 2**63)
        else:
            torch.default_generator.manual_seed(seed)

    def peak_memory(self) -> int:
        return int(torch.get_device_module(self.kind).max_memory_allocated()) if self.kind in _VENDORS else 0

    def forget_peak_memory(self) -> None:
        if self.kind in _VENDORS:
            torch.get_device_module(self.kind).reset_peak_memory_stats()

    def release_cache(self) -> None:
        if self.kind in (*_VENDORS, "mps"):
            torch.get_device_module(self.kind).empty_cache()

    @property
    def peak_rate(self) -> float:
        """Operations a second: from the data sheet of a known device, or else measured. XLA hides its chips'."""
        if (sheet := gpus.data_sheet(self.name)) and self.precision != "fp32":
            return sheet.teraflops * 1e12
        return math.nan if self.kind == "xla" else self.matmul_rate

    @cached_property
    def matmul_rate(self) -> float:
        """Floating-point operations a second in a large matrix product."""
        if self.kind == "xla":
            return xla.matmul_rate(self.dtype) * int(self.mesh.size())
        size = 512 if self.kind == "cpu" else 4096
        matrix = torch.ones(size, size, dtype=self.dtype, device=self.torch_device)
        best = math.inf
        for _ in range(8):
            start = time.perf_counter()
            (matrix @ matrix)[0, 0].item()
            best = min(best, time.perf_counter() - start)
        return 2 * size**3 / best


class Stopwatch:
    """Times the work between two points. CUDA calls return once they are queued, so there it takes events."""

    def __init__(self, on_cuda: bool) -> None:
        self._events = [torch.cuda.Event(enable_timing=True) for _ in range(2)] if on_cuda else []
        self._began = 0.0
        self._ended = 0.0

    def start(self) -> None:
        self._began = time.perf_counter()
        if self._events:
            self._events[0].record()

    def stop(self) -> None:
        self._ended = time.perf_counter()
        if self._events:
            self._events[1].record()

    def seconds(self) -> float:
        """Return the time up to the last `stop`, which the device must have passed."""
        return self._events[0].elapsed_time(self._events[1]) / 1000 if self._events else self._ended - self._began


def choose_kind(requested: str, log: Log, *, insist: bool = True, processes: int | None = 1) -> str:
    """Return the kind of device to use. A GPU that torch cannot use is an error, or with `insist` off a note.

    `processes` is how many this one will start to do its work; None for one on each device.
    """
    if requested == "cpu":
        return "cpu"
    complaints = {}
    for kind in ("cuda", "xpu", "mps", "xla") if requested == "auto" else (requested,):
        complaints[kind] = _complaint(kind, kind == requested, processes)
        if complaints[kind] is None:
            return kind
    xpu_build = bool(getattr(torch.version, "xpu", None))
    for gpu in gpus.installed():
        kind = next(kind for kind, vendors in _VENDORS.items() if gpu.vendor in vendors)
        if kind not in complaints:
            continue
        if requested == "auto" and (gpu.integrated or gpus.hidden_by(gpu)):
            why = "is integrated graphics" if gpu.integrated else f"is hidden by {gpus.hidden_by(gpu)}"
            log.emit(Finding("cpu-fallback", "info", f"{gpu.name} {why}, so this runs on the CPU.", NOTHING_TO_DO))
            continue
        build = gpus.TorchBuild(
            torch.__version__, torch.version.cuda, torch.version.hip, xpu_build, complaints[kind] or ""
        )
        reason, fix = gpus.why_unusable(gpu, build)
        message = f"This machine has a GPU ({gpu.name}), but torch cannot use it: {reason}."
        if insist:
            raise InputError("cpu-fallback", message, f"{fix} Or pass --device cpu to go on anyway, far more slowly.")
        log.emit(Finding("cpu-fallback", "info", f"{message} This runs on the CPU.", fix))
        return "cpu"
    if requested != "auto":
        message = f"--device {requested} is not available to torch {torch.__version__}: {complaints[requested]}."
        raise InputError("no-device", message, "Run `maskwright doctor`, or pass --device cpu.")
    return "cpu"


def count(kind: str) -> int:
    """Return the number of devices that each want a process of their own."""
    return int(torch.get_device_module(kind).device_count()) if kind in _VENDORS else 1


def open_device(kind: str, settings: Settings, world: ProcessGroup) -> Device:
    """Take this rank's device of that kind, and choose its precision and the number of CPU threads."""
    if settings.threads or world.local_size > 1:
        torch.set_num_threads(settings.threads or host.cores_per_rank(world.local_size))
    elif torch.get_num_threads() > host.cores():
        torch.set_num_threads(host.cores())
    if kind in _VENDORS:
        return _open_gpu(kind, settings.precision, world)
    if kind == "xla":
        return _open_xla(settings.precision)
    precision = "fp32" if settings.precision == "auto" else settings.precision
    if kind == "mps":
        # By default it may take 1.7 times the recommended memory, and so swaps where it should fail and retry.
        torch.mps.set_per_process_memory_fraction(1.0)
        return Device(torch.device("mps"), "mps (Apple GPU)", precision, torch.mps.recommended_max_memory())
    host.keep_freed_memory()
    memory = (host.memory_free() + host.memory_used()) // world.local_size
    cpu = Device(torch.device("cpu"), f"cpu ({units.plural(torch.get_num_threads(), 'thread')})", precision, memory)
    # In bf16 the losses depend a little on how a batch is split; but a run against the clock is not repeatable anyway.
    return _in_faster_precision(cpu) if settings.precision == "auto" and settings.time and world.size == 1 else cpu


def in_shared_precision(device: Device, world: ProcessGroup) -> Device:
    """Return the device in a precision that every rank has. Only fp16 scales its gradients, so they must not mix."""
    chosen = world.all_gather_object(device.precision)
    shared = next(precision for precision in ("fp32", "fp16", "bf16") if precision in chosen)
    return device if shared == device.precision else replace(device, precision=shared)


def _open_gpu(kind: str, precision: str, world: ProcessGroup) -> Device:
    module = torch.get_device_module(kind)
    # A scheduler may show each rank only its own GPU. Ranks that end up sharing one are refused, by its UUID.
    index = world.local_rank % count(kind)
    module.set_device(index)
    if kind == "cuda":  # cuDNN's attention can give NaN gradients under a mask (pytorch/pytorch#196678)
        torch.backends.cuda.enable_cudnn_sdp(False)
    if precision == "auto":
        has_bf16 = kind == "xpu" or module.is_bf16_supported(including_emulation=False)
        precision = "bf16" if has_bf16 else "fp16"
    properties = module.get_device_properties(index)
    uuid = getattr(properties, "uuid", None)
    name = f"{kind} ({properties.name}, {units.size(properties.total_memory)})"
    return Device(torch.device(kind, index), name, precision, properties.total_memory, uuid and str(uuid))


def _in_faster_precision(cpu: Device) -> Device:
    """Return the CPU in bf16 if that is clearly faster. Without AVX-512 it is so slow that even timing it hurts."""
    if torch.backends.cpu.get_cpu_capability() != "AVX512":
        return cpu
    halved = replace(cpu, precision="bf16")
    return halved if halved.matmul_rate > 1.5 * cpu.matmul_rate else cpu


def _open_xla(precision: str) -> Device:
    torch_device, hardware, mesh = xla.open_mesh()
    if precision == "auto":
        precision = "bf16" if hardware == "TPU" else "fp32"
    # SPMD hides the chips' memory, so the probe step is what finds the limit.
    return Device(torch_device, f"xla ({mesh.size()} × {hardware})", precision, host.memory_limit(), mesh=mesh)


def _complaint(kind: str, named: bool, processes: int | None) -> str | None:
    """Try a device. Returns None if it works, and otherwise what torch says about it."""
    if kind == "xla":
        if not importlib.util.find_spec("torch_xla"):
            return "torch_xla is not installed"
        return (
            None if named or os.environ.get("PJRT_DEVICE") == "TPU" or importlib.util.find_spec("libtpu") else "no TPU"
        )
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            if torch.get_device_module(kind).is_available():
                # A parent must not open the GPU: in exclusive mode, its worker could then not.
                if (processes or count(kind)) == 1:
                    index = launchers.detect().local_rank % count(kind)
                    torch.ones(1, device=torch.device(kind, index)).add(1).item()
                return None
        except RuntimeError as error:
            return first_line(error)
    return first_line(Exception(caught[0].message)) if caught else "no device found"
