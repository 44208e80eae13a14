"""Finds and checks the ports that shards will listen on."""

import errno
import os
import socket

from apex_replay_proto.address import Address
from apex_replay_proto.errors import Unavailable

_TRIES = 100


def check_free(host: str, port: int, count: int) -> None:
    """Raises unless `count` ports from `port` can be bound. gRPC would not say why it failed."""
    for index in range(count):
        address = Address(host, port + index)
        try:
            _bind(address)
        except OSError as error:
            advice = "Choose another host."
            if error.errno in (errno.EADDRINUSE, errno.EACCES):
                advice = "Choose another port, or port 0 for any free one."
            whose = f" for shard {index}" if count > 1 else ""
            raise Unavailable(
                f"cannot listen on {address}{whose}: {error.strerror}. {advice}"
            ) from None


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


def listen_for_http(host: str, port: int) -> socket.socket:
    try:
        # Of a name's addresses, IPv4 is the one that every caller tries.
        family, _, _, _, target = min(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM))
        is_any = host == "::" and socket.has_dualstack_ipv6()
        return socket.create_server(target, family=family, dualstack_ipv6=is_any)
    except OSError as error:
        reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror
        is_port = error.errno in (errno.EADDRINUSE, errno.EACCES)
        other = "http_port, or 0 for any free one" if is_port else "host"
        raise Unavailable(
            f"cannot listen on {Address(host, port)} for HTTP: {reason}. Choose another {other}."
        ) from None


def _bind(address: Address) -> int:
    family, kind, _, _, target = socket.getaddrinfo(address.host, 0, type=socket.SOCK_STREAM)[0]
    with socket.socket(family, kind) as probe:
        if os.name == "posix":  # as gRPC does, so that a port just given up counts as free
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        probe.bind((target[0], address.port, *target[2:]))
        return int(probe.getsockname()[1])
