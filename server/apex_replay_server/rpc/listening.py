"""A shard's gRPC servers: their ports, credentials, limits and the check of the token."""

from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from apex_replay_core import names
from apex_replay_core.errors import Unavailable
from apex_replay_core.net import credentials, grpc_options
from apex_replay_server.config.plan import Secrets
from apex_replay_server.rpc import routes
from apex_replay_server.rpc.connection_limit import allow_connections, warn_at_limit
from apex_replay_server.rpc.service import ReplayService


class CannotBind(Unavailable):
    pass


def listeners(
    service: ReplayService, address: str, secrets: Secrets
) -> tuple[list[grpc.aio.Server], str]:
    """The servers, and with TLS, the address of the plain one on loopback."""
    handlers = routes.handlers(service)
    connections = allow_connections()
    server = grpc.aio.server(
        handlers=list(handlers.values()),
        interceptors=[_TokenCheck(secrets.token)] if secrets.token else [],
        options=[
            *grpc_options.SERVER_OPTIONS,
            ("grpc.max_allowed_incoming_connections", connections),
        ],
    )
    if not secrets.tls_identity:
        port = _bind(server, address)
        warn_at_limit(address, port, connections)
        return [server], ""
    key, cert = secrets.tls_identity
    client_ca = secrets.client_ca
    tls = grpc.ssl_server_credentials(
        [(key.encode(), cert.encode())], client_ca.encode() if client_ca else None, bool(client_ca)
    )
    port = _bind(server, address, tls)
    warn_at_limit(address, port, connections)
    # The image's health check and the parent's page have no certificate to trust or to show.
    monitor = handlers[names.MONITOR_SERVICE]
    health = handlers[names.HEALTH_SERVICE]
    token = secrets.dashboard_token
    plain = grpc.aio.server(
        handlers=[monitor, health] if token else [health],
        interceptors=[_TokenCheck(token)] if token else [],
    )
    plain_port = _bind(plain, "127.0.0.1:0")
    return [server, plain], f"127.0.0.1:{plain_port}"


def _bind(server: grpc.aio.Server, address: str, tls: grpc.ServerCredentials | None = None) -> int:
    try:
        return server.add_secure_port(address, tls) if tls else server.add_insecure_port(address)
    except RuntimeError as error:
        raise CannotBind(str(error)) from None


class _TokenCheck(grpc.aio.ServerInterceptor):
    """Refuses calls that lack the service's token, before any of their messages is read."""

    def __init__(self, token: str) -> None:
        self._token = credentials.ExpectedToken(token)

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        given = dict(handler_call_details.invocation_metadata).get(credentials.HEADER, "")
        is_health = handler_call_details.method.startswith(f"/{names.HEALTH_SERVICE}/")
        if self._token.is_in(given) or is_health:
            return await continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(_refuse)


async def _refuse(_: object, context: grpc.aio.ServicerContext[Any, Any]) -> None:
    await context.abort(
        grpc.StatusCode.UNAUTHENTICATED,
        f"the token is missing or wrong; pass token=, or set {credentials.TOKEN_VARIABLE}",
    )
