"""The backend for a service: a Cluster for each table, and calls over gRPC."""

import _thread
import contextlib
from collections.abc import Callable, Collection, Generator, Mapping, Sequence

from apex_replay._backend import (
    ALL_SHARDS,
    Backend,
    BatchSource,
    Decode,
    Feed,
    GetCall,
    Removal,
    Result,
)
from apex_replay._deadlines import Deadline, deadline_in
from apex_replay._guard import Guard
from apex_replay._recording.step_sender import StepSender
from apex_replay._recording.writer import Writer
from apex_replay._remote.cluster import Answer, Cluster
from apex_replay._remote.discovery import Given
from apex_replay._remote.grpc_calls import GrpcItems, GrpcReply
from apex_replay._remote.grpc_transport import Dial, JobIds
from apex_replay._remote.link import Link
from apex_replay._remote.params_channel import RemoteParams
from apex_replay._remote.sampling.driver import RemoteBatchSource, RemoteFeed
from apex_replay._remote.threads import start_thread
from apex_replay._remote.write_calls import WaitingWriter
from apex_replay._remote.writing.writer import RemoteWriter
from apex_replay._sampling.reader import Spec
from apex_replay._sampling.writes import Write
from apex_replay._values.mix import Mix
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import InvalidInput, ReplayError, ReplayTimeout, Unavailable
from apex_replay_core.health.history import ShardPoll
from apex_replay_proto.v1 import monitor_pb2
from apex_replay_proto.v1 import replay_pb2 as pb

_OBSERVE_S = 3.0

# Picks some of a table's shards.
_Choose = Callable[[list[Link]], list[Link]]


def _only(indices: Collection[int]) -> _Choose:
    """For calls by key. The keys of a shard that a reshard has removed are stale."""
    return lambda links: [link for link in links if link.index in indices]


def _read_to_the_end(call: GrpcItems[pb.GetResponse]) -> None:
    """A call that is closed before its end would keep its connection open."""
    with contextlib.suppress(ReplayError):
        for _ in call.blocks():
            pass


class RemoteBackend(Backend):
    """Owns the clusters, which do their own locking. It connects when it is first used."""

    params: RemoteParams
    other_user = "process"
    fork_advice = (
        "this client connected before the process forked, which gRPC does not survive; "
        "make it in the process that uses it, and start processes with 'spawn'"
    )

    def __init__(
        self, guard: Guard, table: str | Mix, given: Given, dial: Dial, job_ids: JobIds
    ) -> None:
        super().__init__(guard, table)
        self.clusters = [Cluster(guard, given, name, dial, job_ids) for name in self.tables]
        self.cluster = self.clusters[0]
        self.views = list(self.clusters)
        self.params = RemoteParams(self.cluster)
        self.service = self.address = self.cluster.address
        self._writers = [WaitingWriter(cluster) for cluster in self.clusters]
        self._stopped_instances: list[int] | None = None  # shards that this process has stopped

    # A client's parts

    def new_writer(self, sender: StepSender | None) -> Writer:
        return RemoteWriter(self, sender)

    def new_batch_source(self) -> BatchSource:
        deadlock_check = self.deadlock_check("samples")
        return RemoteBatchSource(self.clusters, self.new_reader(), self.guard, deadlock_check)

    def new_feed(self, spec: Spec, prefetch: int | None, shared_memory: bool) -> Feed:
        self.params.shares_memory &= shared_memory
        reader = self.new_reader()
        deadlock_check = self.deadlock_check("samples")
        return RemoteFeed(
            self.clusters, reader, self.guard, deadlock_check, spec, prefetch, shared_memory
        )

    # Descriptions

    def find(self, deadline: Deadline) -> None:
        self.cluster.find(deadline)

    def describe_live(self, deadline: Deadline) -> list[Link]:
        return self.cluster.describe_live(deadline)

    def describe_table(self, table: int, deadline: Deadline) -> None:
        self.clusters[table].describe_live(deadline)

    def describe_reachable(self, deadline: Deadline) -> list[Link]:
        return self.cluster.describe_reachable(deadline)

    def describe_all(self, deadline: Deadline) -> None:
        self.cluster.describe_all(deadline)

    def first_schema(self, deadline: Deadline) -> Schema | None:
        cluster = self.cluster
        try:
            if cluster.shards:
                cluster.describe(cluster.live(), deadline)
            else:
                cluster.try_to_find(deadline)
        except ReplayTimeout:
            return None
        return cluster.schema

    def ask_each(
        self, request: pb.DescribeRequest, deadline: Deadline, shards: slice = ALL_SHARDS
    ) -> list[pb.DescribeResponse]:
        answers = self._call(
            lambda links: links[shards],
            lambda link: link.transport.describe(request, deadline.remaining_s()),
            deadline,
        )
        return sorted(answers, key=lambda answer: answer.shard_index)

    def observe(self) -> list[ShardPoll]:
        request = monitor_pb2.ObserveRequest(tables=[self.table])
        links = self.cluster.shards
        calls = {link: link.transport.observe(request, _OBSERVE_S) for link in links if link.is_up}
        polls = []
        for link in links:
            try:
                answer = calls[link].result() if link in calls else link.problem or "it is silent"
            except ReplayError as error:
                answer = str(error)
            polls.append(ShardPoll.of(link.location, answer, self.table))
        return polls

    # The table's other operations

    def read(
        self,
        shard: int,
        request: pb.GetRequest | pb.ScanRequest,
        decode: Decode[Result],
        deadline: Deadline,
    ) -> Result:
        link = self._link(shard)

        def attempt() -> Result:
            link.note_transfer()
            if isinstance(request, pb.GetRequest):
                call = link.transport.get(request, deadline.remaining_s())
            else:
                call = link.transport.scan(request, deadline.remaining_s())
            return self._read_answer(link, call, decode)

        return self.cluster.persist(link, attempt, deadline)

    def get_each(self, asked: Sequence[GetCall], deadline: Deadline) -> None:
        self.guard.check_connected()
        links = [self._link(shard) for shard, _, _ in asked]
        calls: dict[Link, GrpcItems[pb.GetResponse]] = {}
        try:
            for link, (_, request, _) in zip(links, asked, strict=True):
                if link.is_up and link not in calls:
                    link.note_transfer()
                    calls[link] = link.transport.get(request, deadline.remaining_s())
            for link, (shard, request, decode) in zip(links, asked, strict=True):
                if call := calls.pop(link, None):
                    try:
                        self._read_answer(link, call, decode)
                        continue
                    except Unavailable as error:
                        self.cluster.mark_down(link, error)
                self.read(shard, request, decode, deadline)
        except Exception:
            for call in calls.values():
                _read_to_the_end(call)
            raise
        finally:
            for call in calls.values():
                call.close()

    def _read_answer(
        self, link: Link, call: GrpcItems[pb.GetResponse], decode: Decode[Result]
    ) -> Result:
        with contextlib.closing(call):
            head = call.head()
            if head.HasField("stats"):
                self.cluster.note_stats(link, head.stats)
            try:
                return decode(head, call.blocks())
            except InvalidInput:
                _read_to_the_end(call)
                raise

    def update(self, requests: Mapping[int, pb.UpdateRequest], deadline: Deadline) -> int:
        def send(link: Link) -> GrpcReply[pb.UpdateResponse]:
            link.note_transfer(requests[link.index].ByteSize())
            return link.transport.update(requests[link.index], deadline.remaining_s())

        return sum(answer.live for answer in self._call(_only(requests), send, deadline))

    def write(self, write: Write, table: int, deadline: Deadline) -> int:
        return self._writers[table].write(write, deadline)

    def delete(self, requests: Mapping[int, Removal], deadline: Deadline) -> int:
        first = next(iter(requests.values()))
        is_for_all = isinstance(first, pb.ExpireRequest)  # also for those that a reshard adds
        answers = self._call(
            list if is_for_all else _only(requests),
            lambda link: link.transport.delete(
                requests.get(link.index, first), deadline.remaining_s()
            ),
            deadline,
        )
        return sum(answer.deleted for answer in answers)

    def trim(self, request: pb.TrimRequest, deadline: Deadline) -> int:
        def choose(links: list[Link]) -> list[Link]:
            if len(request.shard_sizes) != len(links):  # a reshard has come between
                request.shard_sizes[:] = self.cluster.shard_sizes()
            return links

        answers = self._call(
            choose, lambda link: link.transport.trim(request, deadline.remaining_s()), deadline
        )
        return sum(answer.removed for answer in answers)

    def clear(self, request: pb.ClearRequest, deadline: Deadline) -> None:
        self._call(
            list, lambda link: link.transport.clear(request, deadline.remaining_s()), deadline
        )

    def snapshot(
        self, shard: int, request: pb.SnapshotRequest
    ) -> Generator[pb.SnapshotResponse, None, None]:
        with contextlib.closing(self._link(shard).transport.snapshot(request)) as call:
            yield from call

    def _link(self, shard: int) -> Link:
        if shard >= len(links := self.cluster.shards):
            raise self.cluster.resharded()
        return links[shard]

    def _call(
        self, choose: _Choose, call: Callable[[Link], GrpcReply[Answer]], deadline: Deadline
    ) -> list[Answer]:
        """Calls the chosen shards. After a reshard, it chooses among the new ones."""
        cluster = self.cluster
        return cluster.across_reshards(
            lambda links: cluster.call_all(choose(links), call, deadline)
        )

    # For the guard, and for the end of the program

    def has_connected(self) -> bool:
        return any(cluster.has_connected() for cluster in self.clusters)

    def has_same_service(self, other: Backend, deadline: Deadline) -> bool:
        """A service has many addresses, so this also goes by the processes that have answered."""
        if not isinstance(other, RemoteBackend):
            return False
        if set(self.view.instance_ids()).intersection(other.view.instance_ids()) - {0}:
            return True
        if self.service != other.service:
            return False
        # The two have met different processes there, and only a shard knows if they are one job's.
        live = {link.address for link in self.cluster.live()}
        link = next((link for link in other.cluster.shards if link.address in live), None)
        return link is None or not link.is_refused(other.table, deadline)

    def note_stop_of(self, ports: Collection[int]) -> bool:
        """A host has many names, so a service on another host with the same port counts too."""
        if any(link.is_other_job for link in self.cluster.shards):
            return False
        own_ports = {address.port for address in self.cluster.addresses()}
        if own_ports and own_ports.issubset(ports):
            self._stopped_instances = self.view.instance_ids()
            self.guard.note_service_stops()
        return not own_ports.isdisjoint(ports)

    def has_service_stopped(self) -> bool:
        return self._stopped_instances == self.view.instance_ids()

    def may_outlast_process(self) -> bool:
        return self.view.may_have_data_dir() or not self.has_service_stopped()

    def postpone_if_mid_call(self, close: Callable[[], None]) -> bool:
        """Nothing is postponed: background threads do the sending, whatever the caller was at."""
        return False

    def close_dropped(self) -> None:
        guard = self.guard
        # An actor's steps wait for the service until the program ends.
        deadline = deadline_in(None if guard.holds_steps else guard.timeout_s)
        # Thread.start takes a lock and waits, so it is left to a bare thread.
        _thread.start_new_thread(start_thread, ("close", guard.close_unattended, deadline))

    def close(self) -> None:
        super().close()
        for cluster in self.clusters:
            cluster.close()
