"""Followers: optional parts of a table that keep something for each item, beside the views.

`Parts` tells each of its `followers` of every change, so a table that has none pays for none.
"""

from collections.abc import Sequence

from apex_replay_core.arrays import Ints


class Follower:
    """It hears of new items and priorities after the views, and of removals before them."""

    def add(self, slots: Ints) -> None:
        """For the newest items."""

    def note_priorities(self, slots: Ints) -> None:
        """These items have other priorities in the view of all items."""

    def remove(self, oldest: range) -> None:
        """For the numbers at the start of the span, some of which may be holes."""

    def delete(self, slots: Ints) -> None:
        """For distinct live items."""

    def move(self, slots: Ints, new_slots: Ints) -> None:
        """These items now have other slots, which may overlap their old ones."""

    def resize(self, old_slots: Sequence[range]) -> None:
        """The index has grown. `old_slots` are those that its span had."""

    def release_memory(self) -> None:
        """Returns to the system the pages in which no slot is live."""
