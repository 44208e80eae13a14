"""Trackers: structures that are made from a view's items, and brought up to date only when used.

A view tells its trackers just which slots have changed, in any way. So they need no code for each
kind of change, and one that nobody uses costs an insert or an update almost nothing.
"""

from typing import TYPE_CHECKING

import numpy as np

from apex_replay_core.arrays import Array, Bools, Ints

if TYPE_CHECKING:
    from apex_replay_server.table.view import View

# A tracker that is behind by more than half of the table, and by more than this, starts afresh.
_LEAST_BACKLOG = 1 << 14


class Tracker:
    """Owns the list of slots that have changed since it last caught up. It has no lock.

    If Ctrl-C stops `catch_up`, the next one starts afresh.
    """

    def __init__(self, view: "View") -> None:
        self.tracked = view
        self._backlog = np.zeros(0, np.int64)
        self._behind = 0  # the entries of the backlog that are in use
        self._is_stale = True
        self._may_release = False
        self._has_only_priorities = False  # in the backlog; a new item counts as its priority

    # What a subclass defines

    def _build(self) -> None:
        """Starts afresh, from the view's items."""
        raise NotImplementedError

    def _take(self, slots: Ints, is_member: Bools) -> None:
        """These slots may have changed. Some may be repeated. `is_member`: the view has an item."""
        raise NotImplementedError

    def _take_priorities(self, slots: Ints) -> bool:
        """A faster `_take`, for when no item has left or changed. Returns False to decline."""
        return False

    def _release_memory(self) -> None:
        """Returns to the system the pages in which no slot is live."""

    # What the view calls

    def note(self, slots: Ints) -> None:
        """These slots are about to change, or have."""
        self._has_only_priorities = False
        self.note_priorities(slots)

    def note_priorities(self, slots: Ints) -> None:
        """As `note`, for slots that only get a priority, perhaps their first."""
        if self._is_stale:
            return
        behind = self._behind + len(slots)
        if behind > _LEAST_BACKLOG and behind > len(self.tracked.index) // 2:
            self.note_all()
            return
        if behind > len(self._backlog):
            self._backlog = np.resize(self._backlog, 2 * behind)
        self._backlog[self._behind : behind] = slots
        self._behind = behind

    def note_all(self) -> None:
        self._is_stale = True
        self._behind = 0

    def note_turnover(self) -> None:
        """Many items have come or gone. Their pages can be released once it has caught up."""
        self._may_release = True

    # What its user calls

    def catch_up(self) -> bool:
        """Call it before each use. Returns whether anything may have changed."""
        view = self.tracked
        if self._is_stale:
            self._build()
            self._may_release = True
        elif self._behind:
            self._is_stale = True
            slots = self._backlog[: self._behind]
            if not (self._has_only_priorities and self._take_priorities(slots)):
                self._take(slots, view.index.are_in_span(slots) & view.contains(slots))
        else:
            return False
        if self._may_release:
            self._may_release = False
            self._release_memory()
        self._behind = 0
        self._has_only_priorities = True
        self._is_stale = False
        return True

    def state(self) -> dict[str, Array]:
        """For a snapshot, if draws depend on more than the items. Empty if it starts afresh."""
        return {} if self._is_stale else {"backlog": self._backlog[: self._behind].copy()}

    def take_state(self, state: dict[str, Array]) -> None:
        """`state` is not empty, and the view is again as it was then."""
        self._backlog = state["backlog"]
        self._behind = len(self._backlog)
        self._is_stale = False


def state_under(prefix: str, state: dict[str, Array]) -> dict[str, Array]:
    """The arrays whose names start so, by the rest of their names."""
    return {name.removeprefix(prefix): state[name] for name in state if name.startswith(prefix)}
