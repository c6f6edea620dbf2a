"""`doctor`: the machine, its devices, the launcher and its cluster."""

import math
import os
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from maskwright import units
from maskwright.config.schema import Settings
from maskwright.errors import MaskwrightError, Stopped
from maskwright.results import Checkup, RankCheckup
from maskwright.run.session import Session, open_session
from maskwright.runtime import gpus, host, launchers
from maskwright.runtime.context import RunContext
from maskwright.runtime.process_group import ConnectionLost, ProcessGroup
from maskwright.storage import files, output_folder
from maskwright.storage.files import StrPath
from maskwright.telemetry.events import Finding
from maskwright.telemetry.log import Log

# With the wait for the ranks, this keeps a check whose collective hangs under a minute.
_CHECK_SECONDS = 55


def doctor(out: StrPath | None = None) -> Checkup:
    """Report what `pretrain` would run on, and anything that would make it refuse.

    Under a launcher it checks all ranks, and whether they share the folder `out`, by default the current one.
    """
    folder = Path(out or ".").expanduser()
    launch = launchers.detect()
    kind = "cpu"
    ranks: list[RankCheckup] = []
    network = {}
    with open_session() as session:
        session.announce_torch()
        from maskwright.run import cluster_check
        from maskwright.runtime import device, xla

        with _errors_as_findings(session.log):
            kind = device.choose_kind("auto", session.log)
        is_one_job = False
        with _errors_as_findings(session.log):
            launchers.check(None)
            launch = xla.place(launch, None) if kind == "xla" else launch
            is_one_job = launch.size > 1
        world = ProcessGroup(launch)
        context = RunContext(world, session.log, session.stop, device.open_device(kind, Settings(), world))
        rate = context.device.matmul_rate
        if is_one_job:
            with _errors_as_findings(session.log), output_folder.created(folder), _time_limit(session):
                ranks, bytes_per_second = cluster_check.check(context, folder)
                if math.isfinite(bytes_per_second):
                    network["all-reduce"] = f"{units.size(bytes_per_second)} of gradients a second"
    opened = context.device
    machine = {
        "software": cluster_check.software(),
        "system": f"{platform.system()} {platform.machine()}, {units.plural(host.cores(), 'core')}",
        "memory": units.size(host.memory_limit()),
        "disk": f"{units.size(files.free_bytes(folder))} free {f'in {out}' if out else 'here'}",
        "gpus": ", ".join(gpu.name for gpu in gpus.installed()) or "none found",
        "device": f"{device.count(kind)} × {opened.name}, {opened.precision}, {rate / 1e9:,.0f} GFLOP/s measured",
        "launcher": f"{launch.launcher}, rank {launch.rank} of {launch.size}",
    }
    return Checkup(machine | network, list(session.history.findings.values()), ranks)


@contextmanager
def _errors_as_findings(log: Log) -> Iterator[None]:
    try:
        yield
    except Stopped:
        raise
    except MaskwrightError as error:
        log.emit(Finding(error.code, "error", error.message, error.fix))
    except ConnectionLost as lost:
        log.emit(Finding("missing-rank", "error", f"A rank left during the check: {lost}.", "See its own output."))


@contextmanager
def _time_limit(session: Session) -> Iterator[None]:
    """End the process if the block hangs, as a collective does behind a firewall. It cannot be interrupted."""

    def give_up() -> None:
        message = f"The ranks met, but did not finish a collective within {_CHECK_SECONDS} s."
        fix = "Open the ports between the hosts, or name their network in GLOO_SOCKET_IFNAME and NCCL_SOCKET_IFNAME."
        session.on_fatal(MaskwrightError("stalled", message, fix))
        os._exit(MaskwrightError.exit_status)

    timer = threading.Timer(_CHECK_SECONDS, give_up)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()
