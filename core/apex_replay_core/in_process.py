"""What a client needs of a shard in its own process, beside the Transport.

Clients and the server never import each other, so `Local` and its clients meet here.
"""

from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Protocol, TypeVar

from apex_replay_core.arrays import Array, Floats, Ints
from apex_replay_core.codec.schema import Schema
from apex_replay_core.transport import Transport
from apex_replay_core.windows import Window

Result = TypeVar("Result")


class StoredItems(Protocol):
    """Items where they lie in a table. They stay readable after the table has removed them."""

    def decode(self, columns: Sequence[Array]) -> None:
        """Writes the items to their rows of each field's column."""


# A batch's size, its normalization, whether it is stratified and with replacement, and its window.
BatchSpec = tuple[int, str, bool, bool, Window | None]
# A batch's keys; rows of its priorities, its probabilities, and those over the one whose weight is
# 1; its items; their schema; and for a Sequence, its steps' keys. A plain tuple, as making a named
# one would show in a small draw.
DirectDraw = tuple[Ints, Floats, Sequence[StoredItems], Schema, Ints | None]


class InProcessTransport(Transport, Protocol):
    """Every call is over when it returns, having run in the caller's thread. None waits."""

    # Any thread may add to and remove from these two.
    waiters: set[SimpleQueue[None]]  # each gets a None when items or params come or go
    closers: dict[
        object, Callable[[], None]
    ]  # by client: its close(), which the shard's runs first

    def draw(self, table: str, spec: BatchSpec) -> DirectDraw | None:
        """`sample`, for one batch and with no messages. None if min_size or the ratio forbids it.

        It is not for queues, whose readers need leases.
        """

    def set_priorities(self, table: str, keys: Ints, td_errors: Floats) -> None:
        """`update`, with no messages. It may keep the arrays."""

    def try_set_priorities(self, table: str, keys: Array, td_errors: Array) -> bool:
        """The fast path of that, for any arrays. If it returns False, it has changed nothing."""

    def new_seed(self) -> int | None:
        """For a client's own random numbers: the next from the shard's seed, if it has one."""

    def exclusively(self, function: Callable[[], Result]) -> Result:
        """Runs a function, while other threads' calls and all signal handlers wait for it."""

    def postpone(self, function: Callable[[], None]) -> None:
        """Has a function run between two calls, at the next chance. It takes no lock."""

    def is_mid_call(self) -> bool:
        """Whether the caller is a signal handler or finalizer that has interrupted a call."""


class InProcess:
    """The base of `Local`, by which a client tells it from an address."""

    _transport: InProcessTransport
