"""A writer's unsettled items as its callers see them: how many fit, and why they wait. No I/O."""

from typing import Any, NamedTuple

from apex_replay._deadlines import Deadline
from apex_replay._recording.pending_block import MAX_BLOCK_ITEMS
from apex_replay._remote import pacing
from apex_replay._remote.table_view import TableView
from apex_replay_core.errors import ReplayError, ReplayTimeout, Unavailable

_MAX_ITEMS = 1 << 15
_MAX_BYTES = 64 << 20
# A fast caller leaves the writer's thread few turns at the GIL, so each turn must send much.
_MAX_UNPACED_ITEMS = 1 << 17
# Each seal stores an environment's last observations again, so it should have this many steps.
_ENV_STEPS = 32
_SEALS_IN_CAPACITY = 8


class Progress(NamedTuple):
    """What a Delivery reports of itself."""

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
    most, shards = min(max_items(view, keeps_ratio), MAX_BLOCK_ITEMS), len(view.shards)
    if shards < 2:
        return most
    part = max(view.settings.capacity // shards // 16, 1)
    return min(max(-(-items // shards), at_least), part, most)


class Backlog:
    """Owns the counts of a writer's submitted and settled items. Any thread may read it.

    Callers replace `submitted`, one at a time, and the writer's thread replaces `progress`.
    """

    def __init__(self, view: TableView[Any]) -> None:
        self.submitted = (0, 0)  # items and bytes
        self.progress = Progress()
        self.keeps_ratio = True
        self.envs = 1  # of an actor
        self.needs_shards = False  # its blocks can be made only once the service has been found
        self._view = view

    def items(self) -> int:
        settled = self.progress.settled_items  # first, so that a race cannot give too few
        return self.submitted[0] - settled

    def is_empty(self) -> bool:
        return not self.items()

    def max_items(self) -> int:
        most = max_items(self._view, self.keeps_ratio)
        return most if self._view.is_paced else max(most, self.envs * _ENV_STEPS)

    def seal_items(self, sources: int = 0) -> int:
        """The most items that are made at once, of an actor's environments or so many `sources`.

        They are in order of environment, so they must be a small part of the table. Otherwise a
        trim would keep the last environments' items and none of the first ones'.
        """
        most, capacity = self.max_items(), self._view.settings.capacity
        if (
            sources or self.envs
        ) == 1 or not capacity:  # which is 0 until the service has been found
            return most
        return min(most, max(capacity // _SEALS_IN_CAPACITY, 1))

    def block_items(self, items: int, at_least: int = 1) -> int:
        return block_items(self._view, self.keeps_ratio, items, at_least)

    def has_room(self) -> bool:
        if self.needs_shards and not self._view.shards:
            return False
        progress = self.progress
        items, size_bytes = self.submitted
        items -= progress.settled_items + progress.stranded_items
        is_unpaced = bool(self._view.shards) and not self._view.is_paced
        most = max(self.max_items(), _MAX_UNPACED_ITEMS * is_unpaced)
        return items < most and size_bytes - progress.settled_bytes < _MAX_BYTES

    def sampled(self) -> int:
        return sum(shard.stats.sampled for shard in self._view.shards)

    def extend(self, deadline: Deadline, sampled_before: int, waits_while_paced: bool) -> int:
        """Restarts the deadline of a wait that readers will end. Returns the next `sampled_before`.

        That is any wait on a queue that has been drawn from since. With `waits_while_paced` it is
        also a wait on a queue or a ratio, while the service is up and can write its disk.
        """
        view, sampled = self._view, self.sampled()
        is_draining = view.is_queue and sampled > sampled_before
        is_paced = view.is_paced and view.live() and not self.progress.disk_problem
        if is_draining or (waits_while_paced and is_paced):
            deadline.renew()
        return sampled

    def obstacle(self) -> ReplayError:
        view, live, progress = self._view, self._view.live(), self.progress
        unsent = f"{self.items():,} items not acknowledged"
        if self.needs_shards and not view.shards:
            unsent = "steps not sent"
        if progress.disk_problem:
            return Unavailable(f"with {unsent}, since {progress.disk_problem}")
        if live and (progress.is_held or view.is_queue):
            why = f"the queue is full, at {live[0].stats.size:,} items, with {unsent}"
            why = why if view.is_queue else view.describe_ratio(live)
            return ReplayTimeout(f"waiting for learners to sample table {view.table!r}: {why}")
        if len(live) < max(len(view.shards), 1):
            return Unavailable(f"with {unsent}, {view.obstacle()}")
        return ReplayTimeout(f"waiting for the service to take {unsent} so far")
