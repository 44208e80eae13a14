"""A round of sampling: one request to every live shard, for some batches. No I/O."""

import itertools
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from apex_replay._sampling import pacing, splitting, weighting
from apex_replay._sampling.columns import Columns
from apex_replay._sampling.reader import Reader, Spec
from apex_replay._table_view import ShardView, has_several_distributions
from apex_replay_core import windows
from apex_replay_core.arrays import Array, Floats, Ints, check_count
from apex_replay_core.codec.blocks import Block
from apex_replay_core.codec.schema import Schema, difference
from apex_replay_core.errors import InvalidInput
from apex_replay_core.windows import Window
from apex_replay_proto.v1 import replay_pb2 as pb


class Drawn(NamedTuple):
    """A batch that lacks only its weights, since beta is not known until it is delivered."""

    key: Ints
    relative_probability: Floats
    probability: Floats
    priority: Floats
    data: dict[str, Any]
    window: Window | None = None
    table: Ints | None = None  # in a mix, each row's
    step_key: Ints | None = None  # for a Sequence, a row for each window


class Round:
    """Owns a plan of how many items of each batch come from each shard. One thread uses it.

    In a mix, a shard has a place in the plan for each table.
    """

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
        self.batches = batches
        self._reader = reader
        self._shards = shards
        self._spec = spec
        self._tables = reader.tables(shards)
        self._memories = reader.memories(shards)
        self._schemas = [table.view.schema for table in self._tables]
        # For each shard, the index of its table.
        self._table_of = [index for index, table in enumerate(self._tables) for _ in table.shards]
        self._is_held = is_waiting and not batches and reader.is_held(shards, spec)
        self._planned_for = self._identities(shard.stats for shard in shards)
        self._counts = np.full((batches, len(shards)), spec.batch_size)
        self._fractions = np.ones(len(shards))
        self._allows_massless = [True] * len(shards)
        if len(shards) > 1 and batches:
            self._plan()

    def requests(self) -> list[pb.SampleRequest]:
        """One for each shard."""
        spec = self._spec
        reader = self._reader
        views = [table.view for table in self._tables]
        # Only a round that draws is sure to have fresh sizes, and only such a round can trim.
        sizes = [view.shard_sizes() if self.batches else None for view in views]
        return [
            pb.SampleRequest(
                table=views[table].table,
                counts=counts,
                independent=not spec.stratified,
                allow_massless=allows_massless,
                known_schema_id=_known_id(self._schemas[table]),
                distinct=not spec.replace,
                reader=reader.progress if reader.is_queue else None,
                reader_waits=self._is_held,
                charged=charge.charged,
                warm_up=charge.warm_up,
                lead_offset=charge.lead_offset,
                window=windows.to_proto(spec.window) if spec.window else None,
                ignores_min_size=reader.is_mix,
                shard_sizes=sizes[table],
            )
            for table, counts, allows_massless, charge in zip(
                self._table_of,
                self._counts.T.tolist(),
                self._allows_massless,
                self._charges(),
                strict=True,
            )
        ]

    def note_head(self, shard: ShardView, head: pb.SampleResponse) -> None:
        if head.HasField("eligible"):
            self._reader.note_eligible(shard, self._spec, head.eligible)

    def was_kept(self, heads: Sequence[pb.SampleResponse]) -> bool:
        """False if a shard did not answer, or they changed so much that the plan does not hold."""
        if self._identities(head.stats for head in heads) != self._planned_for:
            return False
        if not all(
            head.drawn and shard.is_up for head, shard in zip(heads, self._shards, strict=True)
        ):
            return False
        if len(self._reader.views[0].shards) == 1 and not self._reader.is_mix:
            return True
        for memory in self._memories:
            own = heads[memory.columns]
            if sum(head.stats.size for head in own) < memory.min_size:
                return False
            # Items of no mass may only be drawn while there are no others.
            masses = np.array([_drawable(head).mass for head in own])
            if masses.any() and not masses[self._counts[:, memory.columns].any(axis=0)].all():
                return False
        return True

    def assemble(
        self, heads: Sequence[pb.SampleResponse], blocks: Sequence[Iterable[Block]]
    ) -> list[Drawn]:
        """Decodes the shards' answers to a plan that was kept."""
        reader = self._reader
        size = self._spec.batch_size
        total = self.batches * size
        counts = self._counts.sum(axis=0).tolist()
        columns = Columns(self._batch_schema(heads, counts), total, reader.recycler)
        # A lone shard has shuffled its own.
        rows = splitting.destinations(self._counts, reader.rng) if len(counts) > 1 else None
        for own, count, end in zip(blocks, counts, itertools.accumulate(counts), strict=True):
            columns.fill(own, count, None if rows is None else rows[end - count : end])

        def in_rows(values: Array) -> Array:
            """`values` are those of each shard in turn."""
            placed = np.empty_like(values)
            placed[slice(None) if rows is None else rows] = values
            return placed

        key = in_rows(_joined("keys", heads, counts, np.int64))
        priority = in_rows(_joined("priorities", heads, counts, np.float64))
        probability = np.ones(total)  # in a queue, where nothing is left to chance
        if not reader.is_queue:
            masses = _joined("masses", heads, counts, np.float64)
            stats = [_drawable(head) for head in heads]
            probability = in_rows(weighting.probabilities(self._fractions, masses, stats, counts))
        shard_of = np.zeros(0, np.int64)
        if reader.is_mix:
            shard_of = in_rows(np.arange(len(counts)).repeat(counts))
        reader.sent_item_bytes = columns.received_bytes // total
        relative = self._relative(probability.reshape(-1, size), shard_of.reshape(-1, size), heads)
        step_keys = self._step_keys(heads, counts)
        if step_keys is not None and rows is not None:
            step_keys = in_rows(step_keys)
        drawn = []
        for batch, start in enumerate(range(0, total, size)):
            part = slice(start, start + size)
            data = columns.data(part)
            table = None
            if reader.is_mix:
                table = np.take(self._table_of, shard_of[part])
                data["table"] = table.copy()
            numbers = (key[part], relative[batch], probability[part], priority[part])
            step_key = None if step_keys is None else step_keys[part].copy()
            drawn.append(Drawn(*numbers, data, self._spec.window, table, step_key))
        return drawn

    def _step_keys(self, heads: Sequence[pb.SampleResponse], counts: list[int]) -> Ints | None:
        """A row for each Sequence of each shard in turn; or None, if the shards sent none."""
        window = self._spec.window
        if not isinstance(window, windows.Sequence) or not any(head.step_keys for head in heads):
            return None
        steps = windows.steps_read(window)
        sizes = [count * steps for count in counts]
        return _joined("step_keys", heads, sizes, np.int64).reshape(-1, steps)

    def _identities(self, stats: Iterable[pb.Stats]) -> list[tuple[int, int]]:
        """What must stay the same from a plan to its answers."""
        if len(self._shards) == 1:  # a lone shard's masses are compared with no other's
            return [(each.instance_id, 0) for each in stats]
        return [(each.instance_id, each.law_id) for each in stats]

    def _plan(self) -> None:
        spec = self._spec
        reader = self._reader
        sizes = np.full((self.batches, 1), spec.batch_size)
        if len(self._memories) > 1:
            shares = np.array([memory.share for memory in self._memories])
            sizes = splitting.rounded(shares, sizes[:, 0], reader.rng)
        self._counts[:] = 0
        are_comparable = not any(has_several_distributions(table.shards) for table in self._tables)
        for memory, own_sizes in zip(self._memories, sizes.T, strict=True):
            stats = [reader.drawable(shard, spec) for shard in self._shards[memory.columns]]
            if not are_comparable:
                reader.warn(
                    "laws",
                    "the shards have different sampling options; until they agree, each gives its "
                    "share of a batch by its size, and `probability` and `weight` allow for that",
                )
                stats = [pb.Stats(size=s.size, mass=s.size if s.mass else 0) for s in stats]
            plan = splitting.split(stats, own_sizes, spec.stratified, spec.replace, reader.rng)
            self._counts[:, memory.columns] = plan.counts
            self._fractions[memory.columns] = plan.fractions
            self._allows_massless[memory.columns] = [plan.is_massless] * len(stats)

    def _charges(self) -> list[pacing.Charge]:
        """For each shard, what this round does to its part of the ratio's lead."""
        charges: list[pacing.Charge] = []
        for view, shards in self._tables:
            if self.batches and view.settings.samples_per_insert and len(view.shards) > 1:
                items = int(self._counts[:, len(charges) : len(charges) + len(shards)].sum())
                charges += pacing.charges(view.settings, [s.stats for s in shards], items)
            elif self._is_held and self._reader.lacks_items(shards, self._spec):
                charges += pacing.longer_warm_up(view.settings, [s.stats for s in shards])
            else:
                charges += [pacing.Charge()] * len(shards)
        return charges

    def _relative(
        self, probability: Floats, shard_of: Ints, heads: Sequence[pb.SampleResponse]
    ) -> Floats:
        """Each memory's rows have the weights that it would give them alone."""
        relative = np.ones_like(probability)
        if self._reader.is_queue:
            return relative
        normalize = self._spec.normalize
        for memory in self._memories:
            fractions = self._fractions[memory.columns]
            stats = [_drawable(head) for head in heads[memory.columns]]
            if len(self._memories) == 1:
                return weighting.relative_probabilities(probability, normalize, fractions, stats)
            is_own = (shard_of >= memory.columns.start) & (shard_of < memory.columns.stop)
            if is_own.any():
                own = np.where(is_own, probability, np.inf)
                relative[is_own] = weighting.relative_probabilities(
                    own, normalize, fractions, stats
                )[is_own]
        return relative

    def _batch_schema(self, heads: Sequence[pb.SampleResponse], counts: list[int]) -> Schema:
        found: dict[str, Schema] = {}
        for index, view in enumerate(self._reader.views):
            own = [shard for shard, table in enumerate(self._table_of) if table == index]
            drew = [heads[shard] for shard in own if counts[shard]]
            if known := [heads[shard] for shard in own if heads[shard].stats.schema_id]:
                schema = self._schema_of(index, drew or known[:1], known)
                window = self._spec.window
                found[view.table] = windows.schema_of(schema, window) if window else schema
        if self._reader.is_mix:
            _check_mix(found)
        return next(iter(found.values()))

    def _schema_of(
        self, table: int, drew: list[pb.SampleResponse], heads: list[pb.SampleResponse]
    ) -> Schema:
        view = self._reader.views[table]
        schema = self._schemas[table]
        schema_id = drew[0].stats.schema_id
        if any(head.stats.schema_id != schema_id for head in drew):
            raise InvalidInput(
                f"the shards of table {view.table!r} hold items of different schemas, as "
                "after a clear() that did not reach all of them; clear() it again"
            )
        # From the lowest shard that has the schema, whichever shards this batch is drawn from.
        lowest = next(head for head in heads if head.stats.schema_id == schema_id)
        if schema is None or (lowest.HasField("schema") and lowest.schema != schema.proto):
            schema = Schema.from_proto(lowest.schema)
        schema = schema.with_key_order(lowest.key_order)
        if schema is not self._schemas[table]:
            view.schema = schema
        return schema


def _joined(
    name: str, heads: Sequence[pb.SampleResponse], counts: list[int], dtype: type[np.generic]
) -> Array:
    """One field of each shard's answer in turn."""
    fields = [getattr(head, name) for head in heads]
    for field, count in zip(fields, counts, strict=True):
        check_count(name, field, dtype, count)
    return np.frombuffer(b"".join(fields), dtype)


def _known_id(schema: Schema | None) -> int:
    """The id says nothing of a tuple's names, which may be others after a clear."""
    return schema.id if schema and not schema.has_tuple_names else 0


def _drawable(head: pb.SampleResponse) -> pb.Stats:
    if head.stats.is_read_stalled and not head.keys:
        return pb.Stats()
    return head.eligible if head.HasField("eligible") else head.stats


def _check_mix(schemas: dict[str, Schema]) -> None:
    (first_name, first), *others = schemas.items()
    if "table" in first.nest.names:
        raise InvalidInput(
            f"a mix adds a field 'table', but the items of table {first_name!r} have one of that "
            "name; store yours under another"
        )
    for name, schema in others:
        if schema.id != first.id and schema.nest.bare() != first.nest.with_key_order(()):
            raise InvalidInput(
                f"table {name!r} cannot be mixed with table {first_name!r}: in its batches, "
                f"{difference(first.fields, schema.fields, repr(first_name))}"
            )
        first.check_tuple_names(schema, f"table {first_name!r}")
