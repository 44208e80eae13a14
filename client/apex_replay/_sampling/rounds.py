"""A round of sampling: one request to every live shard, for some batches. No I/O."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from apex_replay._flow import pacing
from apex_replay._flow.table_view import ShardView
from apex_replay._inputs.hidden_fields import warn_of_hidden_fields
from apex_replay._sampling import planning
from apex_replay._sampling.columns import Columns
from apex_replay._sampling.reader import Reader, Spec
from apex_replay_proto.arrays import Floats, Ints, from_bytes
from apex_replay_proto.codec.blocks import Block
from apex_replay_proto.codec.schema import Schema
from apex_replay_proto.errors import InvalidInput
from apex_replay_proto.v1 import replay_pb2 as pb


class Drawn(NamedTuple):
    """A batch that lacks only its weights, since beta is not known until it is delivered."""

    key: Ints
    relative_probability: Floats
    probability: Floats
    priority: Floats
    data: dict[str, Any]


class Round:
    """Owns a plan of how many items of each batch come from each shard. One thread uses it."""

    def __init__(
        self,
        reader: Reader,
        shards: Sequence[ShardView],
        spec: Spec,
        batches: int,
        is_waiting: bool,
    ) -> None:
        """With 0 batches, a round only applies updates and refreshes the shards' stats.

        `is_waiting`: a caller is waiting for a batch, which `status` then shows.
        """
        self.batches, self._shards = batches, shards
        self._reader, self._view, self._spec = reader, reader.view, spec
        self._schema = self._view.schema
        self._is_held = is_waiting and not batches and reader.is_held(shards, spec)
        stats, settings = [shard.stats for shard in shards], self._view.settings
        self._planned_for = [shard.instance_id for shard in stats]
        self._charges = [pacing.Charge()] * len(shards)
        if batches and settings.samples_per_insert and len(self._view.shards) > 1:
            self._charges = pacing.charges(settings, stats, batches * spec.batch_size)
        if len(shards) > 1 and batches:
            self._plan = planning.plan(
                stats, spec.batch_size, batches, spec.stratified, spec.replace, reader.rng
            )
        else:
            counts = np.full((batches, len(shards)), spec.batch_size)
            self._plan = planning.Plan(np.ones(1), counts, is_massless=True)

    def requests(self) -> list[pb.SampleRequest]:
        """One for each shard."""
        return [
            pb.SampleRequest(
                table=self._view.table,
                counts=counts,
                independent=not self._spec.stratified,
                allow_massless=self._plan.is_massless,
                known_schema_id=self._schema.id if self._schema else 0,
                distinct=not self._spec.replace,
                reader=self._reader.progress if self._view.is_queue else None,
                reader_waits=self._is_held,
                charged=charge.charged,
                warm_up=charge.warm_up,
            )
            for counts, charge in zip(self._plan.counts.T.tolist(), self._charges, strict=True)
        ]

    def was_kept(self, heads: Sequence[pb.SampleResponse]) -> bool:
        """False if a shard did not answer, or they changed so much that the plan does not hold."""
        if [head.stats.instance_id for head in heads] != self._planned_for:
            return False
        if not all(
            head.drawn and shard.is_up for head, shard in zip(heads, self._shards, strict=True)
        ):
            return False
        if len(self._view.shards) == 1:
            return True
        if sum(head.stats.size for head in heads) < self._view.settings.min_size:
            return False
        # Items of no mass may only be drawn while there are no others.
        drew = [h for h, own in zip(heads, self._plan.counts.T, strict=True) if own.any()]
        return all(h.stats.mass for h in drew) or not any(h.stats.mass for h in heads)

    def assemble(
        self, heads: Sequence[pb.SampleResponse], blocks: Sequence[Iterable[Block]]
    ) -> list[Drawn]:
        """Decodes the shards' answers to a plan that was kept."""
        size, plan, is_queue = self._spec.batch_size, self._plan, self._view.is_queue
        total, counts = self.batches * size, plan.counts.sum(axis=0).tolist()
        columns = Columns(self._schema_of(heads, counts), total, self._reader.recycler)
        key, probability, priority = np.empty(total, np.int64), np.ones(total), np.empty(total)
        # A lone shard has shuffled its own.
        rows = planning.destinations(plan.counts, self._reader.rng) if len(counts) > 1 else None
        for shard, (head, count) in enumerate(zip(heads, counts, strict=True)):
            columns.fill(blocks[shard], count, rows[shard] if rows else None)
            if count:
                own = rows[shard] if rows else slice(None)
                masses = from_bytes("masses", head.masses, np.float64, count)
                key[own] = from_bytes("keys", head.keys, np.int64, count)
                priority[own] = from_bytes("priorities", head.priorities, np.float64, count)
                if not is_queue:  # where nothing is left to chance
                    probability[own] = planning.probabilities(
                        plan.fractions[shard], masses, head.stats
                    )
        self._reader.sent_item_bytes = columns.received_bytes // total
        if is_queue:
            relative = np.ones((self.batches, size))
        else:
            stats = [head.stats for head in heads]
            relative = planning.relative_probabilities(
                probability.reshape(-1, size), self._spec.normalize, plan.fractions, stats
            )
        parts = (slice(start, start + size) for start in range(0, total, size))
        return [
            Drawn(key[part], own, probability[part], priority[part], columns.data(part))
            for part, own in zip(parts, relative, strict=True)
        ]

    def _schema_of(self, heads: Sequence[pb.SampleResponse], counts: list[int]) -> Schema:
        drew = [head for head, count in zip(heads, counts, strict=True) if count]
        if len({head.stats.schema_id for head in drew}) > 1:
            raise InvalidInput(
                f"the shards of table {self._view.table!r} hold items of different schemas, as "
                "after a clear() that did not reach all of them; clear() it again"
            )
        schema, schema_id = self._schema, drew[0].stats.schema_id
        if schema is None or schema.id != schema_id:
            schema = Schema.from_proto(drew[0].schema)
        # From the lowest shard that has the schema, whichever shards this batch is drawn from.
        lowest = next(head for head in heads if head.stats.schema_id == schema_id)
        schema = schema.with_key_order(lowest.key_order)
        if schema is not self._schema:
            self._view.schema = schema
        warn_of_hidden_fields(schema.nest.names, self._reader.warn)
        return schema
