"""A shard's one budget of memory, which all of its tables and their params share.

A table with a max_bytes of its own takes what that allows. The other tables share the rest, and
while there is room, any of them may take it. Once there is none, tables that have their items on
the disk too give up their copies in memory. After that, the largest tables lose their oldest items.
"""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.table.byte_limits import Footprint, extra_item_bytes
from apex_replay_server.table.capacity import fair_level
from apex_replay_server.table.episodes.run_list import RUN_BYTES
from apex_replay_server.table.queue import Queue
from apex_replay_server.table.store.block_list import ROW_BYTES
from apex_replay_server.table.store.log_index import STATE_BYTES
from apex_replay_server.table.table import Table
from apex_replay_server.table.table_options import INDEX_BYTES, TableOptions

# The tables that share keep this fraction of the budget, whatever the others are promised.
_LEAST_SHARED = 1 / 8
# Stored tables open whole if they need up to this multiple of their room. The memory that a shard
# finds differs a little from one start to the next, and a kill may leave one insert too many.
TOLERANCE = 9 / 8
# In the log, an item has its priority and a run its four numbers. A block has the rest of its
# record, which is mostly the schema, and checksums of under a hundredth of its size.
_LOGGED_ITEM_BYTES = 8
_LOGGED_RUN_BYTES = 32
_LOGGED_BLOCK_BYTES = 1024
_LOGGED_FRACTION = 0.99
# The most that a writable field takes for an item, beyond what it does in a block.
_WRITABLE_ITEM_BYTES = 96
# Against the budget, a new segment and new huge pages count before they are full.
_BUDGET_SLACK = 1 / 8
# So much may always go to replaced values that are still being read, so that a full table's writes
# do not wait for each draw and save.
_OLD_VALUES_SLACK = 1 / 32

Planned = Mapping[Table, TableOptions]  # tables that are about to get these options


class Member(Protocol):
    @property
    def table(self) -> Table: ...

    @property
    def other_bytes(self) -> int:
        """What the shard holds for the table outside it, such as params."""

    def note_drop(self) -> None:
        """The budget has pushed out some of the table's items."""


class Usage(NamedTuple):
    """How full one table is, for `status` and for warnings."""

    memory_bytes: int  # the most that it may hold now
    free_bytes: int  # of `limit_bytes`
    limit_bytes: int  # its part of max_disk_bytes if it has one, or else `memory_bytes`
    item_bytes: int  # the mean so far, with each item's part of the index
    index_bytes: int  # what stays in memory if every item is cold


class Budget:
    """Owns the count of each member's bytes. Only the tables' thread uses it, with no lock."""

    def __init__(self, size_bytes: int = 2**62) -> None:
        self.size_bytes = size_bytes
        # A member is counted again when it grows, so a count may be too high but never too low.
        self._held: dict[Member, int] = {}

    def add(self, member: Member) -> None:
        self._held[member] = _held_by(member)
        for each in self._held:
            each.table._bytes.note_limits(self.size_bytes // len(self._held))

    def remove(self, member: Member) -> None:
        del self._held[member]

    def count_free_bytes(self) -> int:
        """The result is negative while the budget is passed."""
        self._held = {member: _held_by(member) for member in self._held}
        return self.size_bytes - sum(self._held.values())

    @property
    def other_bytes(self) -> int:
        """What no eviction can free."""
        return sum(map(_fixed_bytes, self._held))

    def is_passed(self, grown: Member) -> bool:
        self._held[grown] = _held_by(grown)
        if sum(self._held.values()) <= self.size_bytes:
            return False
        for member in self._held:
            member.table._parts.store.drop_spares()
        return self.count_free_bytes() < 0

    def is_passed_by_old_values(self) -> bool:
        """Whether values that were replaced during a snapshot take more than is free.

        To evict would free nothing, since the snapshot holds the items too. So writes must wait.
        """
        writables = (member.table._parts.store.writable for member in self._held)
        old_bytes = sum(writable.count_retired_bytes() for writable in writables if writable)
        is_much = old_bytes > _OLD_VALUES_SLACK * self.size_bytes
        return is_much and old_bytes > self.count_free_bytes()

    def keep_within(self, grown: Member) -> None:
        """Call it whenever a member has grown."""
        if self.is_passed(grown):
            self.make_room({})

    def make_room(self, planned: Planned) -> None:
        """Evicts items until the tables fit."""
        limits = self.limits(planned)
        for member in self._held:
            table = member.table
            if table in limits:
                table._bytes.keep_within_memory(limits[table], planned.get(table, table.options))
                member.note_drop()
        self.shrink_caches()

    def shrink_caches(self) -> None:
        """Tables that may be larger than memory keep in it only what the others leave room for."""
        room, sharing = self._shared_room({})
        free = max(room - sum(footprint.held_bytes for footprint in sharing.values()), 0)
        caching = [table for table in sharing if table.has_log]
        for table in caching:
            table._bytes.keep_newest_in_memory(sharing[table].held_bytes + free // len(caching))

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

    def usage_of(self, table: Table) -> Usage:
        own = table._bytes
        footprint = own.footprint()
        memory_bytes = self._limit_of(table)
        free_bytes = own.free_bytes if own.has_own_limit else memory_bytes - footprint.held_bytes
        return Usage(
            memory_bytes,
            max(free_bytes, 0),
            limit_bytes=own.limit_bytes if table.has_log else memory_bytes,
            item_bytes=table.size_bytes // max(table.size, 1) + _index_item_bytes(table),
            index_bytes=footprint.of_index().counted_bytes,
        )

    def room_of(self, table: Table) -> pb.DescribeResponse:
        """What an import may count on. Only `free_bytes` and the three `extra_` fields are set."""
        if table.has_log:
            schema_bytes = len(table.schema.serialized) if table.schema else 0
            return pb.DescribeResponse(
                free_bytes=max(int(_LOGGED_FRACTION * table._bytes.free_bytes), 0),
                extra_item_bytes=STATE_BYTES + _LOGGED_ITEM_BYTES,
                extra_block_bytes=_LOGGED_BLOCK_BYTES + schema_bytes,
                extra_run_bytes=_LOGGED_RUN_BYTES,
            )
        if table.options.chosen.max_bytes:
            free_bytes = table._bytes.free_bytes
            copies = 1
        else:
            free_bytes = self.count_free_bytes() - int(_BUDGET_SLACK * self.size_bytes)
            copies = 2  # see Footprint.held_bytes
        index_bytes = table._bytes.footprint().views * _index_item_bytes(table)
        return pb.DescribeResponse(
            free_bytes=max(free_bytes, 0),
            extra_item_bytes=copies * index_bytes + _WRITABLE_ITEM_BYTES * _writable_count(table),
            extra_block_bytes=copies * ROW_BYTES,
            extra_run_bytes=copies * RUN_BYTES,
        )

    def _limit_of(self, table: Table) -> int:
        """The most that this table could hold, while the others hold no more than they do now."""
        if table.options.chosen.max_bytes:
            return table.options.max_bytes
        room, sharing = self._shared_room({})
        if sharing.pop(table, None) is None:
            return self.size_bytes // len(self._held)  # see Queue.has_room
        return fair_level(room, (footprint.held_bytes for footprint in sharing.values()))

    def _shared_room(
        self, planned: Planned, counts_slack: bool = True
    ) -> tuple[int, dict[Table, Footprint]]:
        """The room for the tables that share, and what each of those needs to keep its items."""
        room = self.size_bytes
        sharing = {}
        for member in self._held:
            table = member.table
            options = planned.get(table, table.options)
            footprint = table._bytes.footprint(options)
            if not counts_slack:
                footprint = footprint._replace(segment_slack_bytes=0)
            room -= _fixed_bytes(member)
            if options.chosen.max_bytes or isinstance(table, Queue):
                room -= footprint.held_bytes
            else:
                sharing[table] = footprint.of_index() if table.has_log else footprint
        return max(room, int(_LEAST_SHARED * self.size_bytes), 1), sharing


def _held_by(member: Member) -> int:
    return member.table._bytes.footprint().held_bytes + _fixed_bytes(member)


def _fixed_bytes(member: Member) -> int:
    table = member.table
    leased_bytes = table._leases.copied_bytes() if isinstance(table, Queue) else 0
    return member.other_bytes + leased_bytes


def _writable_count(table: Table) -> int:
    """Before the first insert, only the names are known."""
    writable = table._parts.store.writable
    return len(writable.fields if writable else table.settings.writable)


def _index_item_bytes(table: Table) -> int:
    return INDEX_BYTES + extra_item_bytes(table.settings)
