"""A shard's gRPC servers: their ports, credentials and limits."""

import grpc

from apex_replay_core import names
from apex_replay_core.errors import Unavailable
from apex_replay_core.net import grpc_options
from apex_replay_server.config.plan import Secrets
from apex_replay_server.rpc import routes
from apex_replay_server.rpc.service import ReplayService
from apex_replay_server.rpc.connection_limit import allow_connections, warn_at_limit
from apex_replay_server.rpc.token_check import TokenCheck


class CannotBind(Unavailable):
    pass


def listeners(service: ReplayService, address: str, secrets: Secrets) -> tuple[list[grpc.aio.Server], str]:
    """The servers, and with TLS, the address of the plain one on loopback."""
    handlers, connections = routes.handlers(service), allow_connections()
    server = grpc.aio.server(
        handlers=list(handlers.values()),
        interceptors=[TokenCheck(secrets.token)] if secrets.token else [],
        options=[
            *grpc_options.SERVER_OPTIONS,
            ("grpc.max_allowed_incoming_connections", connections),
        ],
    )
    if not secrets.tls_identity:
        port = _bind(server, address)
        warn_at_limit(address, port, connections)
        return [server], ""
    (key, cert), client_ca = secrets.tls_identity, secrets.client_ca
    tls = grpc.ssl_server_credentials(
        [(key.encode(), cert.encode())], client_ca.encode() if client_ca else None, bool(client_ca)
    )
    port = _bind(server, address, tls)
    warn_at_limit(address, port, connections)
    # The image's health check and the parent's page have no certificate to trust or to show.
    monitor, health = handlers[names.MONITOR_SERVICE], handlers[names.HEALTH_SERVICE]
    token = secrets.dashboard_token
    plain = grpc.aio.server(
        handlers=[monitor, health] if token else [health],
        interceptors=[TokenCheck(token)] if token else [],
    )
    plain_port = _bind(plain, "127.0.0.1:0")
    return [server, plain], f"127.0.0.1:{plain_port}"


def _bind(server: grpc.aio.Server, address: str, tls: grpc.ServerCredentials | None = None) -> int:
    try:
        return server.add_secure_port(address, tls) if tls else server.add_insecure_port(address)
    except RuntimeError as error:
        raise CannotBind(str(error)) from None
