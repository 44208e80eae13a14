"""What kind of batch a client wants, from which tables, and whether it can be drawn yet. No I/O."""

import math
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from apex_replay._sampling import pacing
from apex_replay._sampling.columns import Recycler
from apex_replay._table_view import ShardView, TableView
from apex_replay._values.convert import choice_option, flag, whole_option
from apex_replay._values.warn_once import Warn
from apex_replay_core import filters, limits, windows
from apex_replay_core.codec.schema import Schema
from apex_replay_core.codec.selection import checked_names
from apex_replay_core.errors import InvalidInput, ReplayError, ReplayTimeout
from apex_replay_proto.v1 import replay_pb2 as pb

MAX_BETA = 16.0
MAX_PREFETCH = 1024
NORMALIZATIONS = ("batch", "memory", "none")
_REMEMBERED_COUNTS = 4096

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


class TableShards(NamedTuple):
    """A table, and those of its shards that a round asks."""

    view: TableView[Any]
    shards: Sequence[ShardView]


class Memory(NamedTuple):
    """Tables whose items are drawn by one distribution."""

    tables: list[TableShards]
    columns: slice  # where their shards are among a round's
    share: float  # of each batch

    @property
    def min_size(self) -> int:
        return max(table.view.settings.min_size for table in self.tables)

    def most_rows(self, spec: Spec) -> int:
        """The most items that one batch takes from this memory."""
        return math.ceil(self.share * spec.batch_size - 1e-9)


class Reader:
    """A client as the reader of one table, or of a mix. A list of shards has each table's in turn.

    It owns what the client's rounds share: random numbers, batch memory, what the shards last said
    of their whole windows, and how far a queue has been read. Threads use it with no lock, since
    each change is atomic, except that `progress` needs the lock of whoever draws from the queue.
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
        self._shares = shares
        self._eligible: dict[tuple[ShardView, tuple[int, int] | None], pb.Stats] = {}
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
    def schema(self) -> Schema | None:
        """Of any of the tables, to estimate sizes by."""
        return next((view.schema for view in self.views if view.schema), None)

    def live(self) -> list[ShardView]:
        """The shards to ask: none, unless every table has some that are up."""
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
        for memory in self.memories([]):
            # Where several tables are one memory, none has to hold a whole batch by itself.
            is_distinct = not spec.replace and len(memory.tables) == 1
            for table in memory.tables:
                _check_size(table.view.settings, memory.most_rows(spec), is_distinct)

    def batches(self, shards: Sequence[ShardView], spec: Spec, wanted: int, is_fresh: bool) -> int:
        """How many of the wanted batches to ask for. A plan needs stats that are fresh."""
        if not wanted:
            return 0
        self.check(spec)
        view = self.views[0]
        if len(view.shards) == 1 and not (view.settings.samples_per_insert or self.is_mix):
            return wanted  # there is nothing to split, and the shard itself knows if it has enough
        return min(wanted, self._allowed(shards, spec)) if is_fresh else 0

    def is_held(self, shards: Sequence[ShardView], spec: Spec) -> bool:
        """Whether, as last heard, drawing has to wait for inserts."""
        return not self._allowed(shards, spec)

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
        for memory in self.memories(shards):
            if shortage := self._shortage(memory, spec):
                return ReplayTimeout(f"waiting for {shortage}")
            for table in memory.tables:
                if not _allowed_by_ratio(table, memory.most_rows(spec)):
                    ratio = table.view.describe_ratio(list(table.shards))
                    return ReplayTimeout(
                        f"waiting for actors to add to table {table.view.table!r}: {ratio}"
                    )
        return ReplayTimeout("waiting for the service to send a batch")

    def drawable(self, shard: ShardView, spec: Spec) -> pb.Stats:
        """The size and masses of the items that this shard would draw among, as last heard."""
        if shard.stats.is_read_stalled:
            return pb.Stats()
        if shape := windows.whole_shape(spec.window):
            return self._eligible.get((shard, shape)) or pb.Stats()
        return shard.stats

    def note_eligible(self, shard: ShardView, spec: Spec, stats: pb.Stats) -> None:
        if len(self._eligible) >= _REMEMBERED_COUNTS:
            self._eligible = {}
        # A copy, since a part of a message keeps all of it in memory.
        copy = pb.Stats(size=stats.size, mass=stats.mass)
        self._eligible[shard, windows.whole_shape(spec.window)] = copy

    def lacks_items(self, shards: Sequence[ShardView], spec: Spec) -> bool:
        """Whether each of these shards has answered, and they have too few items for a batch."""
        shape = windows.whole_shape(spec.window)
        heard = [self._eligible.get((s, shape)) if shape else s.stats for s in shards]
        sizes = [stats.size for stats in heard if stats is not None]
        needed = 1 if spec.replace else spec.batch_size
        return 0 < len(sizes) == len(shards) and sum(sizes) < needed

    def _allowed(self, shards: Sequence[ShardView], spec: Spec) -> int:
        allowed = limits.REQUEST_ITEMS
        for memory in self.memories(shards):
            if self._shortage(memory, spec):
                return 0
            for table in memory.tables:
                allowed = min(allowed, _allowed_by_ratio(table, memory.most_rows(spec)))
        return allowed

    def _shortage(self, memory: Memory, spec: Spec) -> str:
        """What this memory must do before it can give its part of a batch; or "" if it can now."""
        views = [table.view for table in memory.tables]
        shards = [shard for table in memory.tables for shard in table.shards]
        distinct = memory.most_rows(spec) if self.is_queue or not spec.replace else 1
        min_size = max(memory.min_size, 1)
        size = sum(shard.stats.size for shard in shards)
        drawable = sum(self.drawable(shard, spec).size for shard in shards)
        if size < max(min_size, distinct):
            limit = "its min_size" if min_size >= distinct else "the batch_size"
            need = f"reach {limit} of {max(min_size, distinct):,} items; it has {size:,}"
        elif any(view.waits_for_same_options() for view in views):
            need = "have the same options on all its shards"
        elif drawable >= distinct:
            return ""
        elif stalled := next((shard for shard in shards if shard.stats.is_read_stalled), None):
            need = f"be readable; shard {stalled.index} {stalled.stats.disk_problem}"
        elif shape := windows.whole_shape(spec.window):
            need = (
                f"hold {'a whole window' if distinct == 1 else f'{distinct} whole windows'} of "
                f"{sum(shape) + 1:,} steps of one episode (whole=False would pad shorter ones); "
                f"it has {drawable:,} among its {size:,} steps"
            )
        else:  # another thread has brought newer stats between the two sums
            return ""
        down = len(views[0].shards) - len(memory.tables[0].shards)
        absent = f", not counting {down} shards that are down" if down else ""
        return f"table {' with '.join(repr(view.table) for view in views)} to {need}{absent}"


def _allowed_by_ratio(table: TableShards, batch_size: int) -> int:
    view = table.view
    if not view.settings.samples_per_insert:
        return limits.REQUEST_ITEMS
    return pacing.batches_allowed(view.settings, view.totals(list(table.shards)), batch_size)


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
