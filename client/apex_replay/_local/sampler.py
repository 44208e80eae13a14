"""Draws from a Local in the caller's thread, decoding straight from the table's memory."""

import threading
import time
from collections.abc import Callable

from apex_replay._deadlines import Deadline
from apex_replay._local.cluster import LocalCluster
from apex_replay._remote.mix_cluster import Source
from apex_replay._remote.sampling.columns import data_of
from apex_replay._remote.sampling.on_demand import OnDemandSampler
from apex_replay._remote.sampling.reader import Reader, Spec
from apex_replay._remote.sampling.round_calls import RoundCalls, by_calls
from apex_replay._remote.sampling.rounds import Drawn, Round
from apex_replay_core.arrays import Array
from apex_replay_core.codec.schema import Schema
from apex_replay_core.transport import FOREVER
from apex_replay_proto.v1 import replay_pb2 as pb

# A draw that goes on waiting flushes only this often, as small blocks compress badly.
_FLUSH_EVERY_S = 0.25


class LocalSampler(OnDemandSampler):
    """Any thread may draw. It owns what it has worked out for the last batch, with no lock."""

    def __init__(
        self,
        cluster: LocalCluster,
        source: Source,
        reader: Reader,
        check_open: Callable[[], None],
        is_learner: bool = False,
    ) -> None:
        """`source` is the `cluster` itself, or a mix whose first table is that one's."""
        super().__init__(source, reader, check_open)
        self._local, self._transport = cluster, cluster.transport
        self._is_queue = source.is_queue
        self._needs_messages = self._is_queue or reader.is_mix
        if is_learner:
            self._deadlock_check.note_use()
        self._spec: Spec | None = None
        self._columns: tuple[Schema | None, int, Callable[[], list[Array]]] = (None, 0, list)

    def draw(self, spec: Spec, deadline: Deadline) -> Drawn:
        self._deadlock_check.note_use()
        return self.draw_now(spec) or self._wait_to_draw(spec, deadline)

    def draw_now(self, spec: Spec) -> Drawn | None:
        """The fast path of `draw`. Returns None, with nothing changed, if the batch needs that."""
        if self._needs_messages:
            return None
        if spec is not self._spec:
            self.reader.check(spec)
            self._spec = spec
        if not (drawn := self._transport.draw(self._local.table, spec)):
            return None
        keys, values, groups, schema, step_keys = drawn
        known_schema, known_size, allocate = self._columns
        if schema is not known_schema or len(keys) != known_size:
            allocate = self.reader.recycler.allocator(schema, len(keys))
            self._columns = (schema, len(keys), allocate)
        columns = allocate()
        for group in groups:
            group.decode(columns)
        if schema.variable:
            data = data_of(schema, columns, slice(None), self.reader.recycler)
        else:
            data = schema.build(columns)
        return Drawn(keys, values[2], values[1], values[0], data, spec.window, None, step_keys)

    def _wait_to_draw(self, spec: Spec, deadline: Deadline) -> Drawn:
        drawn, flush_at = list[Drawn](), 0.0

        def has_drawn() -> bool:
            nonlocal flush_at
            self._check_open()
            batch = self._try(spec, deadline)
            is_last_try = threading.active_count() == 1 or not deadline.remaining_s()
            if batch is None and (is_last_try or time.monotonic() >= flush_at):
                self._deadlock_check.flush_all_actors()
                flush_at = time.monotonic() + _FLUSH_EVERY_S
                batch = self._try(spec, deadline)
            drawn.extend([batch] if batch else [])
            return bool(drawn)

        self._local.wait_for_change(has_drawn, lambda: self._obstacle(spec), deadline)
        return drawn[0]

    def _try(self, spec: Spec, deadline: Deadline) -> Drawn | None:
        if self._is_queue:
            return self._try_queue(spec, deadline)
        if drawn := self.draw_now(spec):
            return drawn
        # A round for no batch brings the counts: to plan a mix by, or to say why a batch waits.
        links = self._cluster.live()
        round_ = Round(self.reader, links, spec, 0, is_waiting=False)
        RoundCalls(self._cluster, links, round_, by_calls(FOREVER)).read_heads()
        return self._ask(spec, deadline, True)[0]  # which shows in `info` that a reader waits

    def _try_queue(self, spec: Spec, deadline: Deadline) -> Drawn | None:
        """With a lease, so that Ctrl-C loses no batch."""
        try:
            return self._ask_queue(spec, deadline, True)[0]
        finally:
            if self._is_finished:  # a signal handler has closed the client, perhaps before the draw
                progress = self.reader.progress
                progress.kept = progress.used
                request = pb.SampleRequest(table=self._local.table, reader=progress)
                self._transport.sample_nothing(request, FOREVER)
