"""One process per local device, started by torchrun's own agent."""

import contextlib
import logging
import os
import signal
import sys
import uuid
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import psutil
from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from maskwright.runtime.signals import StopFlag

# A rank creates this file when it ends a stalled job.
GAVE_UP = "gave-up"


def run(module: str, folder: Path, processes: int, stop: StopFlag) -> dict[int, int]:
    """Run `python -m module folder` as each rank. Returns the exit codes of the ranks that failed."""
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
        job = thread.submit(elastic_launch(config, sys.executable), "-m", module, str(folder))
        seconds_since_stall = 0.0
        while not wait([job], timeout=0.2).done:
            if (folder / GAVE_UP).exists():
                seconds_since_stall += 0.2
            if seconds_since_stall > 3:  # a frozen rank would otherwise get the agent's 30 seconds of grace
                _signal_ranks(module, folder, signal.SIGKILL)
            elif stop.signal:
                _signal_ranks(module, folder, signal.SIGTERM)
    logging.disable(logging.NOTSET)
    try:
        job.result()
    except ChildFailedError as error:
        return {rank: failure.exitcode for rank, failure in error.failures.items()}
    return {}


def _signal_ranks(module: str, folder: Path, number: int) -> None:
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            if child.cmdline()[-2:] == [module, str(folder)]:
                child.send_signal(number)
