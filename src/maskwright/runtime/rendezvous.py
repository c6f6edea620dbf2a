"""Joining the ranks into one process group, saying all the while who is still missing."""

import contextlib
import ipaddress
import itertools
import json
import os
import socket
import time
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field, replace
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch.distributed as dist

from maskwright import units
from maskwright.errors import InputError, MaskwrightError, first_line
from maskwright.runtime.context import RankContext
from maskwright.storage import files

ADDRESS_FILE = ".rendezvous"
_GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"
# The watchdog, which can name the culprit, ends a stalled job long before this.
_NEVER = timedelta(days=7)
# One process may join several jobs in turn, on one port.
_JOINS = itertools.count()


@dataclass(frozen=True)
class Member:
    host: str
    device: str
    uuid: str | None
    request: dict[str, Any]
    # Its own, on the way to rank 0.
    address: str = ""


@dataclass(frozen=True)
class _Wait:
    """One rank's wait for the job to form."""

    context: RankContext
    folder: Path
    timeout: float
    began: float = field(default_factory=time.monotonic)

    @property
    def elapsed(self) -> float:
        return time.monotonic() - self.began

    def pause(self, detail: str, message: str, fix: str) -> None:
        """Show the detail for a moment; or if the time is up, raise the error."""
        if self.elapsed > self.timeout:
            raise MaskwrightError("missing-rank", f"After {units.duration(self.timeout)}, {message}.", fix)
        self.context.log.beat(detail)
        self.context.check_stop()
        time.sleep(0.1)

    def pause_for_rank_0(self) -> None:
        fix = (
            f"See whether rank 0 started. Each rank must reach its host, and see its {self.folder} or be given "
            "MASTER_ADDR and MASTER_PORT."
        )
        self.pause("no word from rank 0 yet", f"rank {self.context.world.rank} found no rank 0", fix)


@contextmanager
def joined(context: RankContext, me: Member, device: str, folder: Path, timeout: float) -> Iterator[list[Member]]:
    """Form the process group for the duration of the block, and yield every rank's description."""
    world = context.world
    wait = _Wait(context, folder, timeout)
    context.log.stage(f"waiting for the {world.size} ranks that {world.launch.launcher} started")
    try:
        store, own_address = _connect(wait)
        store, members = _roll_call(store, replace(me, address=own_address), wait)
        _form_groups(store, members, device, context)
    except dist.DistError:
        message = f"Rank {world.rank} lost its connection to rank 0 before the job had formed."
        raise MaskwrightError("missing-rank", message, "Rank 0's output gives the cause.") from None
    finally:
        if world.is_main:
            (folder / ADDRESS_FILE).unlink(missing_ok=True)
    try:
        yield members
    finally:
        if world.in_lockstep:
            dist.destroy_process_group()


def _form_groups(store: dist.Store, members: list[Member], device: str, context: RankContext) -> None:
    world = context.world
    interface = _interface_for_job(members[world.rank].address, [member.address for member in members])
    # Gradients go through the device's own library (NCCL, XCCL), and all else through gloo. XLA exchanges its own.
    backend = "gloo" if device == "xla" else dist.get_default_backend_for_device(device)
    with _gloo_on(interface):
        context.log.beat(f"connecting to the others on {os.environ.get(_GLOO_INTERFACE)}")
        try:
            dist.init_process_group(backend, store=store, rank=world.rank, world_size=world.size, timeout=_NEVER)
            world.group = dist.new_group(backend="gloo", timeout=_NEVER)
        except dist.DistError:
            raise
        except RuntimeError as error:
            message = (
                f"Rank {world.rank} cannot connect to the other ranks on the interface "
                f"{os.environ.get(_GLOO_INTERFACE)}: {first_line(error)}."
            )
            fix = f"Set {_GLOO_INTERFACE} to an interface on which the hosts can reach each other's ports."
            raise MaskwrightError("network", message, fix) from None


def ranks_without_folder(context: RankContext, folder: Path) -> list[int]:
    """Return the ranks that do not see a file which rank 0 writes in the folder."""
    world = context.world
    # A name that nobody has looked for before, since NFS remembers failed look-ups.
    probe = folder / world.broadcast_object(f".{uuid.uuid4().hex}.partial")
    try:
        if world.is_main:
            probe.touch()
        world.barrier()
        return [rank for rank, sees in enumerate(world.all_gather_object(probe.exists())) if not sees]
    except OSError as error:
        raise files.unwritable(folder, error) from None
    finally:
        if world.is_main:
            probe.unlink(missing_ok=True)


def check_members(members: list[Member]) -> None:
    """Refuse ranks that share a GPU, or were given different settings."""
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


def table(members: list[Member]) -> str:
    width = max(4, *(len(member.host) for member in members))
    rows = [f"{rank:>4}  {member.host:{width}}  {member.device}" for rank, member in enumerate(members)]
    return "\n".join([f"rank  {'host':{width}}  device", *rows])


def _uses_agent_store() -> bool:
    return os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True"


def _connect(wait: _Wait) -> tuple[dist.Store, str]:
    """Return rank 0's store, and this rank's address on the way there.

    The store is at MASTER_ADDR and MASTER_PORT, or at one of the addresses that rank 0 leaves in the folder.
    """
    world = wait.context.world
    log = wait.context.log
    host, port = world.launch.address or (os.environ.get("MASTER_ADDR"), int(os.environ.get("MASTER_PORT") or 0))
    if world.is_main:
        server = None if _uses_agent_store() else _serve(port)
        port = server.port if server else port
        hosts = ["127.0.0.1"] if world.local_size == world.size else _own_addresses()
        files.write_atomically(wait.folder / ADDRESS_FILE, json.dumps([(name, port) for name in hosts]))
        if server:
            return server, "127.0.0.1"
    given = [(host, port)] if host and port else []
    while True:
        # A file left by an earlier job names a closed port, so it is read again until rank 0 has replaced it.
        written = [(name, number) for name, number in _written_addresses(wait.folder) if port in (0, number)]
        for target in given + written:
            with contextlib.suppress(OSError, dist.DistError):
                with socket.create_connection(target, timeout=2) as connection:
                    own_address = connection.getsockname()[0]
                log.speaks = world.is_main
                return dist.TCPStore(*target, timeout=timedelta(seconds=max(10, wait.timeout))), own_address
        log.speaks = world.is_main or (world.rank == 1 and wait.elapsed > 5)
        wait.pause_for_rank_0()


def _serve(port: int) -> dist.TCPStore:
    try:
        return dist.TCPStore("localhost", port, is_master=True, wait_for_workers=False, timeout=_NEVER)
    except dist.DistError:
        message = f"Rank 0 cannot listen on port {port}: another job, or another rank 0, has it."
        raise InputError("launcher-conflict", message, "Unset MASTER_PORT, or choose another.") from None


def _written_addresses(folder: Path) -> list[tuple[str, int]]:
    try:
        return [(host, port) for host, port in json.loads((folder / ADDRESS_FILE).read_bytes())]
    except (OSError, ValueError, TypeError):
        return []


def _roll_call(shared: dist.Store, me: Member, wait: _Wait) -> tuple[dist.Store, list[Member]]:
    """Wait until every rank has described itself. Returns this attempt's part of the store, and the descriptions."""
    world = wait.context.world
    attempt = _attempt(shared, wait) if _uses_agent_store() else str(next(_JOINS))
    store = dist.PrefixStore(f"maskwright/{attempt}", shared)
    if store.add(f"claimed/{world.rank}", 1) > 1:
        message = f"Two processes claim to be rank {world.rank} of the job in {wait.folder}."
        raise InputError("launcher-conflict", message, "Start each rank once, and give each job its own --out.")
    store.set(f"member/{world.rank}", json.dumps(asdict(me)))
    absent = list(range(world.size))
    while absent := [rank for rank in absent if not store.check([f"member/{rank}"])]:
        if world.is_main:
            for question in (f"maskwright/question/{rank}" for rank in absent):
                if shared.check([question]):
                    shared.set(f"maskwright/answer/{shared.get(question).decode()}", attempt)
        present = units.ranks([rank for rank in range(world.size) if rank not in absent])
        wait.pause(
            f"joined: {present}; missing: {units.ranks(absent)}",
            f"{units.ranks(absent)} had not joined; {present} had",
            "Look at the absent ranks' output, and check that they can reach rank 0's host.",
        )
    return store, [Member(**json.loads(store.get(f"member/{rank}"))) for rank in range(world.size)]


def _attempt(store: dist.Store, wait: _Wait) -> str:
    """Return a name for this start of the job, which rank 0 makes up and the others ask it for.

    torchrun's store keeps what earlier starts wrote, and its nodes do not count restarts alike.
    """
    own = uuid.uuid4().hex
    if wait.context.world.is_main:
        return own
    store.set(f"maskwright/question/{wait.context.world.rank}", own)
    while not store.check([f"maskwright/answer/{own}"]):
        wait.pause_for_rank_0()
    return store.get(f"maskwright/answer/{own}").decode()


def _own_addresses() -> list[str]:
    """Return the names under which another host may reach this one, the likeliest first."""
    entries = [entry for of_interface in psutil.net_if_addrs().values() for entry in of_interface]
    addresses = [entry.address for entry in entries if entry.family == socket.AF_INET]
    return [socket.gethostname(), *(address for address in addresses if not _is_loopback(address))]


def _interface_for_job(own: str, everyone: Sequence[str]) -> str | None:
    """Return the interface to use, given the address from which this rank and every rank reached rank 0.

    On rank 0's host that may be loopback, and then the route to another host decides.
    """
    elsewhere = [address for address in everyone if not _is_loopback(address)]
    if elsewhere and _is_loopback(own):
        family = socket.AF_INET6 if ":" in elsewhere[0] else socket.AF_INET
        with contextlib.suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect((elsewhere[0], 1))  # only looks the route up, and sends nothing
            own = probe.getsockname()[0]
    for name, entries in psutil.net_if_addrs().items():
        if any(entry.address == own for entry in entries):
            return name
    return None


@contextmanager
def _gloo_on(interface: str | None) -> Iterator[None]:
    """Have gloo use this interface, unless the user has named one.

    Left alone, it takes the address of the host's name, which on Debian and Ubuntu is loopback.
    """
    if not interface or _GLOO_INTERFACE in os.environ or os.name == "nt":
        yield
        return
    os.environ[_GLOO_INTERFACE] = interface
    try:
        yield
    finally:
        del os.environ[_GLOO_INTERFACE]


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
