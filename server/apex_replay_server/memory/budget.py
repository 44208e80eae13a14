"""A shard's one budget of memory, which all of its tables and their params share.

A table with a max_bytes of its own takes what that allows. The other tables share the rest: while
there is room, any of them may take it, and once there is none, the largest lose their oldest items.
"""

from collections.abc import Mapping
from typing import Protocol

from apex_replay_server.memory.capacity import fair_level
from apex_replay_server.memory.table import Table, TableOptions

# The tables that share keep this fraction of the budget, whatever the others are promised.
_LEAST_SHARED = 1 / 8
# A table that is restored may take a little more than it did, as its blocks lie elsewhere.
TOLERANCE = 9 / 8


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

    @property
    def free_bytes(self) -> int:
        """It is negative while the budget is passed."""
        self._held = {member: _held_by(member) for member in self._held}
        return self.size_bytes - sum(self._held.values())

    @property
    def other_bytes(self) -> int:
        return sum(member.other_bytes for member in self._held)

    def is_passed(self, grown: Member, times: float = 1) -> bool:
        """Whether the members hold more than so many times the budget."""
        self._held[grown] = _held_by(grown)
        if sum(self._held.values()) <= times * self.size_bytes:
            return False
        for member in self._held:
            member.table.store.drop_spares()
        return self.size_bytes - self.free_bytes > times * self.size_bytes

    def keep_within(self, grown: Member) -> None:
        """Call it whenever a member has grown."""
        if self.is_passed(grown):
            self.make_room({})

    def make_room(self, planned: Mapping[Table, TableOptions]) -> None:
        """Pushes out items until the tables fit. The `planned` ones are about to change."""
        limits = self.limits(planned)
        for member in self._held:
            if (table := member.table) in limits:
                table.keep_within_memory(limits[table], planned.get(table, table.options))
                member.note_drop()

    def limits(self, planned: Mapping[Table, TableOptions]) -> dict[Table, int]:
        """The tables that would have to shrink, each with the memory that it may hold."""
        room, sharing = self._shared_room(planned)
        level = fair_level(room, sorted(sharing.values())[:-1])
        return {table: level for table, held in sharing.items() if held > level}

    def limit_of(self, table: Table) -> int:
        """The most that this table could hold, while the others hold no more than they do now."""
        room, sharing = self._shared_room({})
        if table.options.chosen.max_bytes:
            return table.max_bytes
        if sharing.pop(table, None) is None:
            return self.size_bytes // len(self._held)  # see Table.has_room
        return fair_level(room, sharing.values())

    def _shared_room(self, planned: Mapping[Table, TableOptions]) -> tuple[int, dict[Table, int]]:
        """The room for the tables that share, and what each of those holds."""
        room, sharing = self.size_bytes, {}
        for member in self._held:
            table = member.table
            options = planned.get(table, table.options)
            held = table.footprint(options).held_bytes
            room -= member.other_bytes
            if options.chosen.max_bytes or table.selector.consumes:  # a queue drops nothing
                room -= held
            else:
                sharing[table] = held
        return max(room, int(_LEAST_SHARED * self.size_bytes)), sharing


def _held_by(member: Member) -> int:
    return member.table.footprint().held_bytes + member.other_bytes
