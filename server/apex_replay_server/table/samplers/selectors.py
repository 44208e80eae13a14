"""Selectors: the rules by which a draw picks items, one for each value of the option `sampler`.

A selector knows items only by their numbers and slots in an index. To add one, add it to this file.
"""

from collections.abc import Iterator, Sequence
from typing import Self

import numpy as np

from apex_replay_core import keys, names
from apex_replay_core.arrays import Bools, Floats, Ints
from apex_replay_core.errors import InvalidInput
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.table import kernels
from apex_replay_server.table.index import Index, Subset
from apex_replay_server.table.items import Wanted
from apex_replay_server.table.leases import Leases
from apex_replay_server.table.samplers import ranking
from apex_replay_server.table.samplers.tree import Tree
from apex_replay_server.table.store.pages import SparseArray

_LARGE_REMOVAL_ITEMS = 1 << 13


class Selector:
    """Draws each item in proportion to its mass. Subclasses say what the masses are.

    It owns the tree of priorities and masses, and the leases. It reads the index but never changes
    it: the caller adds items to the index first, and removes them from the index last. No lock.

    With a `subset`, it draws as from a table that held only those items. It knows the priorities of
    the others too, since they may join.
    """

    # Whether a draw removes its items. If so, nothing is trimmed, and inserts wait for room
    # instead.
    consumes = False
    # The memory that it needs for each item, beside the tree.
    extra_item_bytes = 0
    # Whether `maintain` does anything, so that draws and updates change more than they name.
    needs_upkeep = False

    def __init__(self, settings: pb.TableSettings, index: Index, rng: np.random.Generator) -> None:
        self.tree = Tree(index.slot_count)
        self.leases = Leases()  # empty unless it consumes
        self.subset: Subset | None = None
        self._index, self.rng = index, rng
        self._is_terminal = SparseArray(index.slot_count, np.bool_)
        self.take_settings(settings)
        self.reset()

    def take_settings(self, settings: pb.TableSettings) -> None:
        """Once it has items, these must give the same masses."""
        # Reading a message's field takes longer than some whole steps of a small draw.
        self._settings, self._min_size = settings, settings.min_size
        self._alpha, self._bias = settings.alpha, settings.terminal_bias

    def are_terminal(self, slots: Ints) -> Bools:
        """It knows this only if there is a terminal_bias."""
        return self._is_terminal.values.take(slots)

    def resize(self, old: Sequence[range]) -> None:
        """The index has more slots now. `old` were those of its span."""
        count, new = self._index.slot_count, self._index.slot_runs(self._index.span)
        self.tree = self.tree.resized(count, old, new)
        (self.subset or self._is_terminal).resize(count, old, new)  # a subset shares the flags

    @property
    def size(self) -> int:
        """The items that it draws among."""
        return self.subset.size if self.subset else len(self._index)

    def for_subset(self) -> Self:
        """A new one with an empty subset, which has yet to be given the live items' priorities."""
        other = type(self)(self._settings, self._index, self.rng)
        other.subset, other._is_terminal = Subset(self._index), self._is_terminal
        return other

    def reset(self) -> None:
        """Forgets all that it knows of earlier items. Every item must have been removed."""

    def add(self, slots: Ints, priorities: Floats, is_terminal: Bools | None = None) -> None:
        """`is_terminal` is needed if there is a terminal_bias."""
        if is_terminal is not None:
            self._is_terminal.values[slots] = is_terminal
        self.set_priorities(slots, priorities)

    def set_priorities(self, slots: Ints, priorities: Floats) -> None:
        if self.subset is None:
            self._set(slots, priorities, self._masses(priorities))
        else:
            masses, is_in = np.zeros(len(slots)), self.subset.has(slots)
            masses[is_in] = self._masses(priorities[is_in])
            self._set(slots, priorities, masses)

    def remove(self, numbers: range) -> None:
        if self.subset:
            self.subset.set(self._index.slots_of(np.arange(numbers.start, numbers.stop)), False)
        if len(numbers) > _LARGE_REMOVAL_ITEMS:
            for run in self._index.slot_runs(numbers):
                self.tree.clear(run.start, run.stop)
        else:
            slots = self._index.slots_of(np.arange(numbers.start, numbers.stop))
            self.tree.set(slots, np.zeros(len(slots)), np.zeros(len(slots)))

    def delete(self, slots: Ints) -> None:
        if self.subset:
            self.subset.set(slots, False)
        self.tree.set(slots, np.zeros(len(slots)), np.zeros(len(slots)))

    def move(self, slots: Ints, new_slots: Ints) -> None:
        """These items now have other slots, which may overlap the old ones."""
        masses, priorities = self.tree.masses(slots), self.tree.priorities(slots)
        members = new_slots[self.subset.has(slots)] if self.subset else new_slots
        self.delete(slots)
        self.tree.set(new_slots, masses, priorities)
        if self.subset:
            self.subset.set(members, True)
        elif self._bias:  # the flags are shared with the selectors of subsets
            self._is_terminal.values[new_slots] = self._is_terminal.values[slots]

    def check(self, wanted: Wanted) -> None:
        """Refuses draws that it could never make."""
        settings = self._settings
        if wanted.distinct and (settings.sampler != "uniform" or settings.terminal_bias):
            raise InvalidInput(
                "replace=False needs equal masses: the sampler 'uniform' and no terminal_bias. "
                f"This table has {settings.sampler!r} and {settings.terminal_bias:g}."
            )

    def select(self, wanted: Wanted, is_only_shard: bool) -> Ints | None:
        """The slots of the items to draw, or None if the draw cannot be made now.

        With several shards, clients see to min_size and say when to draw without any mass.
        """
        index, mass = self._index, self.tree.mass
        if is_only_shard and len(index) < self._min_size and not wanted.ignores_min_size:
            return None
        needed = max(wanted.counts) if wanted.distinct else 1
        if self.size < needed or not (mass or wanted.allow_massless or is_only_shard):
            return None
        if mass and not wanted.distinct:
            return self.tree.find(self._points(wanted, mass))
        positions = self._uniform(wanted)
        if self.subset is None and not index.holes:
            return index.slots_of(index.span.start + positions)
        if mass:  # distinct draws need masses of 1
            return self.tree.find(np.add(positions, 0.5))
        if self.subset:
            return self.subset.slots()[positions]
        return index.slots_of(index.live_among(index.span)[positions])

    def has_room(self, size_bytes: int, max_bytes: int) -> bool:
        """Whether a table of this size may take another insert now."""
        return True

    def is_visible(self, key: int) -> bool:
        """Whether this stored item counts as inserted, so that its writer may go on."""
        return True

    def adjust_stats(self, stats: pb.Stats) -> None:
        """Corrects the stats of the index and the tree to what a reader can draw."""

    def maintain(self, batches: int, inserted: int) -> None:
        """Called after every change and every draw, with what has happened. It may set masses."""

    def catch_up(self) -> None:
        """Does at once whatever `maintain` has left for later."""

    def catch_up_in_slices(self) -> Iterator[None]:
        """As `catch_up`, for a new selector. It may be used in any way between two slices."""
        return iter(())

    def release_memory(self) -> None:
        """Returns to the system the pages in which no slot is live."""
        used = self._index.slot_runs(self._index.span)
        self.tree.release_memory(used)
        if self.subset:
            self.subset.release_memory()
        if self._settings.terminal_bias:
            self._is_terminal.keep_only(used)

    def _masses(self, priorities: Floats) -> Floats:
        """The masses of items that are given these priorities now, before the terminal bias."""
        raise NotImplementedError

    def _set(self, slots: Ints, priorities: Floats, masses: Floats) -> None:
        if bias := self._bias:
            masses = masses * (1 + bias * self._is_terminal.values.take(slots))
        self.tree.set(slots, masses, priorities)

    def _points(self, wanted: Wanted, end: float) -> Floats:
        """Points in [0, end]: independent, or one in each of a batch's equal strata, shuffled."""
        if wanted.independent:
            return self.rng.random(sum(wanted.counts)) * end
        points, start = np.empty(sum(wanted.counts)), 0
        for count in filter(None, wanted.counts):
            kernels.active.stratify(self.rng.random(2 * count), end, points[start : start + count])
            start += count
        return points

    def _uniform(self, wanted: Wanted) -> Ints:
        """Positions among the items."""
        size = self.size
        if wanted.distinct:
            return np.concatenate([self.rng.choice(size, n, replace=False) for n in wanted.counts])
        return np.minimum(self._points(wanted, size).astype(np.int64), size - 1)


class Uniform(Selector):
    """mass = 1."""

    def _masses(self, priorities: Floats) -> Floats:
        return np.ones(len(priorities))


class Proportional(Selector):
    """mass = priority ** alpha."""

    def _masses(self, priorities: Floats) -> Floats:
        # 0 ** 0 is 1, but a priority of 0 has no mass under any alpha.
        alpha = self._alpha
        return priorities**alpha if alpha else np.sign(priorities)


class Rank(Selector):
    """mass = rank ** -alpha, rank 1 being the highest priority, and of equal ones the newest.

    A small table is ranked after every change. A large one is ranked a slice at a time, a fixed
    amount for each batch and insert, so that no call waits long and the same calls give the same
    masses. In between, a new priority is ranked against the last ranking, which this also owns.
    """

    # Two arrays of 8 bytes for the last ranking, and three for the sort that is under way.
    extra_item_bytes = 40
    needs_upkeep = True

    _ALWAYS_EXACT_ITEMS = 8192
    # A ranking takes two units of work for each item.
    _WORK_PER_BATCH = 4096
    _WORK_PER_INSERT = 4

    def reset(self) -> None:
        self._ranking = ranking.Ranking(np.zeros(0))  # of priorities negated, so that they rise
        self._ranked_items: range | None = range(0)  # None once a priority has changed
        self._refresh: Iterator[int] | None = None
        self._work_due = 0

    def delete(self, slots: Ints) -> None:
        super().delete(slots)
        self._ranked_items = None

    def move(self, slots: Ints, new_slots: Ints) -> None:
        super().move(slots, new_slots)
        self._refresh = None  # it goes by the old numbers

    def maintain(self, batches: int, inserted: int) -> None:
        is_current = self._ranked_items == self._index.span
        if is_current and self._refresh is None:
            return
        if len(self._index) <= self._ALWAYS_EXACT_ITEMS:
            self.catch_up()
            return
        self._refresh = refresh = self._refresh or self._rank_all()
        self._work_due += batches * self._WORK_PER_BATCH + inserted * self._WORK_PER_INSERT
        while self._work_due > 0:
            if (work := next(refresh, None)) is None:
                self._refresh, self._work_due = None, 0
            else:
                self._work_due -= work

    def catch_up(self) -> None:
        self._refresh, self._work_due = None, 0
        for _ in self._rank_all():
            pass

    def catch_up_in_slices(self) -> Iterator[None]:
        # Twice, since priorities that are set during the first have nothing to be ranked against.
        for _ in range(2):
            self._refresh = None
            while next(refresh := self._refresh or self._rank_all(), None) is not None:
                self._refresh = refresh
                yield
        self._refresh = None

    def resize(self, old: Sequence[range]) -> None:
        super().resize(old)
        self._refresh = None  # it has the old tree

    def _masses(self, priorities: Floats) -> Floats:
        if not len(priorities):
            return priorities
        self._ranked_items = None
        return self._ranking.ranks(-priorities, self.size) ** -self._settings.alpha

    def _rank_all(self) -> Iterator[int]:
        """Yields the work of each slice."""
        index, tree = self._index, self.tree
        self._ranked_items = span = index.span

        def negated(rows: Ints) -> Floats:
            # An item that was removed meanwhile reads as the oldest one, and is left out below.
            slots = index.slots_of(np.maximum(span.stop - 1 - rows, index.span.start))
            values = -tree.priorities(slots)
            if self.subset:
                return np.where(self.subset.has(slots), values, np.inf)
            return np.where(index.are_holes(slots), np.inf, values) if index.holes else values

        ranked, done = np.empty(len(span)), 0
        for work, rows, values in ranking.in_slices(len(span), negated):
            ranked[done : done + len(rows)] = values
            numbers, ranks = span.stop - 1 - rows, done + 1.0 + np.arange(len(rows))
            unchanged = (numbers >= index.span.start) & (negated(rows) == values)
            unchanged &= values < np.inf  # holes and those outside a subset come last, with no mass
            slots = index.slots_of(numbers[unchanged])
            self._set(slots, tree.priorities(slots), ranks[unchanged] ** -self._settings.alpha)
            done += len(rows)
            yield work
        self._ranking = ranking.Ranking(ranked[: ranked.searchsorted(np.inf)])


class Fifo(Uniform):
    """A queue: each item is drawn once, oldest first, and inserts wait at the capacity.

    An insert that finds any room is stored whole. Its items beyond the capacity are not counted,
    and it is not acknowledged, until draws have made room for them. So no size of block or batch
    can leave both sides waiting. A queue has one shard, so the capacity in its settings is all its
    own.
    """

    consumes = True

    def reset(self) -> None:
        self.leases.clear()
        self._needed = 0  # items, by the last draw

    def check(self, wanted: Wanted) -> None:
        if sum(wanted.counts) > (capacity := self._settings.capacity):
            raise InvalidInput(
                f"batch_size is {sum(wanted.counts)}, but the queue holds only {capacity} "
                "items, so the batch could never be filled"
            )
        if wanted.reader and wanted.reader.used > wanted.reader.kept:
            raise InvalidInput("reader.used is above reader.kept")

    def select(self, wanted: Wanted, is_only_shard: bool) -> Ints | None:
        """Returned items are drawn first, so this gives only the rest of the draw."""
        count, returned = sum(wanted.counts), self.leases.returned_count
        self._needed = max(count, self._settings.min_size)
        if returned + len(self._index) < self._needed:
            return None
        index = self._index
        return index.slots_of(index.live_among(index.oldest(max(count - returned, 0))))

    def has_room(self, size_bytes: int, max_bytes: int) -> bool:
        size = len(self._index)
        if size >= self._settings.capacity:
            return False
        # A batch must be able to fill, whatever its bytes. And the leases of readers that never
        # come back must not choke the queue, so they leave it at least half of max_bytes.
        if size < self._needed or size_bytes <= max_bytes // 2:
            return True
        return size_bytes + self.leases.copied_bytes() <= max_bytes

    def is_visible(self, key: int) -> bool:
        return key < self._index.numbering.key(self._index.start_of_newest(self._hidden()))

    def adjust_stats(self, stats: pb.Stats) -> None:
        hidden = self._hidden()
        stats.size += self.leases.returned_count - hidden
        stats.inserted -= hidden
        stats.next_key -= keys.STEP * hidden
        stats.mass, stats.min_mass, stats.trimmed = stats.size, min(stats.size, 1), 0

    def _hidden(self) -> int:
        return max(len(self._index) - self._settings.capacity, 0)


SELECTORS: dict[str, type[Selector]] = {
    "proportional": Proportional,
    "uniform": Uniform,
    "rank": Rank,
    names.QUEUE: Fifo,
}
