"""A writer's unsettled blocks as its callers see them: how many fit, and why they wait. No I/O."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from apex_replay._deadlines import Deadline
from apex_replay._recording.marks import Receipt
from apex_replay._sampling import pacing
from apex_replay._table_view import ShardView, TableView
from apex_replay_core.arrays import Floats
from apex_replay_core.codec.blocks import Block
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import ReplayError, ReplayTimeout, Unavailable

MAX_BLOCK_ITEMS = 8192
_MAX_ITEMS = 1 << 15
_MAX_BYTES = 64 << 20
# A fast caller leaves the writer's thread few turns at the GIL, so each turn must send much.
_MAX_UNPACED_ITEMS = 1 << 17
# Each seal stores an environment's last observations again, so it should have this many steps.
_ENV_STEPS = 32
_SEALS_IN_CAPACITY = 8
# About what a PendingBlock takes beside its bytes. A slow actor makes many small ones.
_BLOCK_OVERHEAD_BYTES = 2048


@dataclass(eq=False)
class PendingBlock:
    """A block of items that no shard has acknowledged yet, and then the outcome.

    The callers' threads set its flags, and never unset one. Its Writer sets `first_key` or
    `error`, once. So there is no lock.
    """

    schema: Schema
    block: Block
    priorities: Floats  # NaN for an item that has none
    are_priorities_final: bool = False
    shard: int | None = None  # where its episodes are, if it holds steps
    mark: Receipt | None = None  # of an actor's seal; see marks.py
    steps: int = 0  # of an actor, that are lost if this block is
    receipts: list[Receipt] = field(default_factory=list)  # a shard that has any has the block
    is_submitted: bool = False
    is_abandoned: bool = False  # its caller has stopped waiting, so it need not be sent
    skips_ratio: bool = False  # another client's call waits for it
    appended_key: int = 0  # a Local has stored it, though its queue may have no room to show it
    snapshot_at: float | None = None  # when one began that may lack it, though it is acknowledged
    first_key: int = 0
    error: BaseException | None = None

    @property
    def items(self) -> int:
        """A block of end marks has none, but counts as one, so that a flush waits for it."""
        return self.block.items or 1

    def can_share_request(self, other: "PendingBlock") -> bool:
        same_kind = self.are_priorities_final == other.are_priorities_final
        same_names = self.schema.named_id == other.schema.named_id
        have_items = bool(self.block.items and other.block.items)
        return same_kind and same_names and have_items and self.schema.id == other.schema.id

    def to_note(self) -> list[Receipt]:
        """The receipts for its insert to carry."""
        return [self.mark, *self.receipts] if self.mark else []

    def is_settled(self) -> bool:
        return bool(self.first_key or self.error)

    def release_bytes(self) -> None:
        """For a settled block, which its caller may hold on to."""
        self.block = self.block._replace(records=b"", pool=b"")


class Progress(NamedTuple):
    """What a Writer has done with its blocks so far."""

    settled_items: int = 0
    settled_bytes: int = 0
    stranded_items: int = 0  # they wait for a shard at fault, and must not hold up the others
    possible_duplicates: int = 0
    is_held: bool = False  # it waits for the table's readers
    disk_problem: str = ""


def max_items(view: TableView[Any], keeps_ratio: bool) -> int:
    """The most items that a writer holds at each stage of their way.

    Where readers set the pace it is small, so that waiting soon reaches back to the caller.
    """
    if view.is_queue:
        return min(max(view.settings.capacity // 4, 1), _MAX_ITEMS)
    if view.settings.samples_per_insert and keeps_ratio:
        return min(pacing.block_items(view.settings), _MAX_ITEMS)
    return _MAX_ITEMS


def block_items(view: TableView[Any], keeps_ratio: bool, items: int, at_least: int = 1) -> int:
    """The most items for a block, so that `items` of them spread over all the shards.

    A block is also a small part of a shard's capacity, since shards keep order only block by block.
    """
    most = min(max_items(view, keeps_ratio), MAX_BLOCK_ITEMS)
    shards = len(view.shards)
    if shards < 2 or view.is_queue:
        return most
    part = max(view.settings.capacity // shards // 16, 1)
    return min(max(-(-items // shards), at_least), part, most)


class Backlog:
    """Owns the counts of a writer's submitted and settled items. Any thread may read it.

    Callers replace `submitted`, one at a time, and the Writer replaces `progress`.
    """

    def __init__(self, view: TableView[Any]) -> None:
        self.submitted = (0, 0)  # items and bytes
        self.progress = Progress()
        self.keeps_ratio = True
        self.envs = 1  # of an actor
        self.drops = False  # it always has room, since its oldest blocks go
        self.needs_shards = False  # its blocks can be made only once the service has been found
        self.view = view

    def items(self) -> int:
        settled = self.progress.settled_items  # first, so that a race cannot give too few
        return self.submitted[0] - settled

    def is_empty(self) -> bool:
        return not self.items()

    def max_items(self) -> int:
        most = max_items(self.view, self.keeps_ratio)
        return most if self.view.is_paced else max(most, self.envs * _ENV_STEPS)

    def seal_items(self, sources: int = 0) -> int:
        """The most items that are made at once, of an actor's environments or so many `sources`.

        They are in order of environment, so they must be a small part of the table. Otherwise a
        trim would keep the last environments' items and none of the first ones'.
        """
        most = self.max_items()
        capacity = self.view.settings.capacity  # 0 until the service has been found
        if (sources or self.envs) == 1 or not capacity:
            return most
        return min(most, max(capacity // _SEALS_IN_CAPACITY, 1))

    def block_items(self, items: int, at_least: int = 1) -> int:
        return block_items(self.view, self.keeps_ratio, items, at_least)

    def has_room(self) -> bool:
        if self.drops:
            return True
        if self.needs_shards and not self.view.shards:
            return False
        progress = self.progress
        items, size_bytes = self.submitted
        items -= progress.settled_items + progress.stranded_items
        most = self.max_items()
        if self.view.shards and not self.view.is_paced:
            most = max(most, _MAX_UNPACED_ITEMS)
        return items < most and size_bytes - progress.settled_bytes < _MAX_BYTES

    def is_too_much_to_keep(self, items: int, size_bytes: int, blocks: int) -> bool:
        """For a writer that drops. Few may wait for readers, or all that those get would be old."""
        most = self.max_items()
        if not self.progress.is_held:
            most = max(most, _MAX_UNPACED_ITEMS)
        return items >= most or size_bytes + blocks * _BLOCK_OVERHEAD_BYTES >= _MAX_BYTES

    def sampled(self) -> int:
        return sum(shard.stats.sampled for shard in self.view.shards)

    def extend(self, deadline: Deadline, sampled_before: int, waits_while_paced: bool) -> int:
        """Restarts the deadline of a wait that readers will end. Returns the next `sampled_before`.

        That is any wait on a queue that has been drawn from since. With `waits_while_paced` it is
        also a wait on a queue or a ratio, while the service is up and can write its disk.
        """
        view = self.view
        sampled = self.sampled()
        is_draining = view.is_queue and sampled > sampled_before
        is_paced = view.is_paced and self._live() and not self.progress.disk_problem
        if is_draining or (waits_while_paced and is_paced):
            deadline.renew()
        return sampled

    def _live(self) -> list[ShardView]:
        """The shards that are up and can take items. A queue lives on shard 0."""
        return [shard for shard in self.view.live() if shard.index == 0 or not self.view.is_queue]

    def obstacle(self) -> ReplayError:
        view = self.view
        live = self._live()
        progress = self.progress
        unsent = f"{self.items():,} items not acknowledged"
        if self.needs_shards and not view.shards:
            unsent = "steps not sent"
        if progress.disk_problem:
            return Unavailable(f"with {unsent}, since {progress.disk_problem}")
        if live and (progress.is_held or view.is_queue):
            if view.is_queue:
                why = f"the queue is full, at {live[0].stats.size:,} items, with {unsent}"
            else:
                why = view.describe_ratio(live)
            return ReplayTimeout(f"waiting for learners to sample table {view.table!r}: {why}")
        if len(live) < max(len(view.shards), 1):
            return Unavailable(f"with {unsent}, {view.obstacle()}")
        return ReplayTimeout(f"waiting for the service to take {unsent} so far")
