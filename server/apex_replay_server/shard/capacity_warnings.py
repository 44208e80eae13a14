"""Warns, as early as it can be known, that a table's capacity will not fit in memory or on disk."""

import logging
import math

from apex_replay_server.shard.operation import Clock
from apex_replay_server.storage.contents import Contents
from apex_replay_server.storage.journal import Journal
from apex_replay_server.table.budget import Usage

log = logging.getLogger("apex_replay_server")

_WARNING_GAP_S = 600.0


class CapacityWarnings:
    """Owns the record of what it has warned of. Only the table's thread uses it."""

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
        dropped, self._dropped = self._dropped, table.dropped_for_bytes
        if self._dropped > dropped and self._clock.monotonic() > self._warned_at + _WARNING_GAP_S:
            self._warned_at = self._clock.monotonic()
            log.warning(
                "table %r: this shard's share of %s, %s B, holds only %s items, so the "
                "oldest are dropped before the capacity is reached",
                *(
                    self._name,
                    self._limit_name,
                    f"{self._usage().limit_bytes:,}",
                    f"{table.size:,}",
                ),
                extra={"table": self._name},
            )

        if table.has_log and not self._has_large_index:
            self._has_large_index = self._usage().index_bytes > table.options.max_bytes
            if self._has_large_index:
                log.warning(
                    "table %r: the index of this shard's %s items needs more memory than its share "
                    "of max_bytes, %s B, and takes it",
                    *(self._name, f"{table.size:,}", f"{table.options.max_bytes:,}"),
                    extra={"table": self._name},
                )

    @property
    def _limit_name(self) -> str:
        return "max_disk_bytes" if self._table.has_log else "max_bytes"

    def _usage(self) -> Usage:
        return self._contents.budget.usage_of(self._table)

    def _forecast(self) -> None:
        table = self._table
        each = self._usage().item_bytes
        rooms = {self._limit_name: self._usage().limit_bytes}
        if journal := self._journal:
            rooms["the disk"] = journal.free_bytes + journal.size_bytes
        where = min(rooms, key=rooms.__getitem__)
        capacity = table.shard.portion(table.settings.capacity)
        if (fitting := rooms[where] // each) < capacity:
            log.warning(
                "table %r: the capacity will not fit. At %s B an item so far, %s has room for "
                "about %s of this shard's %s.",
                *(self._name, f"{each:,}", where, f"{fitting:,}", f"{capacity:,}"),
                extra={"table": self._name},
            )
