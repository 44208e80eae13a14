"""An HTTP server with a ceiling on everything. A connection carries one request.

It accepts connections at a limited rate, which bounds its processor time, and holds a limited
number, which bounds its memory. A new one pushes out the oldest, so slow ones shut nobody out.
"""

import asyncio
import contextlib
import logging
import socket
import ssl
import threading
from collections.abc import Callable, Mapping, Sequence
from http import HTTPStatus
from typing import NamedTuple

import h11

log = logging.getLogger("apex_replay_server")

MAX_CONNECTIONS = 128
_BETWEEN_ACCEPTS_S = 0.01
_CONNECTION_S = 20.0
_HEAD_BYTES = 32 << 10
_WRITE_BYTES = 32 << 10


class Request(NamedTuple):
    method: str
    target: str
    headers: Mapping[str, str]  # the names are in lower case


class Response(NamedTuple):
    status: int
    body: bytes
    content_type: str = "text/plain; charset=utf-8"
    headers: tuple[tuple[str, str], ...] = ()

    @classmethod
    def refusal(cls, status: int, reason: str, *headers: tuple[str, str]) -> "Response":
        return cls(status, f"{reason}\n".encode(), headers=headers)


_COMMON_HEADERS = (
    ("Connection", "close"),
    ("Cache-Control", "no-store"),
    ("X-Content-Type-Options", "nosniff"),
    ("Cross-Origin-Resource-Policy", "same-origin"),
    (
        "Content-Security-Policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    ),
)


class Listener:
    """Owns a thread with an event loop of its own, and the open connections.

    Only that thread uses them, with no lock. Any thread may call `close`.
    """

    def __init__(
        self,
        bound: Sequence[socket.socket],
        tls: ssl.SSLContext | None,
        answer: Callable[[Request], Response],
    ) -> None:
        self._sockets = bound
        self._tls = tls
        self._answer = answer
        self._open: dict[asyncio.Task[None], None] = {}  # oldest first
        self._loop = asyncio.new_event_loop()
        self._accepting = self._loop.create_task(self._accept_on_all())
        self._thread = threading.Thread(target=self._run, name="apex-replay http", daemon=True)
        self._thread.start()

    def close(self) -> None:
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._accepting.cancel)
            self._thread.join()

    def _run(self) -> None:
        with contextlib.closing(self._loop):
            with contextlib.suppress(asyncio.CancelledError):
                self._loop.run_until_complete(self._accepting)
            if left := asyncio.all_tasks(self._loop):
                for task in left:
                    task.cancel()
                self._loop.run_until_complete(asyncio.wait(left))

    async def _accept_on_all(self) -> None:
        pausing = asyncio.Lock()  # so that the limit on the rate is for all the sockets together
        await asyncio.gather(*(self._accept(bound, pausing) for bound in self._sockets))

    async def _accept(self, bound: socket.socket, pausing: asyncio.Lock) -> None:
        bound.setblocking(False)
        while True:
            async with pausing:
                await asyncio.sleep(_BETWEEN_ACCEPTS_S)
            try:
                accepted, _ = await self._loop.sock_accept(bound)
            except OSError:  # the caller has gone, or there are no descriptors to spare
                continue
            if len(self._open) >= MAX_CONNECTIONS:
                next(iter(self._open)).cancel()
            task = self._loop.create_task(self._serve(accepted))
            self._open[task] = None
            task.add_done_callback(self._open.pop)

    async def _serve(self, accepted: socket.socket) -> None:
        reader = asyncio.StreamReader(_HEAD_BYTES)
        protocol = asyncio.StreamReaderProtocol(reader)
        with contextlib.suppress(OSError):  # also a timeout, or a failed handshake
            async with asyncio.timeout(_CONNECTION_S):
                transport, _ = await self._loop.connect_accepted_socket(
                    lambda: protocol, accepted, ssl=self._tls
                )
                try:
                    writer = asyncio.StreamWriter(transport, protocol, reader, self._loop)
                    await self._exchange(reader, writer)
                    writer.close()
                    await writer.wait_closed()
                except BaseException:
                    transport.abort()
                    raise

    async def _exchange(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        http = h11.Connection(h11.SERVER, _HEAD_BYTES)
        wants_body = True
        try:
            while (event := http.next_event()) is h11.NEED_DATA:
                http.receive_data(await reader.read(_HEAD_BYTES))
            if not isinstance(event, h11.Request):
                return
            response = self._response_to(event)
            wants_body = event.method != b"HEAD"
        except h11.RemoteProtocolError as error:
            # The error's own text is not sent, since it may quote a header, and so a token.
            response = Response.refusal(error.error_status_hint, "The request is not valid HTTP.")
        status, body, content_type, headers = response
        own = [("Content-Type", content_type), ("Content-Length", str(len(body))), *headers]
        head = h11.Response(
            status_code=status, reason=HTTPStatus(status).phrase, headers=[*own, *_COMMON_HEADERS]
        )
        writer.write(http.send(head))
        if not wants_body:
            return
        for start in range(0, len(body), _WRITE_BYTES):
            writer.write(body[start : start + _WRITE_BYTES])
            await writer.drain()

    def _response_to(self, event: h11.Request) -> Response:
        headers = {name.decode(): value.decode("latin-1") for name, value in event.headers}
        try:
            return self._answer(Request(event.method.decode(), event.target.decode(), headers))
        except Exception:
            log.exception("the status page failed to answer a request")
            return Response.refusal(500, "The service failed; its log says why.")
