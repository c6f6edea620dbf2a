"""This host's addresses, and the network interface that reaches the other ranks."""

import contextlib
import ipaddress
import os
import socket
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import psutil

GLOO_INTERFACE = "GLOO_SOCKET_IFNAME"


def own_addresses() -> list[str]:
    """Return the names under which another host may reach this one, the likeliest first."""
    entries = [entry for of_interface in psutil.net_if_addrs().values() for entry in of_interface]
    addresses = [entry.address for entry in entries if entry.family == socket.AF_INET]
    return [socket.gethostname(), *(address for address in addresses if not _is_loopback(address))]


def interface_for_job(own: str, everyone: Sequence[str]) -> str | None:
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
def gloo_on(interface: str | None) -> Iterator[None]:
    """Have gloo use this interface, unless the user has named one.

    Left alone, it takes the address of the host's name, which on Debian and Ubuntu is loopback.
    """
    if not interface or GLOO_INTERFACE in os.environ or os.name == "nt":
        yield
        return
    os.environ[GLOO_INTERFACE] = interface
    try:
        yield
    finally:
        del os.environ[GLOO_INTERFACE]


def _is_loopback(address: str) -> bool:
    return ipaddress.ip_address(address).is_loopback
