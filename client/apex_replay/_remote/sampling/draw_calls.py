"""Makes the calls of one round, and reads their answers: over gRPC, or from shared memory."""

import contextlib
import math
import sys
import time
from collections.abc import Iterator, Sequence

from apex_replay._remote.cluster import Cluster
from apex_replay._remote.grpc_calls import GrpcItems
from apex_replay._remote.grpc_draws import GrpcDrawStream
from apex_replay._remote.link import Link
from apex_replay._remote.shared_buffer import SharedBuffer, open_buffer
from apex_replay._sampling.rounds import Drawn, Round
from apex_replay_core.codec.blocks import Block
from apex_replay_core.errors import ReplayError, Unavailable
from apex_replay_proto.v1 import replay_pb2 as pb

# After an answer that did not fit, a buffer is given up for so long. Later ones may be smaller.
_TOO_SMALL_S = 5.0

# The answer to one request: its `head`, and then its `blocks`.
_DrawCall = GrpcItems[pb.SampleResponse] | GrpcDrawStream


class Routes:
    """One thread's ways to the shards. It owns a stream and a shared buffer for each, at most.

    They end with their transports. A buffer serves one request at a time.
    """

    def __init__(self, shared_memory: bool = False, timeout_s: float | None = None) -> None:
        """With a `timeout_s`, each request is a call of its own. Else pings find a dead shard."""
        self._timeout_s = timeout_s
        self._uses_buffers = shared_memory and sys.platform == "linux"
        self._streams: dict[Link, GrpcDrawStream] = {}
        self._buffers: dict[Link, SharedBuffer] = {}
        self._refused_by: dict[Link, int] = {}  # the instance_id of a shard that gave no buffer
        self._given_up_until: dict[Link, float] = {}

    def ask(self, link: Link, request: pb.SampleRequest) -> _DrawCall:
        if self._timeout_s is not None:
            return link.transport.sample(request, self._timeout_s)
        if self._uses_buffers and any(request.counts) and (buffer := self._buffer(link)):
            request.share_id = buffer.id
        stream = self._streams.get(link)
        if not (stream and stream.is_open()):
            stream = self._streams[link] = link.transport.open_draws()
        return stream.send(request)

    def shared_blocks(self, link: Link, head: pb.SampleResponse) -> list[Block]:
        """The answer's blocks in the buffer. They are valid until this thread's next request."""
        if link not in self._buffers or not head.keys:
            return []
        if not head.shared:  # the shard has forgotten the buffer, or found it too small
            self.drop_buffer(link)
            if head.is_share_too_small:
                self._given_up_until[link] = time.monotonic() + _TOO_SMALL_S
            return []
        memory = self._buffers[link].memory
        return [
            Block.from_proto(each.block)._replace(
                records=memory[each.records_at : each.pool_at], pool=memory[each.pool_at : each.end]
            )
            for each in head.shared
        ]

    def drop_buffer(self, link: Link) -> None:
        if buffer := self._buffers.pop(link, None):
            buffer.call.close()

    def _buffer(self, link: Link) -> SharedBuffer | None:
        if link in self._buffers:
            return self._buffers[link]
        for retired in [each for each in self._buffers if each.is_retired]:
            self.drop_buffer(retired)
        is_refused = self._refused_by.get(link) == link.stats.instance_id
        if is_refused or time.monotonic() < self._given_up_until.get(link, 0.0):
            return None
        if buffer := open_buffer(link.transport.share(), for_inserts=False):
            self._buffers[link] = buffer
        else:
            self._refused_by[link] = link.stats.instance_id
        return buffer


class DrawCalls:
    """Owns a round's calls. One thread calls `send`, `read_heads` and `receive`, in that order."""

    def __init__(self, clusters: Sequence[Cluster], round_: Round, routes: Routes) -> None:
        self.unanswered: list[Link] = []
        self.was_kept = False  # see Round.was_kept
        self._clusters = clusters
        self._round = round_
        self._routes = routes
        self._calls: dict[Link, _DrawCall] = {}
        self._heads: list[pb.SampleResponse] = []
        self._shared: dict[Link, list[Block]] = {}

    def send(self, links: Sequence[Link], requests: Sequence[pb.SampleRequest]) -> None:
        self.unanswered = list(links)
        schema = self._clusters[0].schema
        item_bytes = schema.item_bytes if schema and not schema.variable else math.inf
        with self._ending_on_error():
            for link, request in zip(links, requests, strict=True):
                if request.HasField("updates"):
                    link.note_transfer(request.updates.ByteSize())
                if items := sum(request.counts):
                    link.note_transfer(items * item_bytes)
                self._calls[link] = self._routes.ask(link, request)

    def read_heads(self) -> None:
        """Reads each shard's first response. Those that gave none stay in `unanswered`."""
        try:
            with self._ending_on_error():
                for link, call in self._calls.items():
                    self._read_head(link, call)
            self.was_kept = self._round.was_kept(self._heads)
        finally:
            for link in self.unanswered:  # the shard may yet write into its buffer
                self._routes.drop_buffer(link)

    def receive(self) -> list[Drawn]:
        """The batches; or none, if the plan was not kept or a shard failed on the way."""
        with contextlib.suppress(Unavailable), self._ending_on_error():
            if self._round.batches and self.was_kept:
                return self._round.assemble(self._heads, [*map(self._blocks, self._calls)])
            self._read_to_the_end()
        return []

    def _read_head(self, link: Link, call: _DrawCall) -> None:
        try:
            head = call.head()
        except Unavailable as error:
            self._cluster_of(link).mark_down(link, error)
            return
        self.unanswered.remove(link)
        self._heads.append(head)
        self._round.note_head(link, head)
        self._shared[link] = self._routes.shared_blocks(link, head)
        # A copy, since a part of a message keeps all of it in memory.
        stats = pb.Stats.FromString(head.stats.SerializeToString())
        self._cluster_of(link).note_stats(link, stats)

    def _blocks(self, link: Link) -> Iterator[Block]:
        try:
            yield from self._calls[link].blocks()
        except Unavailable as error:
            self._cluster_of(link).mark_down(link, error)
            raise
        yield from self._shared[link]

    def _cluster_of(self, link: Link) -> Cluster:
        if len(self._clusters) == 1:
            return self._clusters[0]
        return next(cluster for cluster in self._clusters if cluster.has_shard(link))

    @contextlib.contextmanager
    def _ending_on_error(self) -> Iterator[None]:
        try:
            yield
        except Exception:
            self._read_to_the_end()
            raise
        except BaseException:  # Ctrl-C must not wait
            for call in self._calls.values():
                call.close()
            raise

    def _read_to_the_end(self) -> None:
        """A call that is closed before its end would keep its connection open."""
        for call in self._calls.values():
            with contextlib.suppress(ReplayError):
                for _ in call.blocks():
                    pass
