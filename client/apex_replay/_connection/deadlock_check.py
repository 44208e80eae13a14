"""Notices when a thread waits for itself.

Under a ratio or on a queue, a loop that both adds and samples may wait on one side for the other,
which only it could move. That is taken to be so when every client of the other side in this process
was last used by the waiting thread, and no other process has moved that side since this one came.
"""

import threading
import time
import weakref
from collections.abc import Callable

from apex_replay._connection.cluster import Cluster
from apex_replay_proto.errors import ReplayTimeout

WRITER, READER = "inserted", "sampled"
# Time for a client that was just handed to another thread, or for a process that is starting.
_GRACE_S = 3.0
_FLUSH_AFTER_S = 0.1


class _Ledger:
    """This process's clients of one table."""

    def __init__(self) -> None:
        self.parties: weakref.WeakSet[DeadlockCheck] = weakref.WeakSet()
        self.at_first: dict[str, int] = {}  # each side's total when this process first saw it
        self.moved = {WRITER: 0, READER: 0}


_ledgers: "weakref.WeakValueDictionary[object, _Ledger]" = weakref.WeakValueDictionary()
_lock = threading.Lock()


class DeadlockCheck:
    """One client, as a writer or as a reader."""

    def __init__(
        self, cluster: Cluster, side: str, hurry: Callable[[bool], bool] | None = None
    ) -> None:
        """`hurry` sends what the client holds back, or flushes, and says if any is under way."""
        self.thread: int | None = None  # that used it last
        self.is_expected = False  # whether it counts as of its side before it is used
        self._cluster, self._side, self._hurry = cluster, side, hurry
        with _lock:
            self._ledger = _ledgers.setdefault((*cluster.given, cluster.table), _Ledger())
            self._ledger.parties.add(self)

    def count(self, items: int) -> None:
        """Notes items that this client is about to insert or draw; negative, if it did not."""
        with _lock:
            self._note_first()
            self._ledger.moved[self._side] += items

    def check_not_alone(self, waiting_since: float, reason: Callable[[], object]) -> None:
        """Raises if a wait for the other side can never end."""
        me, waited_s = threading.get_ident(), time.monotonic() - waiting_since
        opposite = self._opposite()
        # This thread's own writers first send what they hold. A flush costs an item its bootstrap
        # value, so that comes last, except on a queue, where priorities mean nothing.
        is_flush = self._cluster.is_queue or waited_s > _FLUSH_AFTER_S
        sending = [p._hurry(is_flush) for p in opposite if p._hurry and p.thread == me]
        if any(sending) or waited_s < _GRACE_S:
            return
        side = READER if self._side == WRITER else WRITER
        with _lock:
            self._note_first()
            by_others = self._total(side) - self._ledger.at_first[side] - self._ledger.moved[side]
        # One that has not been used yet may be meant for any other thread that there is.
        unused = None if _has_other_threads() else me
        if not by_others and {party.thread or unused for party in opposite} == {me}:
            verb = "samples" if side == READER else "adds"
            raise ReplayTimeout(
                f"this wait can never end, since only this thread {verb}, and it is {reason()}. "
                "Add and sample in the table's proportion, or in separate threads."
            )

    def _opposite(self) -> list["DeadlockCheck"]:
        with _lock:
            return [
                party
                for party in self._ledger.parties
                if party._side != self._side
                and (party.thread or party.is_expected)
                and not party._cluster.is_closed
            ]

    def _note_first(self) -> None:
        if not self._ledger.at_first and self._cluster.links:
            self._ledger.at_first = {side: self._total(side) for side in (WRITER, READER)}

    def _total(self, side: str) -> int:
        return sum(getattr(link.stats, side) for link in self._cluster.links)


def _has_other_threads() -> bool:
    """Whether the program has threads of its own beside this one. In doubt, it has."""

    def is_ours(thread: threading.Thread) -> bool:
        module = getattr(getattr(thread, "_target", None), "__module__", None) or ""
        return module.startswith(("apex_replay", "grpc."))

    return any(
        t is not threading.current_thread() and not is_ours(t) for t in threading.enumerate()
    )
