"""What a table remembers for a filter."""

from collections.abc import Iterator

from apex_replay_core.filters import Ranges
from apex_replay_server.table.population import Population
from apex_replay_server.table.trackers import Tracker
from apex_replay_server.table.view import View


class FilterTracker(Tracker):
    """Finds the items of one view that match conditions on some fields."""

    def __init__(self, view: View, ranges: Ranges) -> None:
        super().__init__(view)
        self.ranges = ranges  # the last that it was asked for
        self.fields = frozenset(each.field for each in ranges)

    @property
    def item_bytes(self) -> int:
        """The most memory that it takes for each item of the table."""
        raise NotImplementedError

    @property
    def is_built(self) -> bool:
        return not self._is_stale

    def build(self) -> Iterator[None]:
        """Does what `narrow` would do first. The table may be used between two steps."""
        return iter(())

    def narrow(self, ranges: Ranges, batches: int) -> Population:
        """The items that match. The result holds until the table changes, or the next call.

        `batches` is the table's count of them, by which a sampler's upkeep is paced.
        """
        raise NotImplementedError
