"""Refuses calls that lack the service's token, before any of their messages is read."""

from collections.abc import Awaitable, Callable
from typing import Any

import grpc

from apex_replay_core import names
from apex_replay_core.net import credentials
from apex_replay_server.config.token import Token


async def _refuse(_: object, context: grpc.aio.ServicerContext[Any, Any]) -> None:
    await context.abort(
        grpc.StatusCode.UNAUTHENTICATED,
        f"the token is missing or wrong; pass token=, or set {credentials.TOKEN_VARIABLE}",
    )


class TokenCheck(grpc.aio.ServerInterceptor):
    def __init__(self, token: str) -> None:
        self._token = Token(token)

    async def intercept_service(
        self, continuation: Callable[[Any], Awaitable[Any]], handler_call_details: Any
    ) -> Any:
        given = dict(handler_call_details.invocation_metadata).get(credentials.HEADER, "")
        is_health = handler_call_details.method.startswith(f"/{names.HEALTH_SERVICE}/")
        if self._token.is_in(given) or is_health:
            return await continuation(handler_call_details)
        return grpc.stream_stream_rpc_method_handler(_refuse)
