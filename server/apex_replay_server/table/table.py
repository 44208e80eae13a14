"""One table on one shard: all that the rest of the server may do to it, beside reading it.

Every method checks its whole input before it changes anything, but for `insert` and `draw`, whose
checks are calls of their own so that the caller can write its log in between.
"""

import functools
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from apex_replay_core import limits, windows
from apex_replay_core import priorities as priority_rule
from apex_replay_core.arrays import Array, Bools, Floats, Ints
from apex_replay_core.codec import blocks
from apex_replay_core.codec.field_values import FieldValues
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import InvalidInput
from apex_replay_core.filters import Where
from apex_replay_core.in_process import BatchSpec, DirectDraw
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.table import (
    drawing,
    episode_calls,
    evictors,
    fresh,
    kernels,
    limited_draws,
    writing,
)
from apex_replay_server.table.items import Draw, Found, Incoming, Wanted
from apex_replay_server.table.parts import TERMINAL, terminated_field
from apex_replay_server.table.pending_items import PendingItems
from apex_replay_server.table.population import Population
from apex_replay_server.table.readable_table import ReadableTable
from apex_replay_server.table.store.log_view import LogFile, ReadRanges
from apex_replay_server.table.table_options import ShardPosition, TableOptions
from apex_replay_server.table.uses import check_no_field_of_uses

_MAX_LAYOUTS = 1024


class Table(ReadableTable):
    """Draws leave their items in it, and its limits evict some. `queue.new_table` makes one."""

    def __init__(
        self,
        options: TableOptions,
        shard: ShardPosition,
        first_serial: int,
        rng: np.random.Generator,
    ) -> None:
        super().__init__(options, shard, first_serial, rng)
        self.pending_items = PendingItems(self._parts)  # only a Local has any

    def _note_options(self) -> None:
        super()._note_options()
        parts = self._parts
        sampler = parts.views.of_all.sampler
        # True if Ctrl-C cannot leave `try_update`, or a `draw_batch` that may not evict, half done.
        self.is_safe_to_interrupt = (
            kernels.IN_USE == "c"
            and sampler.draws_by_mass
            and not sampler.needs_upkeep
            and not parts.followers
        )

    def use_log(self, file_named: Callable[[str], LogFile], read_ranges: ReadRanges) -> None:
        """Lets an empty table outgrow memory. Add each record to `log_index` before its insert."""
        self._parts.store.use_log(file_named, read_ranges)

    def new_seed(self) -> int:
        """A seed for a reader's own random numbers, taken from the table's generator."""
        return int(self._parts.rng.integers(2**63))

    # Inserts

    def register(self, schema: Schema) -> None:
        """The first schema becomes the table's, and later ones must equal it."""
        parts = self._parts
        if TERMINAL in parts.columns and terminated_field(schema) is None:
            raise InvalidInput("the table has a terminal_bias, so items need a field 'terminated'")
        evictors.check(self.settings, schema)
        check_no_field_of_uses(self.settings, schema)
        parts.register(schema)

    def has_room(self) -> bool:
        """Whether it takes another insert now. A table evicts to make room, so it always does."""
        return True

    def is_visible(self, key: int) -> bool:
        """Whether this stored item counts as inserted, so that its writer may go on."""
        return True

    def check_insert(self, new: Incoming) -> None:
        parts = self._parts
        assert parts.schema is not None
        priority_rule.check("priorities", new.priorities)
        if not new.are_blocks_trusted:
            blocks.check(parts.schema, *new.blocks)
        splits = {known.splits for known in parts.store.layouts} | {b.splits for b in new.blocks}
        if len(splits) > _MAX_LAYOUTS:
            raise InvalidInput(f"a table takes at most {_MAX_LAYOUTS} different sets of splits")
        elsewhere = new.max_priority_elsewhere
        if elsewhere is not None and not 0 <= elsewhere <= 2 * limits.PRIORITY:
            raise InvalidInput(f"max_priority_elsewhere is {elsewhere}, which is no priority")
        parts.capacity.check_sizes(new.shard_sizes)

    def priorities_for(self, new: Incoming, rows: slice = slice(None)) -> Floats:
        """The priorities that these items would get if they were stored now."""
        parts = self._parts
        has_priority = new.has_priority[rows]
        if not has_priority.any():
            return np.full(len(has_priority), parts.default_priority(new.max_priority_elsewhere))
        if new.priorities_are_final:
            given = parts.views.clipped(np.abs(new.priorities[rows]))
        else:
            given = parts.final_priorities(new.priorities[rows])
        if has_priority.all():
            return given
        return np.where(has_priority, given, parts.default_priority(new.max_priority_elsewhere))

    def insert(self, new: Incoming, now_s: float) -> int:
        """Returns the first key. `new` has passed `check_insert` since the last insert or clear."""
        parts = self._parts
        parts.capacity.note_sizes(new.shard_sizes)
        first_key = parts.index.next_key
        done = 0
        # Block by block, so that the result does not depend on which blocks are in one request.
        for block in new.blocks:
            priorities = self.priorities_for(new, slice(done, done + block.items))
            done += block.items
            self._append(block, priorities, now_s)
            self._bytes.keep_within_own_limit()
            parts.maintain(inserted=block.items)
        return first_key

    def _append(self, block: blocks.Block, priorities: Floats, now_s: float) -> None:
        """Stores a block, and evicts what that puts past the hard capacity."""
        parts = self._parts
        if parts.followers:  # then items leave from anywhere
            parts.compact_for(block.items)
        excess = parts.past_hard_capacity(self.settings, block.items)
        if excess and not isinstance(parts.evictor, evictors.Oldest):
            parts.append(block, priorities, now_s)  # first, since its items may be victims
            parts.evict(excess)
            return
        evicted = min(excess, parts.views.of_all.size)
        if excess:
            parts.evict(evicted, will_refill=True)
        parts.append(block, priorities, now_s, skipped=excess - evicted)

    def end_episodes(self, marks: blocks.Block) -> None:
        """Ends episodes whose last steps are stored already. See end_marks.py in the core."""
        episode_calls.end(self._parts, marks)

    def note_refusal(self) -> None:
        self._parts.counters.refusals += 1

    # Updates

    def update(self, item_keys: Ints, td_errors: Floats) -> Bools:
        """Sets priorities, and says which of the keys were live."""
        parts = self._parts
        priority_rule.check("td_errors", td_errors)
        slots, live_count = self._look_up(item_keys)
        is_live = slots >= 0
        if live_count < len(slots):
            # Masks and `unique` would be several times slower if many are stale, as with max_uses.
            stale = item_keys.take((slots < 0).nonzero()[0])
            stale.sort()
            parts.counters.stale_updates += 1 + int(np.count_nonzero(stale[1:] != stale[:-1]))
            (live,) = is_live.nonzero()
            slots = slots.take(live)
            td_errors = td_errors.take(live)
        parts.set_priorities(slots, parts.final_priorities(td_errors))
        parts.maintain()
        return is_live

    def try_update(self, item_keys: Array, td_errors: Array) -> bool:
        """A Local's fast `update`, which checks its input with one kernel and changes one tree.

        Returns False, with nothing changed, unless the arrays are ordinary and every key is live.
        """
        parts = self._parts
        views = parts.views
        if parts.next_views or views.filtered or not self.is_safe_to_interrupt:
            return False  # Ctrl-C could leave several trees, or a sampler and its tree, at odds
        index = parts.index
        slots = np.empty(item_keys.size, np.int64)
        priorities = np.empty(item_keys.size)
        live = self.pending_items.live_for_kernels()
        rule = (parts.epsilon, views.clip, limits.PRIORITY)
        if not kernels.active.read_updates(item_keys, td_errors, live, rule, slots, priorities):
            return False
        if index.holes and index.are_holes(slots).any():
            return False
        views.of_all.set_priorities(slots, priorities)
        return True

    def write(self, item_keys: Ints, new: FieldValues) -> Ints:
        """Sets writable fields, and returns the distinct live keys. See writing.py."""
        live_keys = writing.write(self._parts, item_keys, new)
        self._bytes.keep_within_own_limit()
        return live_keys

    # Draws

    def check_draw(self, wanted: Wanted) -> None:
        """Refuses a draw that the table could never make."""
        parts = self._parts
        parts.capacity.check_sizes(wanted.shard_sizes)
        parts.counters.check_warm_up(wanted.warm_up, wanted.lead_offset)
        drawing.check(parts, wanted)
        if wanted.arrivals is not None:
            fresh.check(parts, wanted)
        if parts.uses:
            limited_draws.check(parts, wanted)
        if wanted.where:
            self._filtering.check(wanted.where)

    def add_view(self, window: windows.Window | None, where: Where | None = None) -> bool:
        """Makes what such draws need, if that is missing. Returns whether it was.

        It takes time in proportion to the table. In a full table, items are evicted for its memory.
        """
        if not (window or where) or self._filtering.has(window, where):
            return False
        self._filtering.add(window, where)
        self._bytes.keep_within_own_limit()
        return True

    def is_filter_built(self, window: windows.Window | None, where: Where) -> bool:
        """If not, the next such draw takes time in proportion to the table."""
        return self._filtering.is_built(window, where)

    def build_filter(self, window: windows.Window | None, where: Where) -> Iterator[None]:
        """Does that work ahead, after `add_view`. The table may be used between two steps."""
        return self._filtering.build(window, where)

    def find_arrivals(self, wanted: Wanted) -> tuple[Wanted, pb.Arrived]:
        """For a checked request with `arrivals`. `draw` must have the Wanted that it gives next."""
        items = self._population_for(wanted)
        return fresh.search(self._parts, items, wanted)

    def _population_for(self, wanted: Wanted) -> Population:
        """With the items that its reader gives back."""
        if self._parts.uses and wanted.reader and wanted.reader.holds_uses:
            self._parts.uses.settle(wanted.reader)
        return self._filtering.population(wanted.window, wanted.where)

    def draw(self, wanted: Wanted, now_s: float) -> Draw:
        """Draws and counts some batches, and then trims if that is due. Call `check_draw` first."""
        parts = self._parts
        parts.capacity.note_sizes(wanted.shard_sizes)
        if wanted.lead_offset is not None:
            parts.counters.lengthen_warm_up(wanted.lead_offset, always=bool(wanted.where))
        items = self._population_for(wanted)
        eligible = None
        if wanted.where or parts.uses or items is not parts.views.of_all:
            mass, min_mass = items.reported_totals()
            eligible = pb.Stats(size=items.size, mass=mass, min_mass=min_mass)
            if isinstance(wanted.window, windows.Episode):
                eligible.longest_episode = parts.store.episodes.longest
        found = self._take(items, wanted)
        if found is not None and len(wanted.counts):
            drawing.count_request(parts, found, wanted, now_s)
        if eligible and parts.uses:
            eligible.uses_left = self._uses_left(wanted, eligible.size, found)
        drawn = Draw(found, self.stats(), eligible)
        if found is not None:
            self._count_batches(len(wanted.counts))
            if wanted.shard_sizes and parts.past_hard_capacity(self.settings):
                self.trim()  # the other shards have grown
        return drawn

    def draw_batch(self, spec: BatchSpec, now_s: float, may_evict: bool) -> DirectDraw | None:
        """A Local's fast `draw`, of one batch. It checks its input, and reads cold items itself.

        Returns None, with nothing changed, if min_size or the ratio makes the batch wait, if it
        needs `add_view` first, or if it may not evict and a trim is due. If it may not evict, it
        also declines whatever Ctrl-C could leave half done.
        """
        parts = self._parts
        counters = parts.counters
        size, _, stratified, replace, window, where = spec
        if window or parts.uses:
            self.check_draw(Wanted((size,), window=window))
        if isinstance(window, windows.Episode) or self.pending_items.in_tree:
            return None  # pending items must be set aside first
        if len(parts.index) < parts.min_size or (not may_evict and counters.is_trim_due(1)):
            return None
        if counters.ratio and not counters.allows_batch(parts.index.span.stop, size):
            return None
        if not (replace or may_evict or parts.views.of_all.has_unit_masses):
            return None
        items: Population | None = parts.views.of_all
        if window or where:
            items = self._filtering.ready_population(window, where)
        if items is None:
            return None
        is_plain = replace and not parts.uses and parts.store.log is None
        if is_plain and items.sampler.draws_by_mass and items.mass:
            batch = drawing.draw_by_mass(parts, items, spec, now_s)
        else:
            wanted = Wanted((size,), not stratified, not replace, window=window, where=where)
            totals = drawing.Totals.of(items)
            if not (found := self._take(items, wanted)):
                return None
            drawing.count_items(parts, found[0], now_s)
            batch = drawing.as_batch(parts, totals, found[0], spec)
        if counters.ratio:
            counters.charge()
        self._count_batches(1)
        return batch

    def _take(self, items: Population, wanted: Wanted) -> list[Found] | None:
        if not any(wanted.counts):
            return []
        if self._parts.uses:
            find_items = functools.partial(self._filtering.population, wanted.window, wanted.where)
            found = limited_draws.draw(self._parts, find_items, wanted)
        else:
            found = drawing.draw_from(self._parts, items, wanted)
        return [found] if found else None

    def _uses_left(self, wanted: Wanted, size_before: int, found: list[Found] | None) -> int:
        """After a draw under a filter or a window, only a lower bound is cheap enough."""
        if found and (wanted.where or wanted.window):
            return max(size_before - len(found[0].keys), 0)
        items = self._filtering.population(wanted.window, wanted.where)
        return limited_draws.uses_left(self._parts, items)

    def _count_batches(self, batches: int) -> None:
        parts = self._parts
        is_trim_due = parts.counters.is_trim_due(batches)
        parts.counters.batches += batches
        if is_trim_due:
            self.trim()
        parts.maintain(batches)

    # Removal

    def note_shard_sizes(self, sizes: Sequence[int]) -> None:
        """Takes every shard's size, by which trims share the capacity. An empty list tells none."""
        self._parts.capacity.check_sizes(sizes)
        self._parts.capacity.note_sizes(sizes)

    def trim(self) -> int:
        """Evicts items down to the capacity, and returns how many."""
        parts = self._parts
        if excess := parts.past_capacity(self.settings):
            parts.evict(excess)
        parts.maintain()
        return excess

    def delete(self, item_keys: Ints) -> int:
        """Returns how many were live. Follow it with `compact`, until that returns False."""
        parts = self._parts
        slots = self._live_slots(item_keys)
        size = parts.views.of_all.size
        if len(slots):
            parts.delete(slots)
            parts.maintain(inserted=len(slots))  # which takes as much upkeep
        deleted = size - parts.views.of_all.size  # hidden items count as used up
        parts.counters.count_deleted(deleted, size - deleted)
        return deleted

    def compact(self) -> bool:
        """Frees some of what deleted items take, if enough is wasted. Returns whether it was."""
        is_due = self._parts.store.is_compaction_due()
        if is_due:
            self._parts.compact()
        return is_due

    def clear(self) -> None:
        self._filtering.clear()
        self._parts.clear()
        self._bytes.reset()
