"""The hardware that a run is planned for: what is here, or GPUs that `--plan-for` names."""

import re
from typing import NamedTuple

import torch

from maskwright import units
from maskwright.config.schema import Settings
from maskwright.errors import InputError
from maskwright.runtime import gpus
from maskwright.runtime.context import RunContext
from maskwright.runtime.device import Device

# Of a data sheet's peak, in a large matrix product. A guess.
_MATMUL_SHARE = 0.7


class Hardware(NamedTuple):
    device: Device
    processes: int
    # One device's operations a second, in a large matrix product.
    flops: float


def here(context: RunContext) -> Hardware:
    return Hardware(context.device, context.replicas.size, context.device.matmul_rate)


def named(text: str, settings: Settings) -> Hardware:
    """Return the GPUs of a text such as `8xh100`, as their data sheet describes them."""
    match = re.fullmatch(r"(?:(\d{1,5})\s*[x×*]\s*)?(.+)", text.strip().lower())
    sheets = {_key(name): (name, sheet) for name, sheet in gpus.DATA_SHEETS.items()}
    if not match or _key(match[2]) not in sheets or not int(match[1] or 1):
        names = ", ".join(name.lower().replace(" ", "-") for name in gpus.DATA_SHEETS)
        message = f"--plan-for {text!r} names no number and kind of GPU that is known here."
        raise InputError("bad-setting", message, f"Write it like 8xh100, with one of {names}.")
    name, sheet = sheets[_key(match[2])]
    memory = sheet.gigabytes * 10**9
    precision = settings.precision if settings.precision != "auto" else "bf16" if sheet.has_bf16 else "fp16"
    if precision == "fp32":
        raise InputError("bad-setting", "--plan-for knows a GPU's speed only in 16 bits.", "Drop precision=fp32.")
    device = Device(torch.device("cuda"), f"{name} ({units.size(memory)})", precision, memory)
    return Hardware(device, int(match[1] or 1), _MATMUL_SHARE * sheet.teraflops * 1e12)


def _key(name: str) -> str:
    return re.sub(r"[\W_]", "", name.lower())
