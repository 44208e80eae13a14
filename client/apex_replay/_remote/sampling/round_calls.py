"""Makes the calls of a Round, and reads their answers."""

import contextlib
import math
from collections.abc import Callable, Iterator, Mapping

from apex_replay._deadlines import Deadline
from apex_replay._remote.cluster import Cluster
from apex_replay._remote.link import Link
from apex_replay._remote.mix_cluster import Source
from apex_replay._remote.sampling.reader import Reader
from apex_replay._remote.sampling.rounds import Drawn, Round
from apex_replay._remote.shared_buffers import SharedBuffers
from apex_replay_core.codec.blocks import Block
from apex_replay_core.errors import ReplayError, Unavailable
from apex_replay_core.transport import Items
from apex_replay_proto.v1 import replay_pb2 as pb

Ask = Callable[[Link, pb.SampleRequest], Items[pb.SampleResponse]]


def by_calls(timeout_s: float) -> Ask:
    """Makes a call of its own for each request."""
    return lambda link, request: link.transport.sample(request, timeout_s)


class RoundCalls:
    """Owns a round's calls, which start at once. One thread calls `read_heads`, then `receive`."""

    def __init__(
        self,
        cluster: Source,
        links: list[Link],
        round_: Round,
        ask: Ask,
        updates: Mapping[Link, pb.Updates] | None = None,
        buffers: SharedBuffers | None = None,
    ) -> None:
        self.unanswered, self.was_kept = list(links), False  # see Round.was_kept
        self._cluster, self._round = cluster, round_
        self._buffers = buffers or SharedBuffers(is_enabled=False)
        self._calls: dict[Link, Items[pb.SampleResponse]] = {}
        self._heads: list[pb.SampleResponse] = []
        self._shared: dict[Link, list[Block]] = {}
        schema = cluster.schema
        item_bytes = schema.item_bytes if schema and not schema.variable else math.inf
        with self._ending_on_error():
            for link, request in zip(links, round_.requests(), strict=True):
                if updates and link in updates:
                    request.updates.CopyFrom(updates[link])
                    link.note_transfer(2 * len(updates[link].keys))
                if items := sum(request.counts):
                    request.share_id = self._buffers.id_for(link)
                    link.note_transfer(items * item_bytes)
                self._calls[link] = ask(link, request)

    def read_heads(self) -> None:
        """Reads each shard's first response. Those that gave none stay in `unanswered`."""
        try:
            with self._ending_on_error():
                for link, call in self._calls.items():
                    self._read_head(link, call)
            self.was_kept = self._round.was_kept(self._heads)
        finally:
            for link in self.unanswered:
                self._buffers.drop(link)

    def receive(self) -> list[Drawn]:
        """The batches; or none, if the plan was not kept or a shard failed on the way."""
        with contextlib.suppress(Unavailable), self._ending_on_error():
            if self._round.batches and self.was_kept:
                return self._round.assemble(self._heads, [*map(self._blocks, self._calls)])
            self._read_to_the_end()
        return []

    def _read_head(self, link: Link, call: Items[pb.SampleResponse]) -> None:
        try:
            head = call.head()
        except Unavailable as error:
            self._cluster.mark_down(link, error)
            return
        self.unanswered.remove(link)
        self._heads.append(head)
        self._round.note_head(link, head)
        self._shared[link] = self._buffers.blocks(link, head)
        # A copy, since a part of a message keeps all of it in memory.
        self._cluster.note_stats(link, pb.Stats.FromString(head.stats.SerializeToString()))

    def _blocks(self, link: Link) -> Iterator[Block]:
        try:
            yield from self._calls[link].blocks()
        except Unavailable as error:
            self._cluster.mark_down(link, error)
            raise
        yield from self._shared[link]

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


def give_back(cluster: Cluster, reader: Reader, deadline: Deadline) -> None:
    """Returns to a queue whatever this client has fetched and its user has not had."""
    reader.progress.kept = reader.progress.used
    request = pb.SampleRequest(table=cluster.table, reader=reader.progress)
    cluster.call_all(
        cluster.shards,
        lambda link: link.transport.sample_nothing(request, deadline.remaining_s()),
        deadline,
    )
