"""Warns, as early as it can be known, that a table's capacity will not fit in memory or on disk."""

import contextlib
import logging
import math
import time

from apex_replay_server.memory.table import INDEX_BYTES, Table
from apex_replay_server.storage.journal import Journal

log = logging.getLogger("apex_replay_server")

_WARNING_GAP_S = 600.0


class FitWarnings:
    def __init__(self, name: str, table: Table, journal: Journal | None) -> None:
        self._name, self._table, self._journal = name, table, journal
        self._has_looked = False
        self._dropped, self._warned_at = 0, -math.inf

    def look(self) -> None:
        """Call it after each insert."""
        table = self._table
        if not self._has_looked and table.live:
            self._has_looked = True
            self._foresee()
        dropped, self._dropped = self._dropped, table.dropped_for_bytes
        if self._dropped > dropped and time.monotonic() > self._warned_at + _WARNING_GAP_S:
            self._warned_at = time.monotonic()
            log.warning(
                "table %r: this shard's share of max_bytes, %s B, holds only %s items, so the "
                "oldest are dropped before the capacity is reached",
                *(self._name, f"{table.max_bytes:,}", f"{len(table.live):,}"),
                extra={"table": self._name},
            )

    def _foresee(self) -> None:
        table = self._table
        each = table.size_bytes // len(table.live) + INDEX_BYTES
        rooms = {"max_bytes": table.max_bytes}
        if journal := self._journal:
            with contextlib.suppress(OSError):
                rooms["the disk"] = journal.folder.free_bytes() + journal.size_bytes
        where = min(rooms, key=rooms.__getitem__)
        if (fitting := rooms[where] // each) < table.capacity:
            log.warning(
                "table %r: the capacity will not fit. At %s B an item so far, %s has room for "
                "about %s of this shard's %s.",
                *(self._name, f"{each:,}", where, f"{fitting:,}", f"{table.capacity:,}"),
                extra={"table": self._name},
            )
