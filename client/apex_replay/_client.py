"""The plain client."""

import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from apex_replay import _params
from apex_replay._access import TLS, File
from apex_replay._base.client import BaseClient
from apex_replay._batch import Batch, keys_in, warn_of_hidden_fields
from apex_replay._connection.deadlock_check import WRITER, DeadlockCheck
from apex_replay._flow.deadlines import Deadline, poll_pause_s
from apex_replay._flow.pending_block import PendingBlock
from apex_replay._info import TableInfo, table_info
from apex_replay._inputs import nests
from apex_replay._inputs.convert import finite_column, key_column, real_option
from apex_replay._params import Params
from apex_replay._sampling import lookup
from apex_replay._sampling.reader import MAX_BETA, POLL_S, Reader, Spec
from apex_replay._sampling.rounds import Drawn, Round, give_back
from apex_replay._sampling.updates import Updates
from apex_replay._writing.writer import Writer
from apex_replay_proto import keys as key_rules
from apex_replay_proto.arrays import Array, Floats, Ints
from apex_replay_proto.codec.encoder import Encoder
from apex_replay_proto.codec.schema import Nest, Schema
from apex_replay_proto.v1 import replay_pb2 as pb


class Client(BaseClient):
    """Inserts, samples and updates any data. Each call returns once the service has applied it.

    Args:
        address: any one shard, as "host:port"; or every shard, separated by commas.
        table: the table's name.
        token: the service's token, or the Path of its file. None reads APEX_REPLAY_TOKEN.
        tls: for a service with a certificate: a TLS, the file of the authority to trust, or True
            to trust the public ones.
        timeout: the seconds that one call may wait, or None for ever.

    A client may be made before its service starts, and shared between threads.
    """

    def __init__(
        self,
        address: str | Sequence[str],
        *,
        table: str = "replay",
        token: str | File | None = None,
        tls: TLS | File | bool | None = None,
        timeout: float | None = 60.0,
    ) -> None:
        super().__init__(address, table, token, tls, timeout)
        self._party = DeadlockCheck(self._cluster, WRITER)
        self._writer = Writer(self._cluster, self._timeout_s, self._party)
        self._queue_turn = threading.Lock()  # a queue's reader has one call at a time
        self._reader = Reader(self._cluster)
        self._encoder: Encoder | None = None

    def insert(self, data: Mapping[str, Any], priorities: Any = None) -> NDArray[np.int64]:
        """Stores items, and returns their keys.

        Args:
            data: a dict, which may nest dicts and tuples, of arrays with one row for each item.
                A table's first insert fixes their names, dtypes and shapes. Later ones are cast to
                those dtypes, if that at most rounds a float.
            priorities: one for each item, or one for all, taken as TD errors are. With None, the
                items get the highest priority in the table.
        """
        return self._insert(data, priorities, are_final=False)

    def sample(
        self,
        batch_size: int,
        *,
        beta: float = 0.4,
        normalize: str = "batch",
        stratified: bool = True,
        replace: bool = True,
    ) -> Batch:
        """Draws a batch, once the table holds min_size items. The arguments are as for Learner."""
        deadline = self._begin()
        spec = Spec.checked(batch_size, normalize, stratified, replace)
        beta = real_option("beta", beta, 0, MAX_BETA)
        self._cluster.find(deadline)
        self._reader.party.thread = threading.get_ident()
        if not self._cluster.is_queue:
            return self._draw(spec, deadline).weighted(beta, self._cluster)
        with self._queue_turn:
            batch = self._draw(spec, deadline).weighted(beta, self._cluster)
            progress = self._reader.progress
            progress.used = progress.kept = progress.used + len(batch)
            return batch

    def update(self, keys: Any, td_errors: Any) -> int:
        """Sets the priorities of `keys` (or a Batch). Returns how many distinct keys were live."""
        deadline = self._begin()
        self._cluster.find(deadline)
        links, live = self._cluster.links, 0
        for part in Updates.checked(keys, td_errors, self._cluster.table, len(links)).in_requests():
            requests = {
                link: pb.UpdateRequest(table=self._cluster.table, updates=own.to_proto())
                for link, own in part.by_shard(links).items()
            }
            live += sum(a.live for a in self._cluster.call_all("Update", requests, deadline))
        return live

    def get(self, keys: Any) -> dict[str, Any]:
        """The items with these keys (or a Batch's), in order. One that is gone is InvalidInput."""
        deadline = self._begin()
        return lookup.get(
            self._cluster,
            key_column(keys_in(keys, self._cluster.table)),
            self._reader.recycler,
            deadline,
        )

    def trim(self) -> int:
        """Removes the oldest items down to the capacity, and returns their number."""
        request = pb.TrimRequest(table=self._cluster.table)
        return sum(answer.removed for answer in self._call_every_shard("Trim", request))

    def clear(self) -> None:
        """Removes every item and the schema, and sets the counters to 0. Params stay."""
        self._call_every_shard("Clear", pb.ClearRequest(table=self._cluster.table))
        self._cluster.schema = None

    def fetch_params(self) -> Params | None:
        """The latest params that a learner published, or None if there are none."""
        return _params.fetch_latest(self._cluster, self._begin())

    def info(self) -> TableInfo:
        """Sizes and counters, in total and by shard. It does not wait for a shard that is down."""
        deadline, cluster = self._begin(), self._cluster
        cluster.find(deadline)
        deadline = deadline.at_least(1.0)  # a frozen shard may have taken all the time
        while not (answered := cluster.describe([s for s in cluster.links if s.is_up], deadline)):
            deadline.pause(POLL_S, cluster.obstacle)
        return table_info(cluster, answered)

    def _begin(self) -> Deadline:
        self._check()
        return self._deadline()

    def _draw(self, spec: Spec, deadline: Deadline) -> Drawn:
        reader = self._reader
        started_at, has_heard = time.monotonic(), False
        while True:
            links = self._cluster.wait_for_live(deadline)
            batches, patience = reader.batches(links, spec, 1, has_heard), deadline.at_least(1.0)
            current = Round(reader, links, spec, batches, {}, patience, has_heard)
            current.hear()
            if drawn := current.receive():
                return drawn[0]
            if batches or reader.is_held(links, spec):
                reader.check_not_alone(spec, started_at)
                pause_s = poll_pause_s(time.monotonic() - started_at, POLL_S)
                deadline.pause(pause_s, lambda: reader.obstacle(spec))
            has_heard = True

    def _finish(self, deadline: Deadline) -> None:
        if self._queue_turn.acquire(blocking=False):
            give_back(self._reader, deadline)

    def _note_fork(self) -> None:
        super()._note_fork()
        self._reader.renew()

    def _stop(self) -> None:
        self._writer.stop()

    def _call_every_shard(self, method: str, request: Any) -> list[Any]:
        deadline = self._begin()
        self._cluster.find(deadline)
        return self._cluster.call_all(method, dict.fromkeys(self._cluster.links, request), deadline)

    def _insert(self, data: Mapping[str, Any], priorities: Any, are_final: bool) -> Ints:
        deadline = self._begin()
        nest, arrays = nests.flatten_items(data)
        schema, items = Schema(nest), len(arrays[0]) if arrays else 0
        given = np.full(items, np.nan)
        if priorities is not None:
            given = finite_column("priorities", priorities, items, broadcast=True)
        if not items:
            return np.empty(0, np.int64)
        encoder, arrays = self._fit(schema, nest, arrays, priorities is None, deadline)
        return self._send(encoder, arrays, given, are_final, deadline)

    def _fit(
        self, schema: Schema, nest: Nest, arrays: list[Array], needs_stats: bool, deadline: Deadline
    ) -> tuple[Encoder, list[Array]]:
        """Casts the arrays to the table's schema, if it has one."""
        links, known = self._cluster.wait_for_live(deadline), self._cluster.schema
        if known is None or known.id != schema.id or (needs_stats and len(links) > 1):
            self._cluster.describe_live(deadline)
            schema = self._cluster.schema or schema
            arrays = nests.conform(nest, arrays, schema.nest, (), "the table", self._cluster.warn)
        encoder = self._encoder
        if encoder is None or encoder.schema.nest != schema.nest:
            encoder = self._encoder = Encoder(schema)
            warn_of_hidden_fields(schema.nest.names, self._cluster.warn)
        return encoder, arrays

    def _send(
        self,
        encoder: Encoder,
        arrays: list[Array],
        priorities: Floats,
        are_final: bool,
        deadline: Deadline,
    ) -> Ints:
        self._party.thread = threading.get_ident()
        parcels: list[PendingBlock] = []
        items, start, most = len(priorities), 0, self._writer.block_items(len(priorities))
        try:
            for block in encoder.blocks(arrays, items, most, len(self._cluster.live())):
                self._writer.wait(self._writer.has_room, deadline)
                parcels.append(
                    PendingBlock(
                        encoder.schema, block, priorities[start:][: block.items], are_final
                    )
                )
                self._writer.submit(parcels[-1])
                start += block.items
            found = []
            for parcel in parcels:
                self._writer.wait(parcel.is_settled, deadline)
                if parcel.error:
                    raise parcel.error
                found.append(parcel.first_key + key_rules.STEP * np.arange(parcel.block.items))
            return np.concatenate(found)
        finally:
            for parcel in parcels:
                parcel.is_abandoned = True
