"""Joining the ranks into one process group, saying all the while who is still missing."""

import contextlib
import itertools
import json
import os
import socket
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch.distributed as dist

from maskwright import files, units
from maskwright.errors import InputError, MaskwrightError
from maskwright.runtime.context import RankContext

ADDRESS_FILE = ".rendezvous"
# The watchdog, which can name the culprit, ends a stalled job long before this.
_NEVER = timedelta(days=7)
# torchrun's store outlives a job, and one process may join several in turn.
_JOINS = itertools.count()


@dataclass(frozen=True)
class Member:
    host: str
    device: str
    uuid: str | None
    request: dict[str, Any]


@contextmanager
def joined(context: RankContext, me: Member, device: str, folder: Path, timeout: float) -> Iterator[None]:
    """Form the process group for the duration of the block, and refuse ranks that do not belong together."""
    world = context.world
    log = context.log
    deadline = time.monotonic() + timeout
    log.stage(f"waiting for the {world.size} ranks that {world.launch.launcher} started")
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    store = dist.PrefixStore(f"maskwright/{attempt}/{next(_JOINS)}", _store(context, folder, deadline, timeout))
    if store.add(f"claimed/{world.rank}", 1) > 1:
        message = f"Two processes claim to be rank {world.rank} of the job in {folder}."
        raise InputError("launcher-conflict", message, "Start each rank once, and give each job its own --out.")
    store.set(f"member/{world.rank}", json.dumps(asdict(me)))
    try:
        members = _roll_call(store, context, deadline, timeout)
        # torch hands gradients to the device's own library (NCCL, XCCL) and everything else to gloo.
        backend = dist.get_default_backend_for_device(device)
        dist.init_process_group(backend, store=store, rank=world.rank, world_size=world.size, timeout=_NEVER)
        world.group = dist.new_group(backend="gloo", timeout=_NEVER)
    except dist.DistError:
        message = f"Rank {world.rank} lost its connection to rank 0 before the job had formed."
        raise MaskwrightError("missing-rank", message, "Rank 0's output gives the cause.") from None
    finally:
        if world.is_main:
            (folder / ADDRESS_FILE).unlink(missing_ok=True)
    with world.sharing_errors():
        log.note("\n".join(_table(members)))
        check_members(members)
    try:
        yield
    finally:
        if world.in_lockstep:
            dist.destroy_process_group()


def check_members(members: list[Member]) -> None:
    owners: dict[tuple[str, str], int] = {}
    for rank, member in enumerate(members):
        if member.uuid and (first := owners.setdefault((member.host, member.uuid), rank)) != rank:
            raise InputError(
                "shared-device",
                f"Ranks {first} and {rank} on {member.host} both have the GPU {member.uuid}.",
                "Start one rank per GPU and let each see them all, as in `srun --ntasks-per-node=8 --gpus-per-node=8`.",
            )
        ours = members[0].request
        theirs = member.request
        if keys := [key for key in ours | theirs if ours.get(key) != theirs.get(key)]:
            differences = "; ".join(f"{key} is {ours.get(key)} and {theirs.get(key)}" for key in keys)
            message = f"Ranks 0 and {rank} were given different settings: {differences}."
            raise InputError(
                "rank-mismatch", message, "Give every rank the same command, files and Maskwright version."
            )


def _table(members: list[Member]) -> list[str]:
    width = max(4, *(len(member.host) for member in members))
    rows = [f"{rank:>4}  {member.host:{width}}  {member.device}" for rank, member in enumerate(members)]
    return [f"rank  {'host':{width}}  device", *rows]


def _store(context: RankContext, folder: Path, deadline: float, timeout: float) -> dist.Store:
    """Connect to rank 0's store: at MASTER_ADDR and MASTER_PORT, or at the address that it leaves in the folder."""
    world = context.world
    log = context.log
    host = os.environ.get("MASTER_ADDR")
    port = int(os.environ.get("MASTER_PORT", 0))
    if world.is_main and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        try:
            server = dist.TCPStore(host or "localhost", port, is_master=True, wait_for_workers=False, timeout=_NEVER)
        except dist.DistError:
            message = f"Rank 0 cannot listen on port {port}: another job, or another rank 0, has it."
            raise InputError("launcher-conflict", message, "Unset MASTER_PORT, or choose another.") from None
        alone_on_host = world.local_size == world.size
        address = [host or ("127.0.0.1" if alone_on_host else socket.gethostname()), server.port]
        files.write_atomically(folder / ADDRESS_FILE, json.dumps(address))
        return server
    started = time.monotonic()
    while time.monotonic() < deadline:
        # A file left by an earlier job names a closed port, so it is read again until rank 0 has replaced it.
        with contextlib.suppress(OSError, ValueError, dist.DistError):
            target = (host, port) if host and port else tuple(json.loads((folder / ADDRESS_FILE).read_bytes()))
            socket.create_connection(target, timeout=2).close()
            log.speaks = world.is_main
            return dist.TCPStore(target[0], target[1], timeout=timedelta(seconds=max(10, timeout)))
        log.speaks = world.is_main or (world.rank == 1 and time.monotonic() - started > 5)
        log.beat("no word from rank 0 yet")
        context.check_stop()
        time.sleep(0.1)
    raise MaskwrightError(
        "missing-rank",
        f"Rank {world.rank} found no rank 0 within {units.duration(timeout)}.",
        f"See whether rank 0 started. All ranks must see the same {folder}, and reach rank 0's host (or MASTER_ADDR).",
    )


def _roll_call(store: dist.Store, context: RankContext, deadline: float, timeout: float) -> list[Member]:
    """Wait until every rank has described itself, and return the descriptions."""
    world = context.world
    absent = list(range(world.size))
    while absent := [rank for rank in absent if not store.check([f"member/{rank}"])]:
        present = [rank for rank in range(world.size) if rank not in absent]
        if time.monotonic() > deadline:
            raise MaskwrightError(
                "missing-rank",
                f"After {units.duration(timeout)}, {units.ranks(absent)} had not joined; {units.ranks(present)} had.",
                "Look at the absent ranks' output, and check that they can reach rank 0's host.",
            )
        context.log.beat(f"joined: {units.ranks(present)}; missing: {units.ranks(absent)}")
        context.check_stop()
        time.sleep(0.1)
    return [Member(**json.loads(store.get(f"member/{rank}"))) for rank in range(world.size)]
