"""Makes the Write calls of a client: through shared memory on one machine, or else over gRPC."""

import sys
import threading
from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np

from apex_replay._deadlines import Deadline
from apex_replay._remote.cluster import Cluster
from apex_replay._remote.grpc_calls import GrpcReply
from apex_replay._remote.grpc_transport import FOREVER
from apex_replay._remote.link import Link
from apex_replay._remote.shared_buffer import MIN_SHARED_BYTES, SharedBuffer, open_buffer
from apex_replay._sampling.writes import Write, WriteCall
from apex_replay._table_view import ShardView
from apex_replay_core import limits
from apex_replay_core.errors import InvalidInput, ReplayTimeout, Unavailable
from apex_replay_proto.v1 import replay_pb2 as pb


class _WriteBuffers:
    """Owns a shared buffer for each shard that has had a large write. One thread at a time."""

    def __init__(self, shared_memory: bool) -> None:
        self._uses_buffers = shared_memory and sys.platform == "linux"
        self._buffers: dict[Link, SharedBuffer] = {}
        self._unanswered: set[Link] = set()  # whose shard may still be reading its buffer
        self._refused_by: dict[Link, int] = {}  # the instance_id of a shard that gave no buffer

    def send(
        self, link: Link, call: WriteCall, request: pb.WriteRequest, timeout_s: float
    ) -> GrpcReply[pb.WriteResponse]:
        """Starts the call. Once it has been answered, say so with `note_answer`."""
        size = call.size_bytes
        link.note_transfer(size + request.ByteSize())
        start = limits.SHARE_HEADER_BYTES
        is_for_buffer = size >= MIN_SHARED_BYTES and start + size <= limits.WRITE_SHARE_BYTES
        if link in self._unanswered:
            self._drop(link)
        if is_for_buffer and (buffer := self._buffer(link)):
            self._unanswered.add(link)
            call.pack(np.frombuffer(buffer.memory, np.uint8, size, start))
            request.share_id = buffer.id
            request.shared_bytes = size
            return link.transport.write(request, b"", timeout_s)
        values = np.empty(size, np.uint8)
        call.pack(values)
        return link.transport.write(request, values.data, timeout_s)

    def note_answer(self, link: Link) -> None:
        self._unanswered.discard(link)

    def _buffer(self, link: Link) -> SharedBuffer | None:
        for each, buffer in list(self._buffers.items()):
            if not buffer.call.is_open():  # its connection has ended, and its shard forgotten it
                self._drop(each)
        is_refused = self._refused_by.get(link) == link.stats.instance_id
        if self._uses_buffers and not is_refused and link not in self._buffers:
            call = link.transport.share(for_writes=True)
            if opened := open_buffer(call, for_inserts=True):
                self._buffers[link] = opened
            else:
                self._refused_by[link] = link.stats.instance_id
        return self._buffers.get(link)

    def _drop(self, link: Link) -> None:
        if buffer := self._buffers.pop(link, None):
            buffer.call.close()
        self._unanswered.discard(link)


class WaitingWriter:
    """Makes the calls of `Client.write` in the caller's thread.

    Threads take turns under `_turn`, since their requests share buffers and one sequence.
    """

    def __init__(self, cluster: Cluster) -> None:
        self._cluster = cluster
        self._buffers = _WriteBuffers(shared_memory=True)
        self._reader = pb.Reader()
        self._turn = threading.RLock()  # so that a thread which Ctrl-C has left with it can go on

    def write(self, write: Write, deadline: Deadline) -> int:
        """Returns how many distinct keys were live. It starts once all of their shards are up."""
        by_shard: dict[int, list[WriteCall]] = {}
        for part in write.parts():
            by_shard.setdefault(part.shard, []).append(WriteCall(parts=[part]))
        if not self._turn.acquire(timeout=deadline.remaining_s(threading.TIMEOUT_MAX)):
            raise ReplayTimeout("gave up waiting for another write of this client to end")
        try:
            return self._cluster.across_reshards(
                lambda links: self._write(by_shard, links, deadline)
            )
        finally:
            self._turn.release()

    def _write(
        self, by_shard: Mapping[int, list[WriteCall]], links: list[Link], deadline: Deadline
    ) -> int:
        def send(link: Link) -> GrpcReply[pb.WriteResponse]:
            self._reader.id = self._cluster.sender.id  # which a forked copy has anew
            self._reader.sequence += 1
            call = by_shard[link.index][turn]
            request = call.request(self._cluster.table, self._reader)
            return self._buffers.send(link, call, request, deadline.remaining_s())

        live = 0
        turn = 0
        # The keys of a shard that a reshard has removed are stale.
        while links := [link for link in links if turn < len(by_shard.get(link.index, ()))]:
            live += sum(answer.live for answer in self._cluster.call_all(links, send, deadline))
            for link in links:
                self._buffers.note_answer(link)
            turn += 1
        return live


class BackgroundWriter:
    """Makes the Write calls of a Learner's requests. Only one request at a time has any."""

    def __init__(self, clusters: Sequence[Cluster], shared_memory: bool) -> None:
        self._clusters = clusters
        self._buffers = _WriteBuffers(shared_memory)

    def write(
        self, calls: Mapping[ShardView, list[WriteCall]], reader_id: int, sequence: int
    ) -> bool:
        """Makes each shard's calls in order, the shards side by side. False if a shard has failed.

        A write that a shard refuses is given up, and the Learner's next call raises the error.
        """
        if not calls:
            return True
        reader = pb.Reader(id=reader_id, sequence=sequence)
        waiting = {cast(Link, shard): list(own) for shard, own in calls.items()}
        have_answered = True
        while waiting:
            replies = {link: self._send(link, own[0], reader) for link, own in waiting.items()}
            for link, reply in replies.items():
                cluster = self._cluster_of(link)
                call = waiting[link][0]
                try:
                    reply.result()
                    call.is_answered = True
                except Unavailable as error:
                    cluster.mark_down(link, error)
                    have_answered = False
                    del waiting[link]
                    continue
                except InvalidInput as error:
                    cluster.guard.fail(error)
                    call.is_answered = not (call.parts and call.updates)
                    call.parts = []  # its updates go again, without it
                self._buffers.note_answer(link)
                if call.is_answered:
                    del waiting[link][0]
            waiting = {link: own for link, own in waiting.items() if own}
        return have_answered

    def _send(self, link: Link, call: WriteCall, reader: pb.Reader) -> GrpcReply[pb.WriteResponse]:
        request = call.request(self._cluster_of(link).table, reader)
        return self._buffers.send(link, call, request, FOREVER)  # pings find a dead shard

    def _cluster_of(self, link: Link) -> Cluster:
        return next(cluster for cluster in self._clusters if cluster.has_shard(link))
