"""A round of sampling: one request to every live shard, for some batches. No I/O."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from apex_replay._sampling import batch_fields, pacing, placing, weighting
from apex_replay._sampling.arrivals import Listing
from apex_replay._sampling.decoding import Decoder, joined
from apex_replay._sampling.place import NOT_BEGUN, Marks, Place, Served, ShardName, start_us
from apex_replay._sampling.placing import Placement
from apex_replay._sampling.planning import Plan
from apex_replay._sampling.reader import Reader, Spec
from apex_replay._table_view import ShardView
from apex_replay_core import filters, windows
from apex_replay_core.arrays import Array, Bools, Floats, Ints
from apex_replay_core.codec.blocks import Block
from apex_replay_core.windows import Window
from apex_replay_proto.v1 import replay_pb2 as pb

Heads = Sequence[pb.SampleResponse]


class Drawn(NamedTuple):
    """A batch that lacks only its weights, since beta is not known until it is delivered."""

    key: Ints
    relative_probability: Floats
    probability: Floats
    priority: Floats
    data: dict[str, Any]
    window: Window | None = None
    table: Ints | None = None  # in a mix, each row's
    step_key: Ints | None = None  # for a Sequence or an Episode, a row for each window
    left_out: dict[str, Array] | None = None  # the client's own fields that are not in `data`
    fetched: dict[str, Any] | None = (
        None  # if more was fetched than `data` has, whose arrays it has
    )
    place: Place | None = None  # under fresh_first or max_uses: the reader's, after this batch


class Round:
    """Owns a plan of how many items of each batch come from each shard. One thread uses it.

    In a mix, a shard has a column in the plan for each table.
    """

    def __init__(
        self,
        reader: Reader,
        shards: Sequence[ShardView],
        spec: Spec,
        batches: int,
        is_waiting: bool,
        held_s: float = 0.0,
    ) -> None:
        """With 0 batches, a round only applies updates and refreshes what is known of the shards.

        If a caller `is_waiting`, and has been held for `held_s`, `status` shows that and why.
        """
        self.batches = batches
        self.holds_uses = reader.holds_uses
        self._reader = reader
        self._shards = shards
        self._spec = spec
        self._used = reader.used  # first, so that it cannot be past the other
        self._kept = reader.kept
        self._tables = reader.tables(shards)
        self._memories = reader.memories(shards)
        self._decoder = Decoder(reader, self._tables, spec)
        # For each shard, the index of its table.
        self._table_of = [index for index, table in enumerate(self._tables) for _ in table.shards]
        self._is_held = is_waiting and not batches and reader.is_held(shards, spec)
        self._wait = None
        if (self._is_held or (is_waiting and held_s)) and (reason := reader.reason(shards, spec)):
            self._wait = pb.ReaderWait(reader_id=reader.progress.id, reason=reason, waited_s=held_s)
        self._planned_for = self._identities(shard.stats for shard in shards)
        self._plan = Plan(reader, shards, self._memories, spec, batches)
        self._listings: dict[ShardView, Listing] = {}
        self._refunds: dict[int, int] = {}  # by the index of a table

    @property
    def is_merged(self) -> bool:
        """Whether the shards send more rows than the batches keep."""
        return bool(self._plan.merges)

    def requests(self) -> list[pb.SampleRequest]:
        """One for each shard."""
        spec = self._spec
        reader = self._reader
        views = [table.view for table in self._tables]
        # Only a round that draws is sure to have fresh sizes, and only such a round can trim.
        sizes = [view.shard_sizes() if self.batches else None for view in views]
        requests = [
            pb.SampleRequest(
                table=views[table].table,
                counts=counts,
                independent=not spec.stratified,
                allow_massless=allows_massless,
                known_schema_id=self._decoder.known_id(table),
                distinct=not spec.replace,
                reader=reader.progress if reader.is_queue else None,
                reader_waits=self._is_held,
                wait=self._wait,
                charged=charge.charged,
                warm_up=charge.warm_up,
                lead_offset=charge.lead_offset,
                window=windows.to_proto(spec.window) if spec.window else None,
                where=filters.to_proto(spec.where) if spec.where else None,
                fields=self._decoder.names,
                ignores_min_size=reader.is_mix,
                shard_sizes=sizes[table],
            )
            for table, counts, allows_massless, charge in zip(
                self._table_of,
                self._plan.asked().T.tolist(),
                self._plan.allows_massless,
                self._charges(),
                strict=True,
            )
        ]
        for merge in self._plan.merges:
            for request in requests[merge.columns]:
                request.wants_offer = True
        if self.holds_uses:
            self._add_leases(requests)
        if spec.fresh_first:
            self._add_arrivals(requests)
        return requests

    def note_head(self, shard: ShardView, head: pb.SampleResponse) -> None:
        reader = self._reader
        spec = self._spec
        if head.recalls_uses:
            reader.are_uses_recalled = True
        if head.HasField("eligible"):
            reader.supply.note(shard, spec, head)
            window = spec.window
            longest = head.eligible.longest_episode
            if isinstance(window, windows.Episode) and longest > window.max_length:
                reader.warn("max_length", windows.too_long(window, longest))
        if spec.fresh_first and head.HasField("arrived"):
            after = self._kept.marks.get(self._name_of(self._shards.index(shard)), NOT_BEGUN).mark
            listing = Listing.of(spec.arrival_kind, after, head.arrived)
            self._listings[shard] = listing
            reader.listings[shard] = listing

    def was_kept(self, heads: Heads) -> bool:
        """False if a shard did not answer, or they changed so much that the plan does not hold."""
        plan = self._plan
        if self._identities(head.stats for head in heads) != self._planned_for:
            return False
        if not all(
            head.drawn and shard.is_up for head, shard in zip(heads, self._shards, strict=True)
        ):
            return False
        if self._reader.is_lone:
            return True
        drawn = plan.asked() if plan.fresh is None else plan.asked() - plan.fresh
        merged = [merge.columns for merge in plan.merges]
        for memory in self._memories:
            columns = memory.columns
            own = heads[columns]
            size = sum(head.stats.size for head in own)
            if size < memory.min_size and not memory.has_use_limit:  # whose sizes are from after
                return False
            # Items of no mass may only be drawn while there are no others.
            masses = np.array([_drawable(head).mass for head in own])
            if columns in merged:
                if masses.any() and plan.allows_massless[columns.start]:
                    return False
            elif masses.any() and not masses[drawn[:, columns].any(axis=0)].all():
                return False
        return all(placing.has_enough(merge, heads) for merge in plan.merges)

    def assemble(self, heads: Heads, blocks: Sequence[Iterable[Block]]) -> list[Drawn]:
        """Decodes the shards' answers to a plan that was kept."""
        reader = self._reader
        spec = self._spec
        size = spec.batch_size
        arrived_us = []
        if self._plan.fresh is not None:
            no_times = np.zeros(0, np.int64)
            listings = map(self._listings.get, self._shards)
            arrived_us = [listing.born_us if listing else no_times for listing in listings]
        placement = placing.place(self._plan, heads, arrived_us, reader.rng)
        items = self._decoder.decode(heads, blocks, placement)
        key = placement.in_rows(joined("keys", heads, placement.sent, np.int64))
        priority = placement.in_rows(joined("priorities", heads, placement.sent, np.float64))
        added = self._added_fields(heads, placement)
        probability, relative = self._chances(heads, placement, added.get("fresh"))
        places = self._places(placement)
        drawn = []
        for batch, (data, fetched, step_key) in enumerate(items):
            part = slice(batch * size, (batch + 1) * size)
            left_out = None
            if added:
                own = {name: values[part].copy() for name, values in added.items()}
                left_out = batch_fields.add_fields(data, own, spec.fields)
            table = added["table"][part] if reader.is_mix else None
            numbers = (key[part], relative[batch], probability[part], priority[part])
            extra = (left_out, fetched, places[batch])
            drawn.append(Drawn(*numbers, data, spec.window, table, step_key, *extra))
        for table_index, rows in self._refunds.items():
            reader.refunded_rows[reader.views[table_index]] += rows
        return drawn

    # Parts of the requests

    def _add_leases(self, requests: list[pb.SampleRequest]) -> None:
        for shard, request in zip(self._shards, requests, strict=True):
            request.reader.id = self._reader.progress.id
            request.reader.holds_uses = True
            request.reader.used = self._used.rows.get(shard, 0)
            request.reader.kept = self._kept.rows.get(shard, 0)

    def _add_arrivals(self, requests: list[pb.SampleRequest]) -> None:
        fresh = self._plan.fresh_in().T.tolist()
        marks = self._kept.marks
        for column, request in enumerate(requests):
            name = self._name_of(column)
            request.arrivals.after.extend(marks.get(name, NOT_BEGUN).mark)
            if (since_us := start_us(marks, name)) is not None:
                request.arrivals.since_us = since_us
            request.arrivals.counts.extend(fresh[column])
            request.arrivals.look_ahead = self._spec.batch_size
            request.arrivals.steps = self._spec.arrival_steps

    def _charges(self) -> list[pacing.Charge]:
        """For each shard, what this round does to its part of the ratio's lead."""
        charges: list[pacing.Charge] = []
        for index, table in enumerate(self._tables):
            if self.batches:
                columns = slice(len(charges), len(charges) + len(table.shards))
                charges += self._charges_for_draws(index, columns)
            elif self._is_held and self._reader.lacks_items(table, self._spec):
                stats = [shard.stats for shard in table.shards]
                charges += pacing.longer_warm_up(table.view.settings, stats)
            else:
                charges += [pacing.Charge()] * len(table.shards)
        return charges

    def _charges_for_draws(self, table: int, columns: slice) -> list[pacing.Charge]:
        view, shards = self._tables[table]
        settings = view.settings
        owed = self._reader.owed_rows(view)
        if settings.samples_per_insert and (len(view.shards) > 1 or owed):
            items = int(self._plan.counts[:, columns].sum())
            self._refunds[table] = min(owed, items)
            stats = [shard.stats for shard in shards]
            charges = pacing.charges(settings, stats, items - self._refunds[table])
            if settings.max_uses:  # the shard takes the uses that it gets back off its own count
                return [pacing.Charge(warm_up=charge.warm_up) for charge in charges]
            return charges
        if self._plan.merges and not settings.max_uses:
            return list(map(pacing.Charge, self._plan.counts[:, columns].sum(axis=0).tolist()))
        return [pacing.Charge()] * len(shards)

    def _name_of(self, column: int) -> ShardName:
        return ShardName.of(self._tables[self._table_of[column]].view, self._shards[column])

    def _identities(self, stats: Iterable[pb.Stats]) -> list[tuple[int, int]]:
        """What must stay the same from a plan to its answers."""
        if len(self._shards) == 1:  # a lone shard's masses are compared with no other's
            return [(each.instance_id, 0) for each in stats]
        return [(each.instance_id, each.law_id) for each in stats]

    # Parts of the batches

    def _added_fields(self, heads: Heads, placement: Placement) -> dict[str, Array]:
        """The fields that the client adds, for the rows of all the batches."""
        added = {}
        if self._reader.is_mix:
            added["table"] = placement.in_rows(np.repeat(self._table_of, placement.sent))
        if self._spec.fresh_first:
            fresh_rows = self._plan.fresh_in().sum(axis=1, keepdims=True)
            added["fresh"] = (np.arange(self._spec.batch_size) < fresh_rows).reshape(-1)
        if self.holds_uses or any(head.uses for head in heads):
            # A mix's tables with no max_uses count none.
            uses = [
                joined("uses", [head], [count], np.int64)
                if head.uses
                else np.zeros(count, np.int64)
                for head, count in zip(heads, placement.sent, strict=True)
            ]
            added["uses"] = placement.in_rows(np.concatenate(uses))
        return added

    def _chances(
        self, heads: Heads, placement: Placement, is_fresh: Bools | None
    ) -> tuple[Floats, Floats]:
        """Each row's probability; and by batch, that over the one whose weight is 1.

        Each memory's rows have the weights that it would give them alone. Rows that were not left
        to chance have 1 for both.
        """
        size = self._spec.batch_size
        normalize = self._spec.normalize
        sent = placement.sent
        by_chance = [m for m in self._memories if not heads[m.columns.start].stats.is_ordered]
        if self._reader.is_queue or not by_chance:
            return np.ones(placement.total), np.ones((self.batches, size))
        stats = [_drawable(head) for head in heads]
        fractions = self._plan.fractions
        for merge in self._plan.merges:  # whose shards had no fraction fixed beforehand
            fractions[merge.columns] = weighting.fractions_of(stats[merge.columns])
        masses = joined("masses", heads, sent, np.float64)
        probability = placement.in_rows(weighting.probabilities(fractions, masses, stats, sent))
        by_batch = probability.reshape(-1, size)
        if len(self._memories) == 1 and self._plan.fresh is None:
            return probability, weighting.relative_probabilities(
                by_batch, normalize, fractions, stats
            )
        column_of = placement.in_rows(np.arange(len(sent)).repeat(sent))
        if is_fresh is not None:
            column_of[is_fresh] = -1
        column_of = column_of.reshape(-1, size)
        chances = np.ones_like(by_batch)
        relative = np.ones_like(by_batch)
        for _, columns, _ in by_chance:
            is_own = (column_of >= columns.start) & (column_of < columns.stop)
            if is_own.any():
                own = np.where(is_own, by_batch, np.inf)
                found = weighting.relative_probabilities(
                    own, normalize, fractions[columns], stats[columns]
                )
                chances[is_own] = by_batch[is_own]
                relative[is_own] = found[is_own]
        return chances.reshape(-1), relative

    def _places(self, placement: Placement) -> Sequence[Place | None]:
        """The reader's Place after each batch."""
        if not (self.holds_uses or self._spec.fresh_first):
            return [None] * self.batches
        place = self._kept.with_marks(self._first_marks())
        places = []
        served = self._plan.fresh_in().cumsum(axis=0).tolist()
        for batch, taken in enumerate(placement.taken.tolist()):
            if self.holds_uses:
                place = place.with_more_rows(zip(self._shards, taken, strict=True))
            marks = {}
            for column, shard in enumerate(self._shards):
                if listing := self._listings.get(shard):
                    name = self._name_of(column)
                    count = served[batch][column]
                    time_us = listing.time_after(count, place.marks[name].time_us)
                    marks[name] = Served(listing.mark_after(count), time_us)
            place = place.with_marks(marks)
            places.append(place)
        return places

    def _first_marks(self) -> Marks:
        """For the shards that fresh_first has yet to begin on, those that are down included."""
        if not self._listings:
            return {}
        now_us = max(listing.now_us for listing in self._listings.values())
        marks = self._kept.marks
        names = (ShardName.of(view, shard) for view, _ in self._tables for shard in view.shards)
        return {
            name: Served((), start_us(marks, name) or now_us) for name in names if name not in marks
        }


def _drawable(head: pb.SampleResponse) -> pb.Stats:
    if head.stats.is_read_stalled and not head.keys:
        return pb.Stats()
    return head.eligible if head.HasField("eligible") else head.stats
