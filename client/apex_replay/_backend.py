"""The seam between the public classes and a table's shards.

A client picks its backend once, in `_base_client.connect`: `_local.backend.LocalBackend` for a
Local, or `_remote.backend.RemoteBackend` for a service. Code above the seam checks arguments,
splits keys by shard and decodes items, and never asks which backend it has. A backend carries
requests, which replay.proto describes, and deals with shards that are down.
"""

import abc
from collections.abc import Callable, Collection, Generator, Hashable, Iterator, Mapping, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np

from apex_replay._deadlines import Deadline
from apex_replay._guard import Guard, Holder
from apex_replay._other_clients import DeadlockCheck, Side
from apex_replay._params import ParamsChannel
from apex_replay._recording.step_sender import StepSender
from apex_replay._recording.writer import Writer
from apex_replay._sampling.place import Marks
from apex_replay._sampling.reader import Reader, Spec
from apex_replay._sampling.rounds import Drawn
from apex_replay._sampling.updates import Updates
from apex_replay._sampling.writes import Write
from apex_replay._table_view import ShardView, TableView
from apex_replay._values.mix import Mix
from apex_replay_core.arrays import Ints
from apex_replay_core.codec.blocks import Block
from apex_replay_core.codec.schema import Schema
from apex_replay_core.filters import Where
from apex_replay_core.health.history import ShardPoll
from apex_replay_core.in_process import DirectGet, RowHolder
from apex_replay_core.windows import Window
from apex_replay_proto.v1 import replay_pb2 as pb

Result = TypeVar("Result")
ALL_SHARDS = slice(None)
Removal = pb.DeleteRequest | pb.ExpireRequest
# Decodes the answer to a get or a scan.
Decode = Callable[[pb.GetResponse, Iterator[Block]], Result]
# A shard's index, its request, and what takes its answer.
GetCall = tuple[int, pb.GetRequest, Decode[None]]


class BatchSource(Holder, Protocol):
    """Draws a Client's batches, each in the thread that asks for it."""

    def draw(self, spec: Spec, deadline: Deadline) -> Drawn: ...


class Feed(Holder, Protocol):
    """Gives a Learner its batches and takes its updates, in the background if that pays."""

    reader: Reader

    @property
    def dropped_updates(self) -> int: ...

    def take(self, spec: Spec, waits_while_paced: bool) -> Drawn:
        """The next batch. With `waits_while_paced`, the timeout counts only a service's silence."""

    def take_several(self, specs: Sequence[Spec]) -> list[Drawn]:
        """The rows of a batch for each Spec; a Drawn may have those of several. All, or none."""

    def refill(self) -> None:
        """Starts to draw ahead. Call it last, since its threads then take the GIL at once."""

    def try_update(self, keys: Any, td_errors: Any) -> bool:
        """Takes unchecked arguments, if it can do so quickly. If not, it has changed nothing."""

    def update(self, updates: Updates, table: int) -> None:
        """`table` is an index into the backend's `tables`."""

    def write(self, writes: Mapping[int, Write], deadline: Deadline) -> None:
        """By the index of their table. Once it returns, the user may change the arrays."""

    def flush(self, deadline: Deadline) -> None:
        """Waits until every update and write is applied, and a queue has heard what was used."""

    def generator(self) -> np.random.Generator | None:
        """The one that splits batches among shards and tables. None if it has not needed one."""

    def resume(self, generator: np.random.Generator | None, marks: Marks | None) -> None:
        """Goes on with a saved `generator()`, and under fresh_first from these marks."""


class Backend(abc.ABC):
    """A client's connection to its table, or to the tables of a mix. Any thread may use it.

    Shards are named by their index. Unless it says otherwise, a method is for the first table,
    waits for shards that are down, and leaves their latest stats in `view`.
    """

    views: list[TableView[Any]]  # one for each table
    params: ParamsChannel
    service: Hashable  # equal for clients that were given the same address or Local
    address: str  # for people to read
    other_user: str  # what else can use the table: "process" or "thread"
    fork_advice: str  # the error for a forked child that cannot use this backend

    def __init__(self, guard: Guard, table: str | Mix) -> None:
        guard.backend = self
        self.guard = guard
        self.mix = table if isinstance(table, Mix) else None
        self.tables = table.tables if isinstance(table, Mix) else (table,)
        self.table = self.tables[0]
        self.deadlock_checks: list[DeadlockCheck] = []

    @property
    def view(self) -> TableView[ShardView]:
        return self.views[0]

    # A client's parts

    @abc.abstractmethod
    def new_writer(self, sender: StepSender | None) -> Writer:
        """For an actor's sender, or with None for a Client's inserts."""

    @abc.abstractmethod
    def new_batch_source(self) -> BatchSource: ...

    @abc.abstractmethod
    def new_feed(self, spec: Spec, prefetch: int | None, shared_memory: bool) -> Feed:
        """`spec` is the Learner's usual kind of batch. The rest are its arguments."""

    def new_reader(self) -> Reader:
        mix = self.mix
        shares = mix.shares if mix else None
        reader = Reader(self.views, self.guard.warn, is_mix=mix is not None, shares=shares)
        self.guard.on_fork.append(reader.reseed)
        return reader

    def hold_rows(self, schema: Schema, holder: RowHolder) -> None:  # noqa: B027
        """Opens the holder, if every reader of the table would see its rows. No service would."""

    def store_rows(self) -> None:  # noqa: B027
        """Has the table store the rows of its open holder."""

    def deadlock_check(self, side: Side) -> DeadlockCheck:
        check = DeadlockCheck(self, side)
        self.deadlock_checks.append(check)
        return check

    # Descriptions

    @abc.abstractmethod
    def find(self, deadline: Deadline) -> None:
        """Waits until `view` has its shards, though some may be down."""

    @abc.abstractmethod
    def describe_live(self, deadline: Deadline) -> Collection[ShardView]:
        """Refreshes `view` from the shards that are up, once any is. Returns those shards."""

    @abc.abstractmethod
    def describe_table(self, table: int, deadline: Deadline) -> None:
        """As `describe_live`, for any of `views`. It has no actor store its items."""

    @abc.abstractmethod
    def describe_reachable(self, deadline: Deadline) -> Collection[ShardView]:
        """As `describe_live`, and it also works while a shard has never been reached."""

    @abc.abstractmethod
    def describe_all(self, deadline: Deadline) -> None:
        """Refreshes `view` from every shard."""

    @abc.abstractmethod
    def first_schema(self, deadline: Deadline) -> Schema | None:
        """The table's schema. It is None if there is none, or the service has not said in time."""

    @abc.abstractmethod
    def ask_each(
        self, request: pb.DescribeRequest, deadline: Deadline, shards: slice = ALL_SHARDS
    ) -> list[pb.DescribeResponse]:
        """For a request with more than a table's name, or for another table. Answers by index."""

    @abc.abstractmethod
    def observe(self) -> list[ShardPoll]:
        """Each shard's metrics, or why it gave none. It waits for no shard that is down."""

    # The table's other operations

    @abc.abstractmethod
    def read(
        self,
        shard: int,
        request: pb.GetRequest | pb.ScanRequest,
        decode: Decode[Result],
        deadline: Deadline,
    ) -> Result:
        """`decode` runs again if the shard fails in the middle of its answer."""

    def get_each(self, asked: Sequence[GetCall], deadline: Deadline) -> None:
        """As `read` for each, in order. A service's shards work on them side by side."""
        for shard, request, decode in asked:
            self.read(shard, request, decode, deadline)

    def get_directly(
        self, keys: Ints, window: Window | None, where: Where | None, skips_gone: bool
    ) -> DirectGet | None:
        """Finds items with no message, if it can. If not, `get_each` has the answer."""
        return None

    @abc.abstractmethod
    def update(self, requests: Mapping[int, pb.UpdateRequest], deadline: Deadline) -> int:
        """Returns how many distinct keys were live."""

    def try_update(self, keys: Any, td_errors: Any) -> bool:
        """Takes unchecked arguments, if all keys are live and that is quick. Else does nothing."""
        return False

    @abc.abstractmethod
    def write(self, write: Write, table: int, deadline: Deadline) -> int:
        """Returns how many distinct keys were live. `table` is an index into `tables`."""

    @abc.abstractmethod
    def delete(self, requests: Mapping[int, Removal], deadline: Deadline) -> int:
        """Returns how many items were deleted. It starts only once all of these shards are up."""

    @abc.abstractmethod
    def trim(self, request: pb.TrimRequest, deadline: Deadline) -> int:
        """On every shard. Returns how many items were removed."""

    @abc.abstractmethod
    def clear(self, request: pb.ClearRequest, deadline: Deadline) -> None:
        """On every shard."""

    @abc.abstractmethod
    def snapshot(
        self, shard: int, request: pb.SnapshotRequest
    ) -> Generator[pb.SnapshotResponse, None, None]:
        """It raises if the shard is down."""

    # For the guard, and for the end of the program

    @abc.abstractmethod
    def has_connected(self) -> bool:
        """If it has not, a forked child may use it."""

    @abc.abstractmethod
    def has_same_service(self, other: "Backend", deadline: Deadline) -> bool: ...

    @abc.abstractmethod
    def note_stop_of(self, ports: Collection[int]) -> bool:
        """This process stops the shards on these ports. Returns whether this client uses any."""

    @abc.abstractmethod
    def has_service_stopped(self) -> bool:
        """Whether this process has stopped the service, and no other has answered since."""

    @abc.abstractmethod
    def may_outlast_process(self) -> bool:
        """Whether items that are stored now may still exist after this process."""

    @abc.abstractmethod
    def postpone_if_mid_call(self, close: Callable[[], None]) -> bool:
        """If the caller has interrupted a call that must end first, runs `close` after that."""

    @abc.abstractmethod
    def close_dropped(self) -> None:
        """Has the guard close later. A finalizer calls this, so it must not wait or take a lock."""

    def close(self) -> None:
        """Only the guard calls this, once it is closed."""
        self.deadlock_checks = []  # which refer to the client's parts
