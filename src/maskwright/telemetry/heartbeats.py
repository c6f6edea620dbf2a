"""Each rank's sign of life: a small file that says what it is doing, rewritten twice a second."""

import contextlib
import json
import socket
import time
from dataclasses import asdict, dataclass
from pathlib import Path

from maskwright.storage import files

FOLDER = ".heartbeats"
# Allows for a slow shared file system and for clocks that differ. A guess.
SILENT_SECONDS = 30
# Allows for a process's creation time being imprecise. A guess.
_CREATION_SLACK_SECONDS = 2


@dataclass(frozen=True)
class Heartbeat:
    """What one rank was doing when it last reported."""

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
        """Return the rank, its process and its stage, for use in a message."""
        return f"rank {self.rank} (process {self.pid} on {self.host}), last seen {self.stage}"

    def stuck(self, timeout: float) -> bool:
        """Return whether the rank has been idle for over half the timeout, without waiting for other ranks."""
        return not self.waiting and self.idle > timeout / 2

    def is_alive(self) -> bool:
        """Return whether the process still runs; on another host, whether its heartbeat is recent."""
        if self.host != socket.gethostname():
            return time.time() - self.time < SILENT_SECONDS
        import psutil  # `import maskwright` loads this module, and serving does without psutil

        try:
            process = psutil.Process(self.pid)
            # A process that is younger than the heartbeat has only inherited its id.
            is_the_same = process.create_time() < self.time + _CREATION_SLACK_SECONDS
            return is_the_same and process.status() != psutil.STATUS_ZOMBIE
        except psutil.Error:
            return False


def write(run: Path, heartbeat: Heartbeat) -> None:
    """Replace the rank's heartbeat file."""
    (run / FOLDER).mkdir(exist_ok=True)
    files.write_atomically(_path(run, heartbeat.rank), json.dumps(asdict(heartbeat)), durable=False)


def remove(run: Path, rank: int) -> None:
    """Delete the rank's heartbeat file, and the folder once it is empty."""
    with contextlib.suppress(OSError):
        _path(run, rank).unlink()
        (run / FOLDER).rmdir()


def read(run: Path) -> list[Heartbeat]:
    """Return the heartbeats in rank order, without those left by an earlier job of another size."""
    found = []
    for path in (run / FOLDER).glob("rank-*.json"):
        with contextlib.suppress(OSError, ValueError, TypeError):
            found.append(Heartbeat(**json.loads(path.read_bytes())))
    newest = max(found, key=lambda beat: beat.time, default=None)
    return sorted((beat for beat in found if newest and beat.ranks == newest.ranks), key=lambda beat: beat.rank)


def _path(run: Path, rank: int) -> Path:
    return run / FOLDER / f"rank-{rank}.json"
