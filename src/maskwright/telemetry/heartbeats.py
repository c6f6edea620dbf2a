"""Each rank's sign of life: a small file that says what it is doing, rewritten twice a second."""

import contextlib
import json
import socket
import time
from dataclasses import asdict, dataclass
from pathlib import Path

import psutil

from maskwright import files

FOLDER = ".heartbeats"
# Allows for a slow shared file system and for clocks that differ.
SILENT_SECONDS = 30


@dataclass(frozen=True)
class Heartbeat:
    rank: int
    ranks: int
    host: str
    pid: int
    started: float
    time: float
    stage: str
    step: int
    # Seconds since the work last advanced, and whether it is waiting for other ranks.
    idle: float
    waiting: bool
    memory: int
    memory_limit: int

    def describe(self) -> str:
        return f"rank {self.rank} (process {self.pid} on {self.host}), last seen {self.stage}"

    def stuck(self, timeout: float) -> bool:
        return not self.waiting and self.idle > timeout / 2

    def is_alive(self) -> bool:
        if self.host != socket.gethostname():
            return time.time() - self.time < SILENT_SECONDS
        try:
            process = psutil.Process(self.pid)
            # A younger process has only inherited the number.
            return process.status() != psutil.STATUS_ZOMBIE and process.create_time() < self.time + 2
        except psutil.Error:
            return False


def write(run: Path, heartbeat: Heartbeat) -> None:
    (run / FOLDER).mkdir(exist_ok=True)
    files.write_atomically(_path(run, heartbeat.rank), json.dumps(asdict(heartbeat)), durable=False)


def remove(run: Path, rank: int) -> None:
    with contextlib.suppress(OSError):
        _path(run, rank).unlink()
        (run / FOLDER).rmdir()


def read(run: Path) -> list[Heartbeat]:
    """By rank, without those left by an earlier job of another size."""
    found = []
    for path in (run / FOLDER).glob("rank-*.json"):
        with contextlib.suppress(OSError, ValueError, TypeError):
            found.append(Heartbeat(**json.loads(path.read_bytes())))
    ranks = max(found, key=lambda beat: beat.time).ranks if found else 0
    return sorted((beat for beat in found if beat.ranks == ranks), key=lambda beat: beat.rank)


def _path(run: Path, rank: int) -> Path:
    return run / FOLDER / f"rank-{rank}.json"
