"""Runs a request in one process per local device, by way of torchrun's own agent.

The workers get the request, and leave their outcomes, in a temporary folder that only this user can open.
"""

import contextlib
import logging
import os
import pickle
import signal
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import psutil

from maskwright.errors import MaskwrightError
from maskwright.planning.request import RunRequest
from maskwright.results import Trained
from maskwright.run.session import Session
from maskwright.runtime.signals import StopFlag
from maskwright.storage import files

_WORKER = "maskwright.run.worker"
# A rank creates this file when it ends a stalled job.
GAVE_UP = "gave-up"


def run_workers(request: RunRequest, processes: int, session: Session) -> Trained:
    """Run the request in this many processes. Returns rank 0's result, or raises the error that caused the others."""
    session.log.stage(f"starting {processes} processes")
    session.log.speaks = False
    with files.temporary_folder() as folder:
        (folder / "request").write_bytes(pickle.dumps(request))
        exit_codes = _run_agent(folder, processes, session.stop)
        outcomes = [pickle.loads(path.read_bytes()) for path in sorted(folder.glob("outcome-*"))]
    if errors := [outcome for outcome in outcomes if isinstance(outcome, MaskwrightError)]:
        cause = min(errors, key=lambda error: (error.told_elsewhere, error.code == "missing-rank"))
        cause.told_elsewhere = False
        raise cause
    if outcomes and 0 not in exit_codes:
        result: Trained = outcomes[0]
        return result
    session.stop.check("starting")
    endings = "; ".join(f"rank {rank}: {_ending(code)}" for rank, code in exit_codes.items())
    raise MaskwrightError("killed", f"The job's processes ended early ({endings}).", "Repeat the command to resume.")


def _ending(exit_code: int) -> str:
    return signal.Signals(-exit_code).name if exit_code < 0 else f"exit {exit_code}"


def _run_agent(folder: Path, processes: int, stop: StopFlag) -> dict[int, int]:
    """Run the worker as each rank. Returns the exit codes of the ranks that failed."""
    from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
    from torch.distributed.launcher.api import LaunchConfig, elastic_launch

    config = LaunchConfig(
        min_nodes=1,
        max_nodes=1,
        nproc_per_node=processes,
        run_id=uuid.uuid4().hex,
        rdzv_backend="c10d",
        rdzv_endpoint="127.0.0.1:0",
        local_addr="127.0.0.1",
        max_restarts=0,
        logs_specs=DefaultLogsSpecs(str(folder / "logs")),
    )
    if sys.platform == "linux":
        os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    logging.disable(logging.ERROR)  # the agent logs a page for every failure; the ranks have said it in a line
    # Off the main thread the agent installs no signal handlers, and so does not kill a rank that is still saving.
    with ThreadPoolExecutor(1) as thread:
        job = thread.submit(elastic_launch(config, sys.executable), "-m", _WORKER, str(folder))
        seconds_since_stall = 0.0
        while not wait([job], timeout=0.2).done:
            if (folder / GAVE_UP).exists():
                seconds_since_stall += 0.2
            if seconds_since_stall > 3:  # a frozen rank would otherwise get the agent's 30 seconds of grace
                _signal_ranks(folder, signal.SIGKILL)
            elif stop.signal:
                _signal_ranks(folder, signal.SIGTERM)
    logging.disable(logging.NOTSET)
    try:
        job.result()
    except ChildFailedError as error:
        return {rank: failure.exitcode for rank, failure in error.failures.items()}
    return {}


def _signal_ranks(folder: Path, number: int) -> None:
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if child.cmdline()[-2:] == [_WORKER, str(folder)]:
                child.send_signal(number)
