"""Finds and checks the address and the ports that the service will listen on."""

import contextlib
import errno
import ipaddress
import os
import socket
from collections.abc import Iterator
from pathlib import Path

import psutil

from apex_replay_core.errors import InvalidInput, Unavailable
from apex_replay_core.net.address import Address

WILDCARDS = ("0.0.0.0", "::")
_TRIES = 100
# For these hosts gRPC listens on both IPv4 and IPv6, whatever the system's resolver says.
_BOTH_FAMILIES = {
    "0.0.0.0": ("0.0.0.0", "::"),
    "::": ("0.0.0.0", "::"),
    "localhost": ("127.0.0.1", "::1"),
}


def machine_address(routes: Path = Path("/proc/net/route")) -> str:
    """The address at which other machines most likely reach this one. It sends no packet.

    That is the one of the default route's interface, or else of the first that is up, and IPv4
    rather than IPv6. A machine with no network has loopback.
    """
    is_up = {name: stats.isup for name, stats in psutil.net_if_stats().items()}
    default = _default_interface(routes)
    found = []
    for interface, addresses in psutil.net_if_addrs().items():
        for each in addresses:
            if is_up.get(interface) and each.family in (socket.AF_INET, socket.AF_INET6):
                address = ipaddress.ip_address(each.address)
                if not (address.is_loopback or address.is_link_local):
                    found.append(((interface != default, address.version), each.address))
    return min(found, key=lambda pair: pair[0])[1] if found else "127.0.0.1"


def _default_interface(routes: Path) -> str | None:
    """From Linux's table of routes, whose columns 1 and 7 are the destination and its mask."""
    with contextlib.suppress(OSError):
        for row in map(str.split, routes.read_text().splitlines()):  # the best route comes first
            if row[1:2] == row[7:8] == ["00000000"]:
                return row[0]
    return None


def check_free(host: str, port: int, count: int) -> None:
    """Raises unless `count` ports from `port` can be bound. gRPC would not say why it failed."""
    for index in range(count):
        address = Address(host, port + index)
        with _explained(address, f" for shard {index}" if count > 1 else "", "port"):
            _bind(address)


def find_free(host: str, count: int) -> int:
    """The first of `count` consecutive ports that are free just now."""
    check_free(host, 0, 1)
    for _ in range(_TRIES):
        port = _bind(Address(host, 0))
        try:
            check_free(host, port, count)
        except (Unavailable, OverflowError):
            continue
        return port
    raise Unavailable(f"found no {count} consecutive free ports on {host}")


def listen_on_any_port(host: str) -> socket.socket:
    with _explained(Address(host, 0), "", "port"):
        family, _, _, _, target = socket.getaddrinfo(host, 0, type=socket.SOCK_STREAM)[0]
        return socket.create_server(target, family=family)


@contextlib.contextmanager
def listen_for_http(host: str, port: int) -> Iterator[list[socket.socket]]:
    """Listens on one port, at the addresses where gRPC listens for this host."""
    with _explained(Address(host, port), " for HTTP", "http_port"):
        for tries_left in reversed(range(1 if port else _TRIES)):
            try:
                bound = _listen_on_all(host, port)
                break
            except OSError as error:
                # The port that was free at the first address may be taken at another.
                if error.errno != errno.EADDRINUSE or not tries_left:
                    raise
    try:
        yield bound
    finally:
        for each in bound:
            each.close()


def _listen_on_all(host: str, port: int) -> list[socket.socket]:
    names = _BOTH_FAMILIES.get(host.lower(), (host,))
    found = {a for name in names for a in socket.getaddrinfo(name, 0, type=socket.SOCK_STREAM)}
    bound = []
    absent = []
    with contextlib.ExitStack() as on_failure:
        for family, _, _, _, target in sorted(found):
            try:
                bound.append(socket.create_server((target[0], port, *target[2:]), family=family))
            except OSError as error:
                if error.errno not in (errno.EADDRNOTAVAIL, errno.EAFNOSUPPORT):
                    raise
                absent.append(error)  # such as IPv6, where it is turned off
            else:
                port = on_failure.enter_context(bound[-1]).getsockname()[1]
        if not bound:
            raise absent[0]
        on_failure.pop_all()
    return bound


@contextlib.contextmanager
def _explained(address: Address, purpose: str, port_option: str) -> Iterator[None]:
    try:
        yield
    except UnicodeError:  # how Python refuses a name with an empty or overlong part
        raise InvalidInput(f"host is {address.host!r}: must be a name or an IP address") from None
    except OSError as error:
        reason = str(error.strerror).partition(" (while")[0]  # create_server adds the address
        is_port = error.errno in (errno.EADDRINUSE, errno.EACCES)
        other = f"{port_option}, or 0 for any free one" if is_port else "host"
        raise Unavailable(
            f"cannot listen on {address}{purpose}: {reason}. Choose another {other}."
        ) from None


def _bind(address: Address) -> int:
    family, kind, _, _, target = socket.getaddrinfo(address.host, 0, type=socket.SOCK_STREAM)[0]
    with socket.socket(family, kind) as probe:
        if os.name == "posix":  # as gRPC does, so that a port just given up counts as free
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind((target[0], address.port, *target[2:]))
        return int(probe.getsockname()[1])
