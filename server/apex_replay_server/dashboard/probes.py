"""Asks shards what they see."""

from collections.abc import Callable, Sequence
from typing import Any

import grpc

from apex_replay_core import names
from apex_replay_core.errors import ReplayError
from apex_replay_core.net import channels, credentials
from apex_replay_core.net.grpc_options import JOB_HEADER
from apex_replay_core.net.rendezvous import Rendezvous
from apex_replay_proto.v1 import monitor_pb2
from apex_replay_server.config.plan import Secrets

_TIMEOUT_S = 3.0
_DETAILS_LENGTH = 300

Answer = monitor_pb2.ObserveResponse | str  # or why there is none


class Probe:
    """Owns the channel to one shard, and the call under way on it.

    One thread uses it at a time, under the Poller's `_asking` lock. Any thread may call `cancel`.
    """

    def __init__(
        self,
        address: str,
        route: Callable[[], str],
        token: str | None,
        tls: grpc.ChannelCredentials | None = None,
    ) -> None:
        """`address` is the one that users know. `route` gives the one to dial, which may change."""
        self.address = address
        self._route = route
        self._tls = tls
        self._metadata = credentials.metadata_of(token)
        self._dialled = ""
        self._channel: grpc.Channel | None = None
        self._call: Any = None

    def start(self, request: monitor_pb2.ObserveRequest) -> None:
        if (route := self._route()) != self._dialled:
            self.close()
        if self._channel is None:
            self._dialled = route
            self._channel = channels.dial(route, self._tls, {})
        observe = self._channel.unary_unary(
            f"/{names.MONITOR_SERVICE}/Observe",
            monitor_pb2.ObserveRequest.SerializeToString,
            monitor_pb2.ObserveResponse.FromString,
        )
        self._call = observe.future(request, _TIMEOUT_S, self._metadata)

    def finish(self) -> Answer:
        try:
            answer: monitor_pb2.ObserveResponse = self._call.result()
        except grpc.FutureCancelledError:
            return "the service is stopping"
        except grpc.RpcError as error:
            # A channel whose name was not found would wait ever longer before it looked again.
            self.close()
            if error.code() == grpc.StatusCode.DEADLINE_EXCEEDED:
                return f"it was silent for {_TIMEOUT_S:g} s"
            details = error.details() or error.code().name
            return (
                "the connection was refused" if "refused" in details else details[:_DETAILS_LENGTH]
            )
        return answer

    def cancel(self) -> None:
        """Any thread may call this."""
        if self._call is not None:
            self._call.cancel()

    def close(self) -> None:
        if self._channel:
            self._channel.close()
        self._channel = None


class AnnouncedProbe(Probe):
    """For a peer of a rendezvous, whose address and token change whenever it is started."""

    def __init__(
        self, rendezvous: Rendezvous, index: int, tls: grpc.ChannelCredentials | None
    ) -> None:
        super().__init__(str(rendezvous), lambda: self.address, None, tls)
        self._rendezvous = rendezvous
        self._index = index
        self._problem = ""

    def start(self, request: monitor_pb2.ObserveRequest) -> None:
        try:
            place = self._rendezvous.place_of(self._index)
        except ReplayError as error:
            self._problem = str(error)
            return
        self._problem = ""
        self.address = str(place.address)
        job = (JOB_HEADER, place.announcement_id)
        self._metadata = (*credentials.metadata_of(place.token), job)
        super().start(request)

    def finish(self) -> Answer:
        return self._problem or super().finish()


def ask(probes: Sequence[Probe], request: monitor_pb2.ObserveRequest) -> list[Answer]:
    for probe in probes:
        probe.start(request)
    return [probe.finish() for probe in probes]


def tls_for_peers(secrets: Secrets) -> grpc.ChannelCredentials | None:
    """Shows this shard's certificate, and trusts its chain and the clients' authority."""
    if not (identity := secrets.tls_identity):
        return None
    return channels.tls(f"{identity[1]}\n{secrets.client_ca or ''}", identity)
