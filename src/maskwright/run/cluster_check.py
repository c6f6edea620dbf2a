"""Checks a launcher's job before it trains: each rank's machine, the shared folder, and the network."""

import contextlib
import platform
import socket
import statistics
import time
from collections import Counter
from pathlib import Path

import torch
import torch.distributed as dist

from maskwright import units
from maskwright.errors import InputError
from maskwright.results import RankCheckup
from maskwright.runtime import rendezvous
from maskwright.runtime.context import RunContext
from maskwright.storage import files
from maskwright.telemetry.events import Finding
from maskwright.version import __version__

_SCRATCH = ".maskwright-doctor"
# All are guesses.
_JOIN_SECONDS = 40
_CLOCK_SECONDS = 2
_SLOW_SHARE = 0.7
_ALL_REDUCE_BYTES = 32 << 20


def check(context: RunContext, folder: Path) -> tuple[list[RankCheckup], float]:
    """Return every rank's facts and the all-reduce's bytes a second. Whatever is amiss is logged as a finding."""
    device = context.device
    world = context.world
    # Apart from the folder's own files, since a run may be going on there.
    scratch = folder / _SCRATCH
    try:
        scratch.mkdir(exist_ok=True)
    except OSError as error:
        raise files.unwritable(folder, error) from None
    me = rendezvous.Member(socket.gethostname(), device.name, device.uuid, {})
    try:
        with rendezvous.joined(context, me, device.kind, scratch, _JOIN_SECONDS) as members, world.sharing_errors():
            apart = rendezvous.ranks_without_folder(context, scratch)
            ranks = _facts(context, apart)
            for finding in findings(ranks, folder, compare_speeds=device.kind != "cpu"):
                context.log.emit(finding)
            try:
                rendezvous.check_members(members)
            except InputError as error:
                context.log.emit(Finding(error.code, "error", error.message, error.fix))
                return ranks, float("nan")
            return ranks, _all_reduce_rate(context)
    finally:
        with contextlib.suppress(OSError):
            scratch.rmdir()


def _facts(context: RunContext, without_folder: list[int]) -> list[RankCheckup]:
    world = context.world
    world.barrier()
    clocks = world.all_gather_object(time.time())
    own = RankCheckup(
        rank=world.rank,
        host=socket.gethostname(),
        device=context.device.name,
        precision=context.device.precision,
        software=software(),
        gflops=round(context.device.matmul_rate / 1e9),
        clock_offset=round(clocks[world.rank] - _usual_clock(clocks), 3),
        sees_folder=world.rank not in without_folder,
    )
    return world.all_gather_object(own)


def _usual_clock(clocks: list[float]) -> float:
    """Return the median; of two clocks, rank 0's."""
    return statistics.median_low(clocks) if len(clocks) > 2 else clocks[0]


def software() -> str:
    return f"Maskwright {__version__}, torch {torch.__version__}, Python {platform.python_version()}"


def findings(ranks: list[RankCheckup], folder: Path, compare_speeds: bool) -> list[Finding]:
    """Name the ranks that differ from most. CPUs are shared, so their speeds are too noisy to compare."""
    found = []

    def report(code: str, odd: list[RankCheckup], problem: str, fix: str) -> None:
        hosts = ", ".join(dict.fromkeys(rank.host for rank in odd))
        message = f"On {hosts} ({units.ranks([rank.rank for rank in odd])}), {problem}."
        found.append(Finding(code, "warning", message, fix, subject=problem))

    for fact, fix in (("software", "Install the same versions everywhere."), ("device", "The slowest sets the pace.")):
        usual, _ = Counter(getattr(rank, fact) for rank in ranks).most_common(1)[0]
        if odd := [rank for rank in ranks if getattr(rank, fact) != usual]:
            report("rank-mismatch", odd, f"the {fact} is {getattr(odd[0], fact)}; elsewhere it is {usual}", fix)
    usual_speed = statistics.median_high(rank.gflops for rank in ranks)
    if compare_speeds and (odd := [rank for rank in ranks if rank.gflops < _SLOW_SHARE * usual_speed]):
        problem = f"the device computes {odd[0].gflops:,} GFLOP/s; others, {usual_speed:,}"
        report("slow-rank", odd, problem, "Look for throttling, or another program on it.")
    if odd := [rank for rank in ranks if abs(rank.clock_offset) > _CLOCK_SECONDS]:
        problem = f"the clock is {odd[0].clock_offset:+.0f} s off"
        report("clock", odd, problem, "Synchronise it; until then, `status` may misjudge whether a run is alive.")
    if odd := [rank for rank in ranks if not rank.sees_folder]:
        fix = "Put --out on a disk that all hosts share, or in a bucket."
        report("unshared-folder", odd, f"{folder.absolute()} is not rank 0's folder", fix)
    return found


def _all_reduce_rate(context: RunContext) -> float:
    """Return how many bytes of gradients a second the ranks can sum, at the best of three tries."""
    device = context.device
    values = torch.zeros(_ALL_REDUCE_BYTES // 4, device="cpu" if device.kind == "xla" else device.torch_device)
    seconds = []
    for _ in range(3):
        context.world.barrier()
        began = time.perf_counter()
        with context.world.collective():
            dist.all_reduce(values)
            values[0].item()
        seconds.append(time.perf_counter() - began)
    return context.world.broadcast_object(_ALL_REDUCE_BYTES / min(seconds))
