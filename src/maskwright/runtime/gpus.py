"""The GPUs that the machine has, whatever torch can see, and why torch cannot use them."""

import contextlib
import os
import re
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

PCI_DEVICES = Path("/sys/bus/pci/devices")
_VISIBILITY = {
    "NVIDIA": ("CUDA_VISIBLE_DEVICES", "NVIDIA_VISIBLE_DEVICES"),
    "AMD": ("HIP_VISIBLE_DEVICES", "ROCR_VISIBLE_DEVICES", "CUDA_VISIBLE_DEVICES"),
    "Intel": ("ZE_AFFINITY_MASK",),
}


@dataclass(frozen=True)
class Gpu:
    vendor: str
    name: str
    integrated: bool = False
    driver: str = ""


@dataclass(frozen=True)
class TorchBuild:
    version: str
    cuda: str | None
    rocm: str | None
    xpu: bool
    # What torch said when it tried the device.
    complaint: str = ""


def installed() -> list[Gpu]:
    found = _from_tools()
    return found + [gpu for gpu in _from_pci_bus() if gpu.vendor not in {known.vendor for known in found}]


def hidden_by(gpu: Gpu) -> str | None:
    """The deliberate setting that hides this GPU, if any."""
    for variable in _VISIBILITY[gpu.vendor]:
        if os.environ.get(variable) in ("", "-1", "none", "void", "NoDevFiles"):
            return f"{variable}={os.environ[variable]!r}"
    has_gpus = any(name in os.environ for name in ("SLURM_JOB_GPUS", "SLURM_STEP_GPUS", "SLURM_GPUS_ON_NODE"))
    return "a SLURM job that asked for no GPU" if "SLURM_JOB_ID" in os.environ and not has_gpus else None


def why_unusable(gpu: Gpu, build: TorchBuild) -> tuple[str, str]:
    """The reason and the fix."""
    platform, present = {"NVIDIA": ("CUDA", build.cuda), "AMD": ("ROCm", build.rocm), "Intel": ("XPU", build.xpu)}[
        gpu.vendor
    ]
    if not present:
        kind = "a CPU-only build" if not (build.cuda or build.rocm or build.xpu) else f"not a {platform} build"
        return f"torch {build.version} is {kind}", f"Install torch's {platform} build (see pytorch.org)."
    if re.search("no kernel image|not compatible|invalid device function", build.complaint):
        return (
            f"the card is too old (or too new) for torch {build.version}, which has no kernels for it",
            f"Install a torch built for another {platform} version; older cards need CUDA 12.6.",
        )
    if gpu.vendor == "NVIDIA" and build.cuda:
        needed = {"11": 450, "12": 525, "13": 580}.get(build.cuda.split(".")[0], 0)
        if "too old" in build.complaint or (gpu.driver[:1].isdigit() and int(gpu.driver.split(".")[0]) < needed):
            return (
                f"its driver {gpu.driver} is too old for CUDA {build.cuda}",
                f"Update the driver to {needed} or newer, or install a torch built for an older CUDA.",
            )
    return f"its driver does not answer ({build.complaint or 'no device found'})", "Install or reload the GPU driver."


def _from_tools() -> list[Gpu]:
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
    if path := shutil.which(program):
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            answer = subprocess.run([path, *arguments], capture_output=True, text=True, timeout=20, check=True)
            return answer.stdout
    return ""


def _from_pci_bus() -> list[Gpu]:
    """Only cards that this process could open: a container sees its host's bus, but not its devices."""
    found = []
    in_container = Path("/.dockerenv").exists() or "KUBERNETES_SERVICE_HOST" in os.environ
    if in_container and not any(Path("/dev", name).exists() for name in ("nvidiactl", "kfd", "dri")):
        return []
    for device in sorted(PCI_DEVICES.glob("*")):
        with contextlib.suppress(OSError, ValueError):
            kind, maker = ((device / name).read_text().strip() for name in ("class", "vendor"))
            vendor = {"0x10de": "NVIDIA", "0x1002": "AMD", "0x8086": "Intel"}.get(maker)
            if vendor and kind.startswith("0x03"):
                # Intel's integrated graphics sit on the root bus. Only AMD's discrete cards name a memory maker.
                integrated = {"Intel": ":00:" in device.name, "AMD": not (device / "mem_info_vram_vendor").exists()}
                found.append(Gpu(vendor, f"{vendor} GPU at {device.name}", integrated.get(vendor, False)))
    return found
