"""`doctor`: the machine, its devices and the launcher."""

import platform
from pathlib import Path

from maskwright import files, units
from maskwright.config.schema import Settings
from maskwright.errors import InputError
from maskwright.results import Checkup
from maskwright.run.session import open_session
from maskwright.runtime import gpus, host, launchers
from maskwright.runtime.process_group import ProcessGroup
from maskwright.telemetry.events import Finding
from maskwright.version import __version__


def doctor() -> Checkup:
    """Report what `pretrain` would run on, and anything that would make it refuse."""
    launch = launchers.detect()
    kind = "cpu"
    with open_session() as session:
        session.announce_torch()
        import torch

        from maskwright.runtime import device

        try:
            kind = device.choose_kind("auto", session.log)
            launchers.check(None)
        except InputError as error:
            session.log.emit(Finding(error.code, "error", error.message, error.fix))
        opened = device.open_device(kind, Settings(), ProcessGroup(launch))
        rate = opened.matmul_rate
    machine = {
        "software": f"Maskwright {__version__}, torch {torch.__version__}, Python {platform.python_version()}",
        "system": f"{platform.system()} {platform.machine()}, {units.plural(host.cores(), 'core')}",
        "memory": units.size(host.memory_limit()),
        "disk": f"{units.size(files.free_bytes(Path()))} free here",
        "gpus": ", ".join(gpu.name for gpu in gpus.installed()) or "none found",
        "device": f"{device.count(kind)} × {opened.name}, {opened.precision}, {rate / 1e9:,.0f} GFLOP/s measured",
        "launcher": f"{launch.launcher}, rank {launch.rank} of {launch.size}",
    }
    return Checkup(machine, list(session.history.findings.values()))
