"""Finds the machine's GPUs without torch, and explains why torch cannot use one."""

import contextlib
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

PCI_DEVICES = Path("/sys/bus/pci/devices")
_VISIBILITY = {
    "NVIDIA": ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"),
    "AMD": ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
    "Intel": ("ZE_AFFINITY_MASK",),
}
_HIDING_VALUES = ("", "-1", "none", "void", "NoDevFiles")
_SLURM_GPU_VARIABLES = ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE")
_PLATFORMS = {"NVIDIA": "CUDA", "AMD": "ROCm", "Intel": "XPU"}
# The oldest NVIDIA driver series for each major version of CUDA.
_OLDEST_DRIVER = {"11": 450, "12": 525, "13": 580}
_PCI_VENDORS = {"0x10de": "NVIDIA", "0x1002": "AMD", "0x8086": "Intel"}
_PCI_DISPLAY_CLASS = "0x03"


class DataSheet(NamedTuple):
    # Dense, in 16 bits.
    teraflops: int
    gigabytes: int
    has_bf16: bool = True


# From the makers. A device is the first one whose words its name has.
DATA_SHEETS = {
    "H100 PCIe": DataSheet(756, 80),
    "H100 NVL": DataSheet(835, 94),
    "H100": DataSheet(989, 80),
    "H200 NVL": DataSheet(835, 141),
    "H200": DataSheet(989, 141),
    "B200": DataSheet(2250, 180),
    "A100 40GB": DataSheet(312, 40),
    "A100": DataSheet(312, 80),
    "L40S": DataSheet(362, 48),
    "L4": DataSheet(121, 24),
    "V100": DataSheet(125, 16, has_bf16=False),
    "T4": DataSheet(65, 16, has_bf16=False),
    "MI300X": DataSheet(1307, 192),
}


@dataclass(frozen=True)
class Gpu:
    vendor: str
    name: str
    integrated: bool = False
    # NVIDIA's version, if nvidia-smi lists the GPU.
    driver: str = ""


@dataclass(frozen=True)
class TorchBuild:
    """The installed torch, and the GPU platforms that it was built for."""

    version: str
    cuda: str | None
    rocm: str | None
    xpu: bool
    # What torch said when it tried the device.
    complaint: str = ""


def installed() -> list[Gpu]:
    """Return the GPUs that the vendors' tools list, and those on the PCI bus whose vendor's tool lists none."""
    listed = _from_tools()
    listed_vendors = {gpu.vendor for gpu in listed}
    return listed + [gpu for gpu in _from_pci_bus() if gpu.vendor not in listed_vendors]


def hidden_by(gpu: Gpu) -> str | None:
    """Return the deliberate setting that hides this GPU, if any."""
    for variable in _VISIBILITY[gpu.vendor]:
        # The container toolkit also sets this to `void` once it has passed GPUs in through CDI.
        if variable == "NVIDIA_VISIBLE_DEVICES" and gpu.driver:
            continue
        if os.environ.get(variable) in _HIDING_VALUES:
            return f"{variable}={os.environ[variable]!r}"
    if "SLURM_JOB_ID" in os.environ and not any(name in os.environ for name in _SLURM_GPU_VARIABLES):
        return "a SLURM job that asked for no GPU"
    return None


def why_unusable(gpu: Gpu, build: TorchBuild) -> tuple[str, str]:
    """Return the likely reason that this torch cannot use the GPU, and the fix."""
    platform = _PLATFORMS[gpu.vendor]
    built_for = {"CUDA": build.cuda, "ROCm": build.rocm, "XPU": build.xpu}
    if not built_for[platform]:
        kind = f"not a {platform} build" if any(built_for.values()) else "a CPU-only build"
        return f"torch {build.version} is {kind}", f"Install torch's {platform} build (see pytorch.org)."
    if re.search("no kernel image|not compatible|invalid device function", build.complaint):
        return (
            f"the card is too old (or too new) for torch {build.version}, which has no kernels for it",
            f"Install a torch built for another {platform} version; older cards need CUDA 12.6.",
        )
    if gpu.vendor == "NVIDIA" and build.cuda:
        needed = _OLDEST_DRIVER.get(_major(build.cuda), 0)
        knows_driver = gpu.driver[:1].isdigit()
        if "too old" in build.complaint or (knows_driver and int(_major(gpu.driver)) < needed):
            return (
                f"its driver {gpu.driver} is too old for CUDA {build.cuda}",
                f"Update the driver to {needed} or newer, or install a torch built for an older CUDA.",
            )
    complaint = build.complaint or "no device found"
    return f"its driver does not answer ({complaint})", "Install or reload the GPU driver."


def _major(version: str) -> str:
    return version.split(".")[0]


def _from_tools() -> list[Gpu]:
    """Return the GPUs that nvidia-smi, rocm-smi and xpu-smi list."""
    found = []
    for line in _ask("nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader").splitlines():
        name, _, driver = line.partition(",")
        if re.search(r"NVIDIA(?!-SMI)|GeForce|Tesla|Quadro|RTX|GTX", name) or re.match(r"\s*\d+\.\d", driver):
            found.append(Gpu("NVIDIA", name.strip(" |"), driver=driver.strip()))
    for name in re.findall(r"Card [Ss]eries:\s*(.+)", _ask("rocm-smi", "--showproductname")):
        found.append(Gpu("AMD", name.strip(), integrated=bool(re.search(r"Graphics|\d{3}M\b", name))))
    for name in re.findall(r"Device Name:\s*([^|\n]+)", _ask("xpu-smi", "discovery")):
        found.append(Gpu("Intel", name.strip(), integrated=not re.search(r"Data Center|[AB]\d{2,3}", name)))
    return found


def _ask(program: str, *arguments: str) -> str:
    """Return a program's output, or an empty string if it is missing, fails or hangs."""
    if path := shutil.which(program):
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            answer = subprocess.run([path, *arguments], capture_output=True, text=True, timeout=20, check=True)
            return answer.stdout
    return ""


def _from_pci_bus() -> list[Gpu]:
    """Return the GPUs on the PCI bus, or none in a container that sees its host's bus but not its devices."""
    in_container = Path("/.dockerenv").exists() or "KUBERNETES_SERVICE_HOST" in os.environ
    if in_container and not any(Path("/dev", name).exists() for name in ("nvidiactl", "kfd", "dri")):
        return []
    found = []
    for device in sorted(PCI_DEVICES.glob("*")):
        with contextlib.suppress(OSError, ValueError):
            device_class = (device / "class").read_text().strip()
            vendor_id = (device / "vendor").read_text().strip()
            vendor = _PCI_VENDORS.get(vendor_id)
            if vendor and device_class.startswith(_PCI_DISPLAY_CLASS):
                found.append(Gpu(vendor, f"{vendor} GPU at {device.name}", _is_integrated(vendor, device)))
    return found


def _is_integrated(vendor: str, device: Path) -> bool:
    if vendor == "Intel":
        return ":00:" in device.name  # integrated graphics sit on the root bus
    if vendor == "AMD":
        return not (device / "mem_info_vram_vendor").exists()  # only discrete cards name a memory maker
    return False


def data_sheet(device_name: str) -> DataSheet | None:
    words = set(re.split(r"\W+", device_name))
    return next((sheet for name, sheet in DATA_SHEETS.items() if words >= set(name.split())), None)
