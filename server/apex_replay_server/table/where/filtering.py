"""Finds the items that match a `where`, and keeps what makes that fast."""

from collections.abc import Callable, Hashable, Iterator

import numpy as np

from apex_replay_core import filters, windows
from apex_replay_core.arrays import Array, Bools, Ints
from apex_replay_core.filters import CodeRange, Ranges, Where
from apex_replay_server.table.items import Found
from apex_replay_server.table.parts import Parts
from apex_replay_server.table.population import Population
from apex_replay_server.table.trackers import state_under
from apex_replay_server.table.view import View
from apex_replay_server.table.where.buckets import Buckets
from apex_replay_server.table.where.filter_tracker import FilterTracker
from apex_replay_server.table.where.matching_view import MatchingView
from apex_replay_server.table.where.tested_fields import TestedFields, in_ranges

_MOST_SCANNED_AT_ONCE = 1 << 16


class Filtering:
    """Owns the tested fields' columns. The table's `Views` holds the trackers. It has no lock."""

    def __init__(self, parts: Parts) -> None:
        self._parts = parts
        self._tested = TestedFields(parts)
        parts.write_listeners.append(self._note_write)

    def check(self, where: Where) -> None:
        if self._parts.schema:
            filters.resolved(self._parts.schema, where)

    def prepare(self, where: Where) -> Iterator[Callable[[], None] | None]:
        """See `TestedFields.fill`."""
        if self._parts.schema:
            yield from self._tested.fill(filters.resolved(self._parts.schema, where))

    def population(self, window: windows.Window | None, where: Where | None) -> Population:
        """What a draw chooses among. It holds until the table changes, or the next call.

        The first call for a window, or for a filter on new fields, takes time in proportion to the
        table, and so does the memory that it keeps.
        """
        parts = self._parts
        view = parts.views.view_for(window)
        if not (where and parts.schema):
            return view
        return self._narrowed(view, filters.resolved(parts.schema, where))

    def ready_population(
        self, window: windows.Window | None, where: Where | None
    ) -> Population | None:
        """As `population`, or None if that would keep something new."""
        parts = self._parts
        views = parts.views
        if window and views.lacks_view_for(window):
            return None
        view = views.view_for(window)
        if not (where and parts.schema):
            return view
        ranges = filters.resolved(parts.schema, where)
        return self._narrowed(view, ranges) if self._known_tracker(view, ranges) else None

    def has(self, window: windows.Window | None, where: Where | None) -> bool:
        """Whether `population` would keep nothing new."""
        if self._parts.views.lacks_view_for(window):
            return False
        if not (where and self._parts.schema):
            return True
        return self._known_tracker(*self._view_and_ranges(window, where)) is not None

    def add(self, window: windows.Window | None, where: Where | None) -> None:
        """Keeps all that `population` would, but leaves a filter's tracker to be built."""
        self._parts.views.view_for(window)
        if where and self._parts.schema:
            view, ranges = self._view_and_ranges(window, where)
            self._fill(ranges)
            self._tracker_for(view, ranges)

    def is_built(self, window: windows.Window | None, where: Where) -> bool:
        if self._parts.schema is None:
            return True
        if self._parts.views.lacks_view_for(window):
            return False
        tracker = self._known_tracker(*self._view_and_ranges(window, where))
        return tracker is not None and tracker.is_built

    def build(self, window: windows.Window | None, where: Where) -> Iterator[None]:
        if self._parts.schema:
            view, ranges = self._view_and_ranges(window, where)
            self._fill(ranges)
            yield from self._tracker_for(view, ranges).build()

    def are_drawable(
        self, slots: Ints, window: windows.Window | None, where: Where | None
    ) -> Bools:
        """Which of these live items such a draw chooses among. It needs no tracker."""
        parts = self._parts
        are_members = parts.views.view_for(window).contains(slots)
        if not (where and parts.schema):
            return are_members
        ranges = filters.resolved(parts.schema, where)
        self._fill(ranges)
        return are_members & self._tested.match(ranges, slots)

    def matching_from(
        self, key: int, count: int, where: Where | None, window: windows.Window | None = None
    ) -> Ints:
        """The slots of the `count` oldest drawable items whose keys are at least this."""
        parts = self._parts
        index = parts.index
        found = [np.zeros(0, np.int64)]
        if parts.schema is None:
            return found[0]
        if where:
            self.check(where)
        elif not window and parts.views.of_all.size == len(index):
            return index.slots_of(index.live_from(key, count))
        at_once = min(count, _MOST_SCANNED_AT_ONCE)
        while count and len(numbers := index.live_from(key, at_once)):
            slots = index.slots_of(numbers)
            slots = slots[self.are_drawable(slots, window, where)]
            found.append(slots[:count])
            count -= len(found[-1])
            key = index.numbering.key(numbers.item(-1)) + 1
            at_once = min(4 * at_once, _MOST_SCANNED_AT_ONCE)
        return np.concatenate(found)

    def matching_rows(self, found: Found, where: Where) -> Found:
        """For items in memory that the store no longer has."""
        schema = self._parts.schema
        assert schema is not None
        ranges = filters.resolved(schema, where)
        codes = [filters.codes_of(found.items.column(schema, each.field)) for each in ranges]
        return found.rows(in_ranges(ranges, codes).nonzero()[0])

    def clear(self) -> None:
        self._tested.clear()

    def state(self) -> dict[str, Array]:
        """What later draws depend on. See draw_state.py."""
        views = self._parts.views
        state: dict[str, Array] = {}
        for number, tracker in enumerate(views.filters.values()):
            own = tracker.state()
            own["view"] = np.array(list(views).index(tracker.tracked))
            own["ranges"] = np.array(tracker.ranges)
            state |= {f"{number}/{name}": array for name, array in own.items()}
        return state

    def take_state(self, state: dict[str, Array]) -> None:
        """The table and its views are again as they were at `state`."""
        views = list(self._parts.views)
        number = 0
        while own := state_under(f"{number}/", state):
            ranges = tuple(map(CodeRange._make, own.pop("ranges").tolist()))
            self._fill(ranges)
            tracker = self._tracker_for(views[own.pop("view").item()], ranges)
            if own:
                tracker.take_state(own)
            number += 1

    def _view_and_ranges(self, window: windows.Window | None, where: Where) -> tuple[View, Ranges]:
        parts = self._parts
        assert parts.schema is not None
        return parts.views.view_for(window), filters.resolved(parts.schema, where)

    def _known_tracker(self, view: View, ranges: Ranges) -> FilterTracker | None:
        tracker = self._parts.views.filters.get(_key_of(view, ranges))
        return tracker if self._tested.has(ranges) else None

    def _narrowed(self, view: View, ranges: Ranges) -> Population:
        self._fill(ranges)
        return self._tracker_for(view, ranges).narrow(ranges, self._parts.counters.batches)

    def _tracker_for(self, view: View, ranges: Ranges) -> FilterTracker:
        views = self._parts.views
        key = _key_of(view, ranges)
        tracker = views.filters.get(key)
        if tracker is None and view.sampler.has_independent_masses:
            tracker = Buckets(view, self._tested, ranges)
        elif tracker is None:
            tracker = MatchingView(view, self._tested, ranges, views.new_partial_view)
        views.keep_filter(key, tracker)
        return tracker

    def _fill(self, ranges: Ranges) -> None:
        for read in self._tested.fill(ranges):
            if read:
                read()

    def _note_write(self, slots: Ints, fields: tuple[int, ...]) -> None:
        for tracker in self._parts.views.filters.values():
            if not tracker.fields.isdisjoint(fields):
                tracker.note(slots)


def _key_of(view: View, ranges: Ranges) -> Hashable:
    """Buckets serve any bounds on their fields."""
    if view.sampler.has_independent_masses:
        return view, *(each.field for each in ranges)
    return view, ranges
