"""A shard's gRPC servers: their ports, credentials and limits."""

import sys

import grpc

from apex_replay_proto import limits, transport
from apex_replay_server import _routes
from apex_replay_server._guard import TokenGuard
from apex_replay_server._service import Service

# File descriptors that connections leave for the data directory and the libraries.
_OTHER_FILES = 128


def listeners(
    service: Service,
    address: str,
    token: str | None,
    identity: tuple[str, str] | None,
    client_ca: str | None,
    watcher_token: str | None,
) -> tuple[list[grpc.aio.Server], str]:
    """The servers, and with TLS, the address of the plain one on loopback.

    Raises RuntimeError if `address` cannot be bound.
    """
    handlers = _routes.handlers(service)
    server = grpc.aio.server(
        handlers=list(handlers.values()),
        interceptors=[TokenGuard(token)] if token else [],
        options=[
            *transport.SERVER_OPTIONS,
            ("grpc.max_allowed_incoming_connections", _connections()),
        ],
    )
    if not identity:
        server.add_insecure_port(address)
        return [server], ""
    key, cert = identity
    tls = grpc.ssl_server_credentials(
        [(key.encode(), cert.encode())], client_ca.encode() if client_ca else None, bool(client_ca)
    )
    server.add_secure_port(address, tls)
    # The image's health check and the parent's page have no certificate to trust or to show.
    monitor, health = handlers[transport.MONITOR_SERVICE], handlers[transport.HEALTH_SERVICE]
    plain = grpc.aio.server(
        handlers=[monitor, health] if watcher_token else [health],
        interceptors=[TokenGuard(watcher_token)] if watcher_token else [],
    )
    port = plain.add_insecure_port("127.0.0.1:0")
    return [server, plain], f"127.0.0.1:{port}"


def _connections() -> int:
    """The most to accept, once the limit on open files is raised for them as far as it can be."""
    if sys.platform == "win32":
        return limits.CONNECTIONS
    import resource

    wanted = limits.CONNECTIONS + _OTHER_FILES
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < allowed:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
        except (OSError, ValueError):
            allowed = soft
    return max(allowed - _OTHER_FILES, allowed // 2)
