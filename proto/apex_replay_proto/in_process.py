"""What a client needs of a shard in its own process, beside the Transport.

Clients and the server never import each other, so `Local` and its clients meet here.
"""

from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import NamedTuple, Protocol, TypeVar

from apex_replay_proto.arrays import Array, Bools, Floats, Ints
from apex_replay_proto.codec.schema import Schema
from apex_replay_proto.transport import Transport

Result = TypeVar("Result")


class StoredItems(Protocol):
    """Items where they lie in a table. They stay readable after the table has removed them."""

    def decode(self, columns: Sequence[Array]) -> None:
        """Writes item i to row i of each field's column."""


class DirectDraw(NamedTuple):
    """One batch, with the table's totals as they were at the draw."""

    keys: Ints
    priorities: Floats
    masses: Floats
    items: StoredItems
    schema: Schema
    size: int
    mass: float
    min_mass: float


class InProcessTransport(Transport, Protocol):
    """Every call is over when it returns, having run in the caller's thread. None waits."""

    # Any thread may add to and remove from these two.
    waiters: set[SimpleQueue[None]]  # each gets a None when items or params come or go
    closers: dict[object, Callable[[], None]]  # by client; they run before the shard closes

    def draw(
        self, table: str, batch_size: int, stratified: bool, replace: bool
    ) -> DirectDraw | None:
        """`sample`, for one batch and with no messages. None if min_size or the ratio forbids it.

        It is not for queues, whose readers need leases.
        """

    def set_priorities(self, table: str, keys: Ints, td_errors: Floats) -> Bools:
        """`update`, with no messages. Returns which of the keys were live."""

    def exclusively(self, function: Callable[[], Result]) -> Result:
        """Runs a function, while other threads' calls and all signal handlers wait for it."""

    def postpone(self, function: Callable[[], None]) -> None:
        """Has a function run between two calls, at the next chance. It takes no lock."""

    def is_mid_call(self) -> bool:
        """Whether the caller is a signal handler that has interrupted one of these calls."""


class InProcess:
    """The base of `Local`, by which a client tells it from an address."""

    _transport: InProcessTransport
