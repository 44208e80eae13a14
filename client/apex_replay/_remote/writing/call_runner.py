"""Makes the calls that a Delivery asks for, over the transports, without waiting for any."""

import functools
import math
import time
from collections.abc import Callable
from typing import Any, cast

from apex_replay._remote.cluster import Cluster
from apex_replay._remote.grpc_calls import GrpcInsertStream, GrpcReply
from apex_replay._remote.grpc_transport import FOREVER
from apex_replay._remote.link import Link
from apex_replay._remote.writing.calls import Call, NotSent
from apex_replay_core.errors import ReplayTimeout, Unavailable
from apex_replay_proto.v1 import replay_pb2 as pb

# An open stream costs grpcio two threads, and lists the writer among the table's actors.
_IDLE_S = 30.0
# A new connection to a frozen shard has no pings yet, and gRPC would try for 20 s.
_DESCRIBE_S = 8.0


class CallRunner:
    """Owns a writer's insert streams. Only the writer's thread uses it."""

    def __init__(self, cluster: Cluster, post: Callable[[Callable[[], None]], None]) -> None:
        """`post` may be called in any thread, and has the writer's thread run a function."""
        self._cluster, self._post = cluster, post
        self._streams: dict[Link, GrpcInsertStream] = {}
        self._used_at = math.inf

    def start(self, call: Call) -> None:
        link = cast(Link, call.shard)
        self._used_at = time.monotonic()
        link.note_transfer(sum(block.size_bytes for block in call.blocks))
        try:
            self._when_done(self._begin(link, call), link, call)
        except Exception as error:
            self._post(functools.partial(self._fail, link, call, error))

    def close_if_idle(self) -> float:
        """For when nothing is in flight. Returns the time at which to call it again."""
        if time.monotonic() >= self._used_at + _IDLE_S:
            self.close()
        return self._used_at + _IDLE_S

    def close(self) -> None:
        self._used_at = math.inf
        while self._streams:
            self._streams.popitem()[1].close()

    def _begin(self, link: Link, call: Call) -> GrpcReply[Any]:
        transport, request = link.transport, call.request
        if isinstance(request, pb.SampleRequest):
            return transport.poll(request, FOREVER)
        if isinstance(request, pb.RegisterRequest):
            return transport.register(request, FOREVER)
        if isinstance(request, pb.DescribeRequest):
            return transport.describe(request, FOREVER)
        if (stream := self._streams.get(link)) and stream.is_open():
            return stream.send(request, call.blocks)
        # Asking first leaves the blocks free to go elsewhere if the shard is dead.
        self._streams.pop(link, None)
        return transport.describe(pb.DescribeRequest(table=self._cluster.table), _DESCRIBE_S)

    def _when_done(self, reply: GrpcReply[Any], link: Link, call: Call) -> None:
        # A finished reply keeps its callback, which must not keep the call's blocks in memory.
        finishing = [functools.partial(self._finish, reply, link, call)]
        reply.when_done(lambda: self._post(finishing.pop()))

    def _finish(self, reply: GrpcReply[Any], link: Link, call: Call) -> None:
        try:
            response = reply.result()
            if isinstance(response, pb.DescribeResponse):
                if not self._cluster.take_descriptions({link: response}):
                    raise Unavailable(link.problem)
                if isinstance(call.request, pb.InsertRequest):
                    self._streams[link] = stream = link.transport.open_inserts()
                    self._when_done(stream.send(call.request, call.blocks), link, call)
                    return
            elif not isinstance(response, pb.RegisterResponse):
                self._cluster.note_stats(link, response.stats)
            call.response = response
        except Exception as error:
            self._fail(link, call, error)

    def _fail(self, link: Link, call: Call, error: Exception) -> None:
        if isinstance(error, Unavailable | ReplayTimeout):
            self._cluster.mark_down(link, error)
            is_sent = link in self._streams or not isinstance(call.request, pb.InsertRequest)
            error = Unavailable(str(error)) if is_sent else NotSent(str(error))
        if isinstance(call.request, pb.InsertRequest) and (stream := self._streams.pop(link, None)):
            stream.close()
        call.error = error
