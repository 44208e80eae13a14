"""What a client must do about the other open clients of its process.

An actor buffers steps, and a learner has updates to send and batches drawn ahead. A call that reads
or changes a whole table first has those stored or discarded, so that calls take effect in the order
in which the program made them. A thread that waits for a batch also has its own actors send theirs.
"""

import threading
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Literal

from apex_replay._deadlines import Deadline
from apex_replay._guard import Guard, Urgency, open_guards
from apex_replay_core import names
from apex_replay_core.errors import ReplayError, ReplayTimeout

if TYPE_CHECKING:
    from apex_replay._backend import Backend

Side = Literal["adds", "samples"]

_FLUSH_AFTER_S = 0.1


def store_held(backend: "Backend", deadline: Deadline, urgency: Urgency) -> None:
    for guard in clients_of_table(backend, deadline):
        guard.store_held(deadline, urgency)


def discard_steps(backend: "Backend", deadline: Deadline) -> None:
    for guard in clients_of_table(backend, deadline):
        if guard.holds_steps:
            guard.discard_held(deadline)


def discard_batches(backend: "Backend", deadline: Deadline, is_cleared: bool) -> None:
    """For when items have been removed.

    Batches that a ratio has counted as sampled, or that a queue has given out, go only in a clear.
    """
    for guard in clients_of_table(backend, deadline):
        is_paced = any(view.is_paced for view in guard.backend.views)
        if not guard.holds_steps and (is_cleared or not is_paced):
            guard.discard_held(deadline)


def clients_of_table(backend: "Backend", deadline: Deadline) -> Iterator[Guard]:
    """For a backend of ANY_TABLE, the clients of all the service's tables."""
    backend.find(deadline)
    for other in _usable_backends():
        is_of_table = backend.table == names.ANY_TABLE or backend.table in other.tables
        if is_of_table and backend.has_same_service(other, deadline):
            yield other.guard


def _usable_backends() -> list["Backend"]:
    return [guard.backend for guard in list(open_guards) if not guard.is_forked]


class DeadlockCheck:
    """Helps a thread that both adds and samples, and so may wait for itself.

    Under a ratio or on a queue, each side waits for the other. While such a thread waits for a
    batch, its own actors send the items that they hold. If that does not help, the log says what
    may be wrong. It is never an error, since another client may join the other side at any moment.

    Each writer and each sampler has one, from `Backend.deadlock_check`. It needs no lock.
    """

    def __init__(self, backend: "Backend", side: Side) -> None:
        # An actor sets this. `send_pending(is_flush)` sends its buffered items, without waiting.
        self.send_pending: Callable[[bool], None] | None = None
        self.thread: int | None = None  # the last that used this side of the client
        self._backend = backend
        self._side = side

    def note_use(self) -> None:
        self.thread = threading.get_ident()

    def send_own_items(self, waited_s: float) -> None:
        """For a reader that waits for inserts."""
        # A flush costs the newest item its bootstrap value, so it comes last, except on a queue,
        # where priorities mean nothing.
        is_flush = self._backend.view.is_queue or waited_s > _FLUSH_AFTER_S
        for check in self._other_side():
            if check.send_pending and check.thread == threading.get_ident():
                check.send_pending(is_flush)

    def explain(self, obstacle: ReplayError) -> ReplayError:
        """`obstacle` is why this thread waits for the other side."""
        others = self._other_side()
        if {check.thread for check in others} != {threading.get_ident()}:
            return obstacle
        return ReplayTimeout(
            f"{obstacle}. In this process only the waiting thread {others[0]._side}, so unless "
            f"another {self._backend.other_user} does, this wait can never end. Add and sample in "
            "the table's proportion, or in separate threads."
        )

    def _of_service(self) -> list["DeadlockCheck"]:
        backends = [each for each in _usable_backends() if each.service == self._backend.service]
        return [check for backend in backends for check in backend.deadlock_checks]

    def _other_side(self) -> list["DeadlockCheck"]:
        tables = set(self._backend.tables)
        return [
            check
            for check in self._of_service()
            if check._side != self._side
            and check.thread
            and not tables.isdisjoint(check._backend.tables)
        ]
