"""A round of sampling: one request to every live shard, with updates, for some batches."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from apex_replay._batch import Batch, warn_of_hidden_fields
from apex_replay._connection.cluster import Cluster
from apex_replay._connection.link import Call, Link
from apex_replay._connection.shared_buffers import Shares
from apex_replay._flow import pacing
from apex_replay._flow.deadlines import Deadline
from apex_replay._sampling import planning
from apex_replay._sampling.columns import Columns
from apex_replay._sampling.lookup import blocks_of
from apex_replay._sampling.reader import Reader, Spec
from apex_replay_proto.arrays import Floats, Ints, from_bytes
from apex_replay_proto.codec.blocks import Block
from apex_replay_proto.codec.schema import Schema
from apex_replay_proto.errors import InvalidInput, Unavailable
from apex_replay_proto.net import framing
from apex_replay_proto.v1 import replay_pb2 as pb


class Drawn(NamedTuple):
    """A batch that lacks only its weights, since beta is not known until it is delivered."""

    key: Ints
    relative_probability: Floats
    probability: Floats
    priority: Floats
    data: dict[str, Any]

    def weighted(self, beta: float, cluster: Cluster) -> Batch:
        weight = planning.weights(self.relative_probability, beta, cluster.warn)
        batch = Batch(self.key, weight, self.probability, self.priority, self.data)
        batch._drawn_from = cluster.table
        return batch


class _Answer(NamedTuple):
    head: pb.SampleResponse
    blocks: list[Block]


class Round:
    """Making one sends its requests. `hear`, then `receive`, read the answers."""

    def __init__(
        self,
        reader: Reader,
        links: list[Link],
        spec: Spec,
        batches: int,
        updates: dict[Link, pb.Updates],
        deadline: Deadline,
        is_waiting: bool,
        shares: Shares | None = None,
    ) -> None:
        """With 0 batches, a round only applies the updates and refreshes the shards' stats."""
        self.batches = batches
        self.unheard = list(links)
        self._reader, self._cluster, self._spec = reader, reader.cluster, spec
        self._schema, self._shares = self._cluster.schema, shares or Shares(is_enabled=False)
        self._answers: list[_Answer] = []
        stats, settings = [link.stats for link in links], self._cluster.settings
        self._planned_for = [shard.instance_id for shard in stats]
        charges = [pacing.Charge()] * len(links)
        if batches and settings.samples_per_insert and len(self._cluster.links) > 1:
            charges = pacing.charges(settings, stats, batches * spec.batch_size)
        if len(links) > 1 and batches:
            self._plan = planning.plan(
                stats, spec.batch_size, batches, spec.stratified, spec.replace, reader.rng
            )
        else:
            counts = np.full((batches, len(links)), spec.batch_size)
            self._plan = planning.Plan(np.ones(1), counts, is_massless=True)
        self._calls: dict[Link, Call] = {}
        reader.party.count(0)
        is_waiting &= not batches
        for link, own, charge in zip(links, self._plan.counts.T.tolist(), charges, strict=True):
            request = pb.SampleRequest(
                table=self._cluster.table,
                updates=updates.get(link),
                counts=own,
                independent=not spec.stratified,
                allow_massless=self._plan.is_massless,
                known_schema_id=self._schema.id if self._schema else 0,
                distinct=not spec.replace,
                reader=reader.progress if self._cluster.is_queue else None,
                reader_waits=is_waiting and reader.is_held(links, spec),
                share_id=self._shares.id_for(link) if any(own) else 0,
                charged=charge.charged,
                warm_up=charge.warm_up,
            )
            self._calls[link] = link.start("Sample", request, deadline.for_grpc())

    def hear(self) -> None:
        """Reads each shard's first response. Those that gave none stay in `unheard`."""
        try:
            for link, call in self._calls.items():
                try:
                    blocks, head = framing.read(next(call), pb.SampleResponse)
                except (Unavailable, StopIteration) as error:
                    self._cluster.mark_down(link, error)
                    continue
                self.unheard.remove(link)
                self._reader.party.count(len(head.keys) // 8)
                self._answers.append(_Answer(head, blocks + self._shares.blocks(link, head)))
                # A copy, since a part of a message keeps all of it in memory.
                self._cluster.heard(link, pb.Stats.FromString(head.stats.SerializeToString()))
        except BaseException:
            self.cancel()
            raise
        finally:
            for link in self.unheard:
                self._shares.drop(link)

    def receive(self) -> list[Drawn]:
        """The batches; or none, if the shards changed so much that the plan could not be kept."""
        try:
            if self.batches and self.was_kept():
                return self._assemble()
            for link in self._calls if not self.batches else ():
                list(self._blocks(link, []))  # a call read to its end needs no cancelling
        except Unavailable:
            pass
        finally:
            self.cancel()
        return []

    def cancel(self) -> None:
        for call in self._calls.values():
            call.cancel()

    def was_kept(self) -> bool:
        heads = [answer.head for answer in self._answers]
        if self.unheard or not all(
            head.drawn and link.is_up for head, link in zip(heads, self._calls, strict=True)
        ):
            return False
        if [head.stats.instance_id for head in heads] != self._planned_for:  # one has restarted
            return False
        if len(self._cluster.links) == 1:
            return True
        if sum(head.stats.size for head in heads) < self._cluster.settings.min_size:
            return False
        # Items of no mass may only be drawn while there are no others.
        drew = [h for h, own in zip(heads, self._plan.counts.T, strict=True) if own.any()]
        return all(h.stats.mass for h in drew) or not any(h.stats.mass for h in heads)

    def _assemble(self) -> list[Drawn]:
        size, plan = self._spec.batch_size, self._plan
        total = self.batches * size
        counts = plan.counts.sum(axis=0).tolist()
        columns = Columns(self._schema_of(counts), total, self._reader.recycler)
        key, probability, priority = np.empty(total, np.int64), np.ones(total), np.empty(total)
        # A lone shard has shuffled its own.
        rows = planning.destinations(plan.counts, self._reader.rng) if len(counts) > 1 else None
        for shard, (link, (head, first)) in enumerate(zip(self._calls, self._answers, strict=True)):
            count = counts[shard]
            columns.fill(self._blocks(link, first), count, rows[shard] if rows else None)
            if count:
                own = rows[shard] if rows else slice(None)
                masses = from_bytes("masses", head.masses, np.float64, count)
                key[own] = from_bytes("keys", head.keys, np.int64, count)
                priority[own] = from_bytes("priorities", head.priorities, np.float64, count)
                if not self._cluster.is_queue:  # where nothing is left to chance
                    probability[own] = planning.probabilities(
                        plan.shares[shard], masses, head.stats
                    )
        self._reader.sent_item_bytes = columns.received_bytes // total
        stats = [answer.head.stats for answer in self._answers]
        if self._cluster.is_queue:
            relative = np.ones((self.batches, size))
        else:
            relative = planning.relative_probabilities(
                probability.reshape(-1, size), self._spec.normalize, plan.shares, stats
            )
        parts = (slice(start, start + size) for start in range(0, total, size))
        return [
            Drawn(key[part], own, probability[part], priority[part], columns.data(part))
            for part, own in zip(parts, relative, strict=True)
        ]

    def _schema_of(self, counts: list[int]) -> Schema:
        heads = [answer.head for answer, n in zip(self._answers, counts, strict=True) if n]
        if len({head.stats.schema_id for head in heads}) > 1:
            raise InvalidInput(
                f"the shards of table {self._cluster.table!r} hold items of different schemas, as "
                "after a clear() that did not reach all of them; clear() it again"
            )
        schema, schema_id = self._schema, heads[0].stats.schema_id
        if schema is None or schema.id != schema_id:
            schema = Schema.from_proto(heads[0].schema)
        # From the lowest shard that has the schema, whichever shards this batch is drawn from.
        lowest = next(head for head, _ in self._answers if head.stats.schema_id == schema_id)
        schema = schema.with_key_order(lowest.key_order)
        if schema is not self._schema:
            self._cluster.schema = schema
        warn_of_hidden_fields(schema.nest.names, self._cluster.warn)
        return schema

    def _blocks(self, link: Link, first: list[Block]) -> Iterator[Block]:
        try:
            yield from blocks_of(self._calls[link], pb.SampleResponse, first)
        except Unavailable as error:
            self._cluster.mark_down(link, error)
            raise


def give_back(reader: Reader, deadline: Deadline) -> None:
    """Returns to a queue whatever this client has fetched and its user has not had."""
    cluster = reader.cluster
    if cluster.is_queue and reader.party.thread:
        reader.progress.kept = reader.progress.used
        request = pb.SampleRequest(table=cluster.table, reader=reader.progress)
        (link,) = cluster.links
        cluster.persist(
            link, lambda: list(link.start("Sample", request, deadline.for_grpc())), deadline
        )
