"""What both drivers of a Prefetcher do: make a request, keep the time, give items back."""

import threading
import time
from typing import cast

from apex_replay._deadlines import Deadline
from apex_replay._guard import Guard
from apex_replay._other_clients import DeadlockCheck
from apex_replay._remote.cluster import Cluster
from apex_replay._remote.grpc_calls import GrpcReply
from apex_replay._remote.link import Link
from apex_replay._remote.sampling.demands import Request
from apex_replay._remote.sampling.draw_calls import DrawCalls, Routes
from apex_replay._remote.sampling.prefetcher import Prefetcher
from apex_replay._remote.threads import Condition
from apex_replay._sampling.reader import Reader, Spec
from apex_replay_core.errors import ReplayError, ReplayTimeout
from apex_replay_proto.v1 import replay_pb2 as pb


class BaseDriver:
    """Owns a Prefetcher, which every thread uses under `_lock`. No call is made under that lock."""

    def __init__(
        self,
        clusters: list[Cluster],
        reader: Reader,
        guard: Guard,
        deadlock_check: DeadlockCheck,
        prefetcher: Prefetcher,
    ) -> None:
        self.reader = reader
        self._clusters = clusters
        self._guard = guard
        self._deadlock_check = deadlock_check
        self._prefetcher = prefetcher
        self._lock = threading.RLock()  # a signal handler may close the client at any moment
        self._changed = Condition(self._lock)  # callers wait on this
        for cluster in clusters:
            cluster.listeners.append(self._note_change)

    def _make(self, request: Request, routes: Routes) -> None:
        round_, messages = request.plan(self.reader)
        calls = DrawCalls(self._clusters, round_, routes)
        calls.send(cast(list[Link], request.shards), messages)
        calls.read_heads()
        with self._lock:
            self._prefetcher.note_heads(request, calls.unanswered, calls.was_kept, time.monotonic())
            if request.updates:  # which a flush may be waiting for
                self._changed.notify_all()
            self._wake_a_thread()
        drawn = calls.receive()
        with self._lock:
            self._prefetcher.note_batches(request, drawn, time.monotonic())
            self._changed.notify_all()  # this thread looks for the next request itself

    def _announce(self) -> None:
        """Call it under the lock, after any change that another thread may be waiting for."""
        self._changed.notify_all()
        self._wake_a_thread()

    def _wake_a_thread(self) -> None:
        """A request may be due, for a driver that has threads of its own to make it."""

    def _note_change(self) -> None:
        """A shard has gone up or down, or the client is closed."""
        with self._lock:
            if self._guard.is_closed:
                self._prefetcher.finish()
            self._announce()

    def _check_deadline(self, spec: Spec, deadline: Deadline) -> None:
        def obstacle() -> ReplayError:
            error = self.reader.obstacle(spec)
            return self._deadlock_check.explain(error) if waits_for_writers else error

        if waits_for_writers := self.reader.waits_for_writers(spec):
            self._deadlock_check.send_own_items(deadline.waited_s())
        deadline.check(obstacle)

    def _give_back(self, deadline: Deadline) -> None:
        """Returns to a queue, or under max_uses, what it has fetched and its user has not had."""
        self._clusters[0].wait(
            self._changed,
            self._is_quiet,
            lambda: ReplayTimeout("waiting for the last draw to end"),
            deadline,
        )
        for cluster in self._clusters:
            self._end_leases(cluster, deadline)

    def _end_leases(self, cluster: Cluster, deadline: Deadline) -> None:
        def call(link: Link) -> GrpcReply[pb.SampleResponse]:
            request = self.reader.giving_back(cluster, link)
            return link.transport.poll(request, deadline.remaining_s())

        if self.reader.is_queue:
            cluster.call_all(cluster.shards[:1], call, deadline)
        else:  # a shard forgets leases of uses when it restarts, so none is waited for
            cluster.call_each(cluster.live(), call)

    def _wait_for_shards(self, deadline: Deadline) -> None:
        """Until there are some to draw from."""
        for cluster in self._clusters:
            cluster.wait_for_live(deadline)
        if self.reader.is_queue:
            cluster = self._clusters[0]
            cluster.wait(self._changed, self.reader.live, cluster.obstacle, deadline)

    def _is_quiet(self) -> bool:
        """Whether no other thread has calls under way. A signal handler cannot wait for its own."""
        thread = threading.get_ident()
        return not any(each.shards and each.maker != thread for each in self._prefetcher.requests)
