"""Warns, as early as it can be known, that a table's capacity will not fit in memory or on disk."""

import logging
import math

from apex_replay_core import names
from apex_replay_server.shard.operation import Clock
from apex_replay_server.storage.contents import Contents
from apex_replay_server.storage.journal import Journal
from apex_replay_server.table.budget import Usage

log = logging.getLogger("apex_replay_server")

_WARNING_GAP_S = 600.0


class CapacityWarnings:
    """Remembers which warnings one table has had, so that they are not repeated."""

    def __init__(
        self, name: str, contents: Contents, journal: Journal | None, clock: Clock
    ) -> None:
        self._name = name
        self._contents = contents
        self._table = contents.table
        self._journal = journal
        self._clock = clock
        self.start_over()

    def start_over(self) -> None:
        """Forgets what it has warned of, as the table has other options now."""
        self._has_forecast = False
        self._has_large_index = False
        self._dropped = self._table.dropped_for_bytes
        self._warned_at = -math.inf

    def check(self) -> None:
        """Call it after each insert, and when another table has pushed out items of this one."""
        table = self._table
        if not self._has_forecast and table.size:
            self._has_forecast = True
            self._forecast()
        if table.dropped_for_bytes > self._dropped:
            self._warn_of_drops()
        self._dropped = table.dropped_for_bytes
        if table.has_log and not self._has_large_index:
            self._check_index()

    def _forecast(self) -> None:
        usage = self._usage()
        rooms = {self._limit_name(): usage.limit_bytes}
        if (journal := self._journal) and journal.free_bytes:  # 0 until the first insert
            rooms["the disk"] = journal.free_bytes + journal.size_bytes
        where = min(rooms, key=rooms.__getitem__)
        fitting = rooms[where] // usage.item_bytes
        capacity = self._table.shard.portion(self._table.settings.capacity)
        if fitting < capacity:
            self._warn(
                f"the capacity will not fit. At {usage.item_bytes:,} B an item so far, {where} has "
                f"room for about {fitting:,} of this shard's {capacity:,}."
            )

    def _warn_of_drops(self) -> None:
        now = self._clock.monotonic()
        if now > self._warned_at + _WARNING_GAP_S:
            self._warned_at = now
            table = self._table
            are_oldest = table.has_log or table.settings.evict == names.EVICT_OLDEST
            which = "the oldest" if are_oldest else "others"
            self._warn(
                f"this shard's share of {self._limit_name()}, {self._usage().limit_bytes:,} B, "
                f"holds only {self._table.size:,} items, so {which} are dropped before the "
                "capacity is reached"
            )

    def _check_index(self) -> None:
        max_bytes = self._table.options.max_bytes
        if self._usage().index_bytes > max_bytes:
            self._has_large_index = True
            self._warn(
                f"the index of this shard's {self._table.size:,} items needs more memory than its "
                f"share of max_bytes, {max_bytes:,} B, and takes it"
            )

    def _limit_name(self) -> str:
        return "max_disk_bytes" if self._table.has_log else "max_bytes"

    def _usage(self) -> Usage:
        return self._contents.budget.usage_of(self._table)

    def _warn(self, text: str) -> None:
        log.warning("table %r: %s", self._name, text, extra={"table": self._name})
