"""What a client needs of a shard in its own process.

Clients and the server never import each other, so `Local` and its clients meet here.
"""

from collections.abc import Callable, Iterator, Sequence
from queue import SimpleQueue
from typing import NamedTuple, Protocol, TypeVar

from apex_replay_core.arrays import Array, Floats, Ints
from apex_replay_core.codec.blocks import Block
from apex_replay_core.codec.field_values import FieldValues
from apex_replay_core.codec.schema import Schema
from apex_replay_core.codec.selection import Selection
from apex_replay_core.filters import Where
from apex_replay_core.windows import Window
from apex_replay_proto.v1 import replay_pb2 as pb

Result = TypeVar("Result")


class StoredItems(Protocol):
    """Items where they lie in a table. They stay readable after the table has removed them."""

    def decode(self, columns: Sequence[Array]) -> None:
        """Writes the items to their rows of each field's column."""

    def only(self, selection: Selection) -> "StoredItems":
        """The same items, with only some of their fields."""


# A batch's size, its normalization, whether it is stratified and with replacement, its window, and
# its filter.
BatchSpec = tuple[int, str, bool, bool, Window | None, Where | None]
# A batch's keys; rows of its priorities, its probabilities, and those over the one whose weight is
# 1; its items; their schema; and for a Sequence, its steps' keys. A plain tuple, as making a named
# one would show in a small draw.
DirectDraw = tuple[Ints, Floats, Sequence[StoredItems], Schema, Ints | None]
# As a DirectDraw, for items that were read by key. Its second entry is just their priorities.
DirectGet = tuple[Ints, Floats, Sequence[StoredItems], Schema, Ints | None]


class PendingSource(Protocol):
    """An actor's complete items that are not stored yet. See open_tail.py in the client."""

    priorities: Floats | None  # of the pending ones: each one's own or NaN; None if none has any

    def make_pending(self, most: int) -> int | None:
        """Promises to append them next, and returns their number.

        It returns None, and promises no more than before, if they must be stored or are too many.
        """

    def fields(self, positions: Ints | slice) -> list[Array]:
        """Each field of some pending items, 0 being the oldest."""

    def store_pending(self) -> None:
        """Appends them now. Unlike the other two, it must not be called with the shard's lock."""


class RowRoom(NamedTuple):
    """A table's promise that it will take some rows next, and store them with no refusal."""

    first_key: int
    rows: int
    writable: tuple[int, ...]  # the fields that the table keeps outside its blocks
    stored_schema: Schema  # that of its blocks, in which those fields are empty


class SealedRows(NamedTuple):
    first_key: int
    block: Block  # of the room's `stored_schema`
    writable: FieldValues
    step_order: Ints | None  # if the block's runs are for its rows in this order, not in their own
    priorities: Floats  # NaN for a row that has none
    waited_s: float  # since they were inserted


class RowHolder(PendingSource, Protocol):
    """A Client's newest rows, which have keys but are not stored yet. See held_rows.py there."""

    def open(self, room: RowRoom) -> None:
        """It may take so many rows, until `seal`."""

    def seal(self) -> SealedRows | None:
        """Takes no more rows, and gives those it has, if any. A repeat gives the same."""


class InProcessShard(Protocol):
    """Any thread may call it. A call is over when it returns, and waits for no other client."""

    # Any thread may add to and remove from these two.
    # Each waiter gets a None when items or params come or go.
    waiters: set[SimpleQueue[None]]
    # By client, its close(). The shard's own close() runs these first.
    closers: dict[object, Callable[[], None]]

    # With messages. replay.proto says what each of these does.

    def describe(self, request: pb.DescribeRequest) -> pb.DescribeResponse: ...

    def sample(self, request: pb.SampleRequest) -> tuple[pb.SampleResponse, Iterator[Block]]: ...

    def update(self, request: pb.UpdateRequest) -> pb.UpdateResponse: ...

    def get(self, request: pb.GetRequest) -> tuple[pb.GetResponse, Iterator[Block]]: ...

    def scan(self, request: pb.ScanRequest) -> tuple[pb.GetResponse, Iterator[Block]]: ...

    def snapshot(self, request: pb.SnapshotRequest) -> Iterator[pb.SnapshotResponse]: ...

    def trim(self, request: pb.TrimRequest) -> pb.TrimResponse: ...

    def delete(self, request: pb.DeleteRequest | pb.ExpireRequest) -> pb.DeleteResponse: ...

    def clear(self, request: pb.ClearRequest) -> pb.ClearResponse: ...

    def publish_params(self, table: str, nest: pb.Node, data: memoryview, step: int | None) -> int:
        """Keeps a checked nest and its bytes, which nothing may change. Returns their version."""

    def fetch_params(
        self, table: str, newer_than: int
    ) -> tuple[pb.FetchParamsResponse, memoryview] | None:
        """A response with no chunk, and the shard's own bytes of the arrays."""

    # With no messages, for a training loop.

    def append(
        self,
        table: str,
        schema: Schema,
        blocks: Sequence[Block],
        priorities: Floats,
        are_final: bool,
        are_pending: bool,
        receipts: Sequence[tuple[int, int]] = (),
    ) -> int | None:
        """Registers the schema and inserts the items. A priority of NaN stands for none.

        If the first items `are_pending`, they keep the priorities that they have. Returns the first
        key; or None if a queue has no room, or if other items are pending. It raises for a refusal
        or a disk at fault, and nothing is stored then.
        """

    def hold_rows(self, table: str, schema: Schema, holder: RowHolder) -> None:
        """Opens the holder, if the table has this schema and can promise room.

        Every later call sees the holder's rows, and most calls seal and store them for that.
        """

    def store_rows(self, table: str) -> None:
        """Seals and stores the rows of the table's holder, if it has one."""

    def store_unstored(self, table: str) -> None:
        """Inserts a restored snapshot's copy of what its actors held. Call it before any read.

        `append`, `draw` and `try_set_priorities` do so themselves.
        """

    def claim(self, table: str, mark: int) -> None:
        """Drops the part of that copy which has this mark, as a loaded state has the same items."""

    def is_visible(self, table: str, last_key: int) -> bool:
        """Whether the writer of this item may go on. Only a queue past its capacity says no."""

    def settings(self, table: str) -> pb.TableSettings:
        """The table's own object, which must not be changed. `configure` replaces it."""

    def add_pending(self, table: str, source: PendingSource) -> bool:
        """Gives keys and priorities to the source's items, or else returns False.

        Only `draw_with_pending` and `try_set_priorities` see them until they are appended.
        """

    def draw_with_pending(
        self, table: str, spec: BatchSpec, source: PendingSource
    ) -> DirectDraw | None:
        """`add_pending` and `draw`. Returns None if the items have to be appended first."""

    def drop_pending(self, table: str) -> None:
        """For pending items that will never be appended."""

    def draw(self, table: str, spec: BatchSpec) -> DirectDraw | None:
        """Draws one batch. None if min_size or the ratio forbids it.

        It is not for queues, whose readers need leases.
        """

    def get_directly(
        self, table: str, keys: Ints, window: Window | None, where: Where | None, skips_gone: bool
    ) -> DirectGet | None:
        """As `get`, for any window but an Episode. If it returns None, `get` has the answer."""

    def set_priorities(self, table: str, keys: Ints, td_errors: Floats) -> None:
        """Sets the priorities of those keys that are live. It may keep the arrays."""

    def try_set_priorities(self, table: str, keys: Array, td_errors: Array) -> bool:
        """The fast path of `set_priorities`, for any arrays. False means that nothing changed."""

    def write(self, table: str, schema_id: int, keys: Ints, values: FieldValues) -> int:
        """Copies the values to the live items, and returns how many those are. -1 is skipped."""

    # For the clients' own state.

    def new_seed(self, table: str) -> int:
        """For a client's own random numbers. It comes from the table's generator."""

    def exclusively(self, function: Callable[[], Result]) -> Result:
        """Runs a function to its end, whatever signal handlers raise. Others' calls wait for it.

        The function may run on another thread, so it must not need a lock that the caller holds.
        """

    def postpone(self, function: Callable[[], None]) -> None:
        """Has a function run between two calls, at the next chance. It takes no lock."""

    def is_mid_call(self) -> bool:
        """Whether the caller is a signal handler or finalizer that has interrupted a call."""


class InProcess:
    """The base of `Local`, by which a client tells it from an address."""

    _shard: InProcessShard
