"""A shard's gRPC servers: their ports, credentials and limits."""

import grpc

from apex_replay_proto import names
from apex_replay_proto.net import grpc_options
from apex_replay_server.shard.rpc import routes
from apex_replay_server.shard.rpc.connection_limit import allow_connections, warn_at_limit
from apex_replay_server.shard.rpc.guard import TokenGuard
from apex_replay_server.shard.service import Service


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
    handlers, connections = routes.handlers(service), allow_connections()
    server = grpc.aio.server(
        handlers=list(handlers.values()),
        interceptors=[TokenGuard(token)] if token else [],
        options=[
            *grpc_options.SERVER_OPTIONS,
            ("grpc.max_allowed_incoming_connections", connections),
        ],
    )
    if not identity:
        port = server.add_insecure_port(address)
        warn_at_limit(address, port, connections)
        return [server], ""
    key, cert = identity
    tls = grpc.ssl_server_credentials(
        [(key.encode(), cert.encode())], client_ca.encode() if client_ca else None, bool(client_ca)
    )
    port = server.add_secure_port(address, tls)
    warn_at_limit(address, port, connections)
    # The image's health check and the parent's page have no certificate to trust or to show.
    monitor, health = handlers[names.MONITOR_SERVICE], handlers[names.HEALTH_SERVICE]
    plain = grpc.aio.server(
        handlers=[monitor, health] if watcher_token else [health],
        interceptors=[TokenGuard(watcher_token)] if watcher_token else [],
    )
    plain_port = plain.add_insecure_port("127.0.0.1:0")
    return [server, plain], f"127.0.0.1:{plain_port}"
