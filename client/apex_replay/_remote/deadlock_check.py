"""Helps a thread that both adds and samples, and so may wait for itself.

Under a ratio or on a queue, each side waits for the other. While such a thread waits for a batch,
its own actors send the items that they hold. If that does not help, the log says what may be wrong.
It is never an error, since a client in another process may join the other side at any moment.
"""

import threading
from collections.abc import Callable
from typing import Literal

from apex_replay._remote.mix_cluster import Source
from apex_replay_core.errors import ReplayError, ReplayTimeout

_FLUSH_AFTER_S = 0.1

# Those of this process's open clients. A dict's methods are atomic, so it needs no lock.
_checks: dict["DeadlockCheck", None] = {}


class DeadlockCheck:
    """Owns the note of which thread last used a client, as a writer or as a reader.

    That thread writes `thread`, and any other may read it, with no lock.
    """

    def __init__(self, cluster: Source, verb: Literal["adds", "samples"]) -> None:
        # An actor's: `send_pending(flush)` sends its buffered items, without waiting.
        self.send_pending: Callable[[bool], None] | None = None
        self.thread: int | None = None
        self._cluster, self._verb = cluster, verb
        _checks[self] = None
        cluster.listeners.append(self._forget_if_closed)

    def note_use(self) -> None:
        self.thread = threading.get_ident()

    def send_own_items(self, waited_s: float) -> None:
        """For a reader that waits for inserts."""
        # A flush costs the newest item its bootstrap value, so it comes last, except on a queue,
        # where priorities mean nothing.
        is_flush = self._cluster.is_queue or waited_s > _FLUSH_AFTER_S
        for check in self._other_side():
            if check.send_pending and check.thread == threading.get_ident():
                check.send_pending(is_flush)

    def flush_all_actors(self) -> None:
        """Those of every thread and table, for a reader that waits on a Local."""
        for check in list(_checks):
            if check.send_pending and check._cluster.given == self._cluster.given:
                check.send_pending(True)

    def explain(self, obstacle: ReplayError) -> ReplayError:
        """`obstacle` is why this thread waits for the other side."""
        others = self._other_side()
        if {check.thread for check in others} != {threading.get_ident()}:
            return obstacle
        return ReplayTimeout(
            f"{obstacle}. In this process only the waiting thread {others[0]._verb}, so unless "
            f"another {'thread' if self._cluster.is_local else 'process'} does, this wait can "
            "never end. Add and sample in the table's proportion, or in separate threads."
        )

    def _other_side(self) -> list["DeadlockCheck"]:
        given, tables = self._cluster.given, set(self._cluster.tables)
        return [
            check
            for check in list(_checks)
            if check._verb != self._verb
            and check.thread
            and not check._cluster.is_forked
            and check._cluster.given == given
            and not tables.isdisjoint(check._cluster.tables)
        ]

    def _forget_if_closed(self) -> None:
        if self._cluster.is_closed:
            _checks.pop(self, None)
