"""A shard's one budget of memory, which all of its tables and their params share.

A table with a max_bytes of its own takes what that allows. The other tables share the rest, and
while there is room, any of them may take it. Once there is none, tables that have their items on
the disk too give up their copies in memory. After that, the largest tables lose their oldest items.
"""

from collections.abc import Mapping
from typing import Protocol

from apex_replay_server.table.capacity import fair_level
from apex_replay_server.table.footprint import Footprint
from apex_replay_server.table.table import Table, TableOptions

# The tables that share keep this fraction of the budget, whatever the others are promised.
_LEAST_SHARED = 1 / 8
# Stored tables open whole if they need up to this multiple of their room. The memory that a shard
# finds differs a little from one start to the next, and a kill may leave one insert too many.
TOLERANCE = 9 / 8

Planned = Mapping[Table, TableOptions]  # tables that are about to get these options


class Member(Protocol):
    @property
    def table(self) -> Table: ...

    @property
    def other_bytes(self) -> int:
        """What the shard holds for the table beside its items, such as params."""

    def note_drop(self) -> None:
        """The budget has pushed out some of the table's items."""


class Budget:
    """Owns the count of each member's bytes. Only the tables' thread uses it, with no lock."""

    def __init__(self, size_bytes: int = 2**62) -> None:
        self.size_bytes = size_bytes
        # A member is counted again when it grows, so a count may be too high but never too low.
        self._held: dict[Member, int] = {}

    def add(self, member: Member) -> None:
        self._held[member] = _held_by(member)
        for each in self._held:
            each.table.expect_memory(self.size_bytes // len(self._held))

    def remove(self, member: Member) -> None:
        del self._held[member]

    def count_free_bytes(self) -> int:
        """It is negative while the budget is passed."""
        self._held = {member: _held_by(member) for member in self._held}
        return self.size_bytes - sum(self._held.values())

    @property
    def other_bytes(self) -> int:
        return sum(member.other_bytes for member in self._held)

    def is_passed(self, grown: Member) -> bool:
        self._held[grown] = _held_by(grown)
        if sum(self._held.values()) <= self.size_bytes:
            return False
        for member in self._held:
            member.table.store.drop_spares()
        return self.count_free_bytes() < 0

    def keep_within(self, grown: Member) -> None:
        """Call it whenever a member has grown."""
        if self.is_passed(grown):
            self.make_room({})

    def make_room(self, planned: Planned) -> None:
        """Pushes out items until the tables fit."""
        limits = self.limits(planned)
        for member in self._held:
            if (table := member.table) in limits:
                table.keep_within_memory(limits[table], planned.get(table, table.options))
                member.note_drop()
        self.shrink_caches()

    def shrink_caches(self) -> None:
        """Tables that may be larger than memory keep in it only what the others leave room for."""
        room, sharing = self._shared_room({})
        if caching := [table for table in sharing if table.cold]:
            free = max(room - sum(footprint.held_bytes for footprint in sharing.values()), 0)
            for table in caching:
                table.keep_newest_in_memory(sharing[table].held_bytes + free // len(caching))

    def limits(self, planned: Planned) -> dict[Table, int]:
        """The tables that would have to lose items, each with the memory that it may hold."""
        room, sharing = self._shared_room(planned)
        held = {table: footprint.held_bytes for table, footprint in sharing.items()}
        level = fair_level(room, sorted(held.values())[:-1])
        return {table: level for table in held if held[table] > level}

    def fullness(self, planned: Planned) -> float:
        """What the tables that share need, as a fraction of their room.

        It leaves out unused parts of segments, so a restore finds what the running shard had.
        """
        room, sharing = self._shared_room(planned, counts_slack=False)
        return sum(footprint.held_bytes for footprint in sharing.values()) / room

    def limit_of(self, table: Table) -> int:
        """The most that this table could hold, while the others hold no more than they do now."""
        if table.options.chosen.max_bytes:
            return table.max_bytes
        room, sharing = self._shared_room({})
        if sharing.pop(table, None) is None:
            return self.size_bytes // len(self._held)  # see Table.has_room
        return fair_level(room, (footprint.held_bytes for footprint in sharing.values()))

    def _shared_room(
        self, planned: Planned, counts_slack: bool = True
    ) -> tuple[int, dict[Table, Footprint]]:
        """The room for the tables that share, and what each of those needs to keep its items."""
        room, sharing = self.size_bytes, {}
        for member in self._held:
            table = member.table
            options = planned.get(table, table.options)
            footprint = table.footprint(options)
            if not counts_slack:
                footprint = footprint._replace(segment_slack_bytes=0)
            room -= member.other_bytes
            if options.chosen.max_bytes or table.selector.consumes:  # a queue drops nothing
                room -= footprint.held_bytes
            else:
                sharing[table] = footprint.of_index() if table.cold else footprint
        return max(room, int(_LEAST_SHARED * self.size_bytes), 1), sharing


def _held_by(member: Member) -> int:
    return member.table.footprint().held_bytes + member.other_bytes
