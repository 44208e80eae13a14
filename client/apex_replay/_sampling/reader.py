"""What kind of batch a client wants, from which tables, and whether it can be drawn yet. No I/O."""

from collections.abc import Hashable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from apex_replay._sampling import batch_fields, pacing
from apex_replay._sampling.arrivals import Listing
from apex_replay._sampling.columns import Recycler
from apex_replay._sampling.place import NOT_BEGUN, START, ShardName
from apex_replay._sampling.supply import Memory, Supply, TableShards
from apex_replay._table_view import ShardView, TableView
from apex_replay._values.convert import choice_option, flag, whole_option
from apex_replay._values.warn_once import Warn
from apex_replay_core import filters, limits, windows
from apex_replay_core.arrays import Ints
from apex_replay_core.codec.schema import Schema
from apex_replay_core.codec.selection import checked_names
from apex_replay_core.errors import InvalidInput, ReplayError, ReplayTimeout
from apex_replay_proto.v1 import replay_pb2 as pb

MAX_BETA = 16.0
MAX_PREFETCH = 1024
NORMALIZATIONS = ("batch", "memory", "none")
_NO_ARRIVALS = np.zeros(0, np.int64)

Normalization = Literal["batch", "memory", "none"]


class Spec(NamedTuple):
    """A kind of batch. A batch is only ever handed to a caller who asks with an equal Spec."""

    batch_size: int
    normalize: str
    stratified: bool
    replace: bool
    window: windows.Window | None = None
    where: filters.Where | None = None
    fields: tuple[str, ...] | None = None
    fresh_first: bool = False
    arrival_steps: int = 0  # for an NStep with a schedule; see Arrivals in replay.proto

    @classmethod
    def checked(
        cls,
        batch_size: Any,
        normalize: Any,
        stratified: Any,
        replace: Any,
        window: windows.Window | None,
        where: Any = None,
        fields: Any = None,
        fresh_first: Any = False,
    ) -> "Spec":
        return cls(
            whole_option("batch_size", batch_size, 1, limits.REQUEST_ITEMS),
            choice_option("normalize", normalize, NORMALIZATIONS),
            flag("stratified", stratified),
            flag("replace", replace),
            window,
            filters.checked(where),
            None if fields is None else checked_names("fields", fields),
            flag("fresh_first", fresh_first),
        )

    def plain(self) -> "Spec":
        """With nothing that a table's items could make a shard refuse."""
        return Spec(self.batch_size, self.normalize, self.stratified, self.replace)

    @property
    def arrival_kind(self) -> Hashable:
        """It is equal for Specs under which the same items arrive."""
        return self.arrival_steps or self.window, self.where


class Reader:
    """A client as the reader of one table, or of a mix. A list of shards has each table's in turn.

    It owns what the client's rounds share: random numbers, batch memory, what the shards last said
    they could give, and how far it has read. Threads use it with no lock, since each change is
    atomic, except that changes of `progress`, `used` and `kept` need the lock of whoever draws.
    """

    def __init__(
        self,
        views: Sequence[TableView[Any]],
        warn: Warn,
        seed: int | None = None,
        *,
        is_mix: bool = False,
        shares: Sequence[float] | None = None,
    ) -> None:
        """With `shares`, each table fills its share of a batch. Without, they are one memory."""
        self.views = views
        self.warn = warn
        self.is_mix = is_mix
        self.recycler = Recycler()
        self.sent_item_bytes = 0  # in the last round
        self.supply = Supply()
        self.listings: dict[ShardView, Listing] = {}
        self.used = START  # the Place after the last batch that the user has had
        self.kept = START  # and after the last one that is ready
        self.are_uses_recalled = False  # by a shard, in the answer that has just come
        # By table, the rows that a ratio has counted but the user never got, and those of them that
        # later rounds have made up for. Two counts, as different threads raise them.
        self.wasted_rows = dict.fromkeys(views, 0)
        self.refunded_rows = dict.fromkeys(views, 0)
        self._shares = shares
        self.reseed(seed)

    def reseed(self, seed: int | None = None) -> None:
        """Each forked copy of a client needs random numbers and an id of its own."""
        self.rng = np.random.default_rng(seed)
        # For a queue: the items that the user has had, and those plus the ones ready for them.
        self.progress = pb.Reader(id=int(self.rng.integers(1, 2**63)))

    @property
    def is_queue(self) -> bool:
        return not self.is_mix and self.views[0].is_queue  # a mix refuses a queue

    @property
    def is_paced(self) -> bool:
        return any(view.is_paced for view in self.views)

    @property
    def holds_uses(self) -> bool:
        """Whether its draws count against a max_uses, so that it must give unused ones back."""
        if not self.is_mix:
            return self.views[0].settings.max_uses > 0
        return any(view.settings.max_uses for view in self.views)

    @property
    def is_lone(self) -> bool:
        """Whether one shard has all that it may draw."""
        return not self.is_mix and (len(self.views[0].shards) == 1 or self.views[0].is_queue)

    @property
    def schema(self) -> Schema | None:
        """Of any of the tables, to estimate sizes by."""
        return next((view.schema for view in self.views if view.schema), None)

    def keeps_order(self, spec: Spec) -> bool:
        """Whether each batch goes on from the one before, so that requests must take turns."""
        return spec.fresh_first or self.is_queue or self.holds_uses

    def live(self) -> list[ShardView]:
        """The shards to ask: none, unless every table has some that are up."""
        if self.is_queue:  # which lives on shard 0
            return [shard for shard in self.views[0].shards[:1] if shard.is_up]
        if not self.is_mix:
            return self.views[0].live()
        live = [view.live() for view in self.views]
        return [shard for own in live for shard in own] if all(live) else []

    def tables(self, shards: Sequence[ShardView]) -> list[TableShards]:
        if not self.is_mix:
            return [TableShards(self.views[0], shards)]
        return [TableShards(view, [*filter(view.has_shard, shards)]) for view in self.views]

    def memories(self, shards: Sequence[ShardView]) -> list[Memory]:
        tables = self.tables(shards)
        if self._shares is None:
            return [Memory(tables, slice(0, len(shards)), 1.0)]
        memories = []
        start = 0
        for table, share in zip(tables, self._shares, strict=True):
            if share:
                memories.append(Memory([table], slice(start, start + len(table.shards)), share))
            start += len(table.shards)
        return memories

    def check(self, spec: Spec) -> None:
        """Refuses batches that the tables' settings could leave waiting for ever."""
        for view in self.views:
            if self.is_mix and view.is_queue:
                raise InvalidInput(
                    f"table {view.table!r} is a queue, whose items are not drawn by chance, so it "
                    "cannot be mixed; give it a Learner of its own"
                )
        if spec.fresh_first and self.is_queue:
            raise InvalidInput(
                f"table {self.views[0].table!r} is a queue, which gives every item once and in "
                "order of arrival already; leave out fresh_first, or use another sampler"
            )
        if spec.fields:
            self.stored_names(spec)
        for memory in self.memories(self.live() if self.is_mix else []):
            if len(memory.tables) > 1:
                _check_one_order(memory)
            # Where several tables are one memory, none has to hold a whole batch by itself.
            is_distinct = not spec.replace and len(memory.tables) == 1
            for table in memory.tables:
                _check_size(table.view.settings, memory.most_rows(spec), is_distinct)

    def stored_names(self, spec: Spec) -> batch_fields.Names | None:
        """The Spec's `fields`, less those that the client adds itself."""
        if spec.fields is None:
            return None
        added = {"table": self.is_mix, "fresh": spec.fresh_first, "uses": self.holds_uses}
        return batch_fields.stored_among(spec.fields, [name for name in added if added[name]])

    def batches(self, shards: Sequence[ShardView], spec: Spec, wanted: int, is_fresh: bool) -> int:
        """How many of the wanted batches to ask for. A plan needs stats that are fresh."""
        if not wanted:
            return 0
        self.check(spec)
        if wanted > 1 and (self.holds_uses or spec.fresh_first):
            wanted = min(wanted, *(self._most_batches(m, spec) for m in self.memories(shards)))
        if self.is_lone and not (self.views[0].settings.samples_per_insert or spec.fresh_first):
            return wanted  # there is nothing to split, and the shard itself knows if it has enough
        if not (is_fresh and self._has_heard(shards, spec)):
            return 0
        return min(wanted, self._allowed(shards, spec))

    def waiting(self, memory: Memory, spec: Spec) -> list[Ints] | None:
        """For each shard, when its unserved items arrived. None if some shard has yet to say."""
        marks = self.kept.marks
        found = []
        for view, shards in memory.tables:
            for shard in shards:
                mark = marks.get(ShardName.of(view, shard), NOT_BEGUN).mark
                born_us: Ints | None = _NO_ARRIVALS
                if mark and not shard.stats.is_read_stalled:
                    listing = self.listings.get(shard)
                    born_us = listing.waiting(spec.arrival_kind, mark) if listing else None
                if born_us is None:
                    return None
                found.append(born_us)
        return found

    def is_held(self, shards: Sequence[ShardView], spec: Spec) -> bool:
        """Whether, as last heard, drawing has to wait for inserts."""
        return self.supply.has_heard(shards, spec) and not self._allowed(shards, spec)

    def waits_for_writers(self, spec: Spec) -> bool:
        """Whether this reader is held on a table whose writers may in turn be held by readers."""
        if not self.is_paced:
            return False
        shards = self.live()
        return bool(shards) and self.is_held(shards, spec)

    def obstacle(self, spec: Spec) -> ReplayError:
        """The error for a caller whose time to wait for such a batch is up."""
        if not (shards := self.live()):
            return next((view for view in self.views if not view.live()), self.views[0]).obstacle()
        if reason := self.reason(shards, spec):
            return ReplayTimeout(f"waiting for {reason}")
        reason = "the service to send a batch"
        if not (spec.replace or self.is_queue):  # shards do not say how many items have a mass
            needed = f"{spec.batch_size:,} items whose priorities are above 0"
            reason = f"{needed}, as replace=False needs, or for {reason}"
        return ReplayTimeout(f"waiting for {reason}")

    def reason(self, shards: Sequence[ShardView], spec: Spec) -> str:
        """What such a batch is waiting for, as last heard; or "" if for nothing that is known."""
        if not self.supply.has_heard(shards, spec):
            return ""
        for memory in self.memories(shards):
            if shortage := self.supply.shortage(memory, spec):
                return shortage
            for table in memory.tables:
                if not self._allowed_by_ratio(table, memory.most_rows(spec)):
                    ratio = table.view.describe_ratio(list(table.shards))
                    return f"actors to add to table {table.view.table!r}: {ratio}"
        return ""

    def lacks_items(self, table: TableShards, spec: Spec) -> bool:
        """Whether each of these shards has answered, and they have too few items for a batch."""
        if any(shard.stats.is_read_stalled for shard in table.shards):
            return False
        alone = Memory([table], slice(0, len(table.shards)), 1.0)
        return self.supply.has_heard(table.shards, spec) and self.supply.is_short(alone, spec)

    def note_wasted(self, rows: int, tables: Ints | None) -> None:
        """For a batch that was drawn and then given up. In a mix, `tables` has each row's."""
        for index, view in enumerate(self.views):
            if view.settings.samples_per_insert and not view.settings.max_uses:
                self.wasted_rows[view] += rows if tables is None else int((tables == index).sum())

    def giving_back(self, view: TableView[Any], shard: ShardView) -> pb.SampleRequest:
        """The request that ends its lease: it has used what it has, and keeps nothing more."""
        request = pb.SampleRequest(table=view.table, reader=self.progress)
        request.reader.kept = request.reader.used
        if not self.is_queue:
            request.reader.holds_uses = True
            request.reader.used = self.used.rows.get(shard, 0)
            request.reader.kept = request.reader.used
        return request

    def owed_rows(self, view: TableView[Any]) -> int:
        """How many rows it may draw that the table's ratio has counted already."""
        return self.wasted_rows[view] - self.refunded_rows[view]

    def _has_heard(self, shards: Sequence[ShardView], spec: Spec) -> bool:
        if spec.fresh_first and any(self.waiting(m, spec) is None for m in self.memories(shards)):
            return False
        return self.supply.has_heard(shards, spec)

    def _most_batches(self, memory: Memory, spec: Spec) -> int:
        """In one round."""
        longest_list = max(map(len, self.waiting(memory, spec) or [_NO_ARRIVALS]))
        if spec.fresh_first and longest_list >= spec.batch_size:
            return 1  # a shard lists no more than one batch ahead
        if spec.fresh_first and longest_list and self.holds_uses:
            return 1  # or one batch could use up the fresh items of the next
        if self.holds_uses and memory.is_distinct(spec) and not self.is_lone:
            return 1  # only the last rows of an offer can be given back
        if not memory.has_use_limit:
            return limits.REQUEST_ITEMS
        return self.supply.batches_under_use_limit(memory, spec)

    def _allowed(self, shards: Sequence[ShardView], spec: Spec) -> int:
        allowed = limits.REQUEST_ITEMS
        for memory in self.memories(shards):
            if self.supply.shortage(memory, spec):
                return 0
            for table in memory.tables:
                allowed = min(allowed, self._allowed_by_ratio(table, memory.most_rows(spec)))
        return allowed

    def _allowed_by_ratio(self, table: TableShards, batch_size: int) -> int:
        view = table.view
        if not view.settings.samples_per_insert:
            return limits.REQUEST_ITEMS
        totals = view.totals(list(table.shards))
        totals = totals._replace(sampled=totals.sampled - self.owed_rows(view))
        return pacing.batches_allowed(view.settings, totals, batch_size)


def _check_one_order(memory: Memory) -> None:
    by_kind = {shards[0].stats.is_ordered: view for view, shards in memory.tables if shards}
    if len(by_kind) > 1:
        ordered = by_kind[True]
        raise InvalidInput(
            f"table {ordered.table!r} has the sampler {ordered.settings.sampler!r}, which leaves "
            f"nothing to chance, so it cannot be one memory with table {by_kind[False].table!r}; "
            "give each table a share of the batch, as in table={'a': 1, 'b': 1}"
        )


def _check_size(settings: pb.TableSettings, size: int, is_distinct: bool) -> None:
    ratio = settings.samples_per_insert
    tolerance = settings.ratio_tolerance
    if ratio and size + ratio > 2 * tolerance:
        raise InvalidInput(
            f"batch_size is {size}, but with a ratio_tolerance of {tolerance} neither a batch "
            "nor an insert might fit, and both sides could wait; raise ratio_tolerance to at "
            "least half of batch_size + samples_per_insert"
        )
    limit = "capacity"
    sure_size = settings.capacity
    if ratio and (unheld := settings.min_size + int(tolerance / ratio / 2)) < sure_size:
        limit = "min_size and ratio_tolerance"
        sure_size = unheld
    if is_distinct and size > max(sure_size, 1):
        raise InvalidInput(
            f"replace=False waits for a batch_size of {size} items, but by its {limit} the "
            f"table is only sure to reach {sure_size}"
        )
