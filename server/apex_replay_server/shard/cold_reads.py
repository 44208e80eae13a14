"""Reads a table's cold items as steps (storage/steps.py), and remembers what went wrong."""

import logging
import math
import time
from collections.abc import Callable

import numpy as np

from apex_replay_server.storage.steps import Result, Steps, on_disk
from apex_replay_server.table.items import Found
from apex_replay_server.table.store.log_view import Unreadable
from apex_replay_server.table.table import Table

log = logging.getLogger("apex_replay_server")

_WARNING_GAP_S = 60.0
_PAGE_BYTES = 16 << 20


class ColdReads:
    """Owns the last problem, which stays until a restart. Only the table's thread uses it."""

    def __init__(self, name: str) -> None:
        self.problem = ""
        self._name, self._warned_at = name, -math.inf

    def run(self, read: Callable[[], Result]) -> Steps[Result]:
        try:
            return (yield from on_disk(read))
        except Unreadable as error:
            self.problem = f"cannot read from the data directory: {error}"
            if time.monotonic() > self._warned_at + _WARNING_GAP_S:
                self._warned_at = time.monotonic()
                log.error("%s", error, extra={"table": self._name})
            raise

    def oldest(self, table: Table, count: int) -> Steps[Found | None]:
        """A queue's next items, if any are cold. Draw them before any other call runs."""
        known = None
        while (found := table.oldest(count)).read:
            if known and np.array_equal(known.keys, found.keys):
                return found._replace(items=known.items, read=None)
            known = yield from self.run(lambda: _in_own_memory(found))
        return None

    def page_items(self, table: Table) -> int:
        """How many cold items a scan reads at once."""
        return _PAGE_BYTES * len(table.index) // max(table.size_bytes, 1) + 1


def _in_own_memory(found: Found) -> Found:
    """A lease may last long, and must then keep no more than its items."""
    return found._replace(items=found.items.read().copied())
