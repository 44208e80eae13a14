"""The HTTP port: its routes, its start and its end."""

import contextlib
import json
import socket
from collections.abc import Callable, Sequence
from importlib import resources
from pathlib import PurePosixPath
from urllib.parse import parse_qsl

from apex_replay_core.health.advice import Needs
from apex_replay_core.health.history import SPANS_S
from apex_replay_core.net.address import Address
from apex_replay_core.net.rendezvous import Rendezvous
from apex_replay_proto.v1 import replay_pb2
from apex_replay_server.config.options import Options
from apex_replay_server.config.plan import Secrets
from apex_replay_server.dashboard import gate, metrics, probes
from apex_replay_server.dashboard.listener import Listener, Request, Response
from apex_replay_server.dashboard.poller import Poller
from apex_replay_server.dashboard.probes import AnnouncedProbe, Probe

_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".svg": "image/svg+xml",
}


class Site:
    """Owns the Poller and the Listener, whose HTTP thread calls `_answer`.

    Its own attributes never change once it is made, so it needs no lock.
    """

    def __init__(
        self,
        bound: Sequence[socket.socket],
        options: Options,
        secrets: Secrets,
        local: Sequence[tuple[Address, Callable[[], str]]],
    ) -> None:
        """`local` has, for each of this machine's shards, its address and a function that gives
        the address at which to poll it.
        """
        service = options.service
        self._files = _files()
        self._gate = gate.Gate(service, secrets.token, self._files)
        tls = gate.tls_of(service, secrets)
        token = secrets.dashboard_token or secrets.token
        shards = [Probe(str(address), route, token) for address, route in local]
        rendezvous = Rendezvous(service.rendezvous) if service.rendezvous else None
        if (index := service.shard_index) is not None:
            (own,) = shards  # a machine of a cluster has one shard
            trust = probes.tls_for_peers(secrets)
            if rendezvous:
                shards = [AnnouncedProbe(rendezvous, i, trust) for i in range(service.shard_count)]
            else:
                own.address = service.peers[index]
                shards = [Probe(peer, peer.__str__, secrets.token, trust) for peer in service.peers]
            shards[index] = own
        tables = {
            name: replay_pb2.TableSettings(**table.resolved())
            for name, table in options.tables.items()
        }
        needs = Needs(bool(secrets.token), bool(secrets.tls_identity), bool(secrets.client_ca))
        if rendezvous:
            needs = needs._replace(address=str(rendezvous))
        with contextlib.ExitStack() as stack:
            self._poller = Poller(tables, shards, service.own_indices, needs)
            stack.callback(self._poller.close)
            stack.callback(Listener(bound, tls, self._answer).close)
            self._closing = stack.pop_all()

    def refresh(self) -> None:
        self._poller.refresh()

    def close(self) -> None:
        self._closing.close()

    def _answer(self, request: Request) -> Response:
        if refusal := self._gate.refusal(request):
            return refusal
        if request.method not in ("GET", "HEAD"):
            return Response.refusal(405, "This port is read-only.", ("Allow", "GET, HEAD"))
        path, _, query = request.target.partition("?")
        if path == "/metrics":
            return Response(200, self._poller.metrics(), metrics.CONTENT_TYPE)
        if path == "/page/state":
            return self._state(dict(parse_qsl(query)))
        return self._files.get(path) or Response.refusal(404, "This port has / and /metrics.")

    def _state(self, query: dict[str, str]) -> Response:
        tables = self._poller.tables
        spans = {str(span): span for span in SPANS_S}
        table = query.get("table", tables[0])
        span = query.get("span_s", str(SPANS_S[0]))
        if table not in tables:
            return Response(404, json.dumps({"tables": tables}).encode(), "application/json")
        if span not in spans:
            return Response.refusal(400, f"span_s must be one of {', '.join(spans)}.")
        body = self._poller.state(table, spans[span], query.get("top_items_id", ""))
        return Response(200, body, "application/json")


def _files() -> dict[str, Response]:
    """The page's files, by URL path. No request ever names a file on disk."""
    files = {
        f"/page/{file.name}": Response(200, file.read_bytes(), kind)
        for file in (resources.files(__package__) / "page").iterdir()
        if (kind := _TYPES.get(PurePosixPath(file.name).suffix))
    }
    files["/"] = files.pop("/page/index.html")
    return files
