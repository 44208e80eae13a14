"""All that a shard keeps of a table: its items, its latest params and its writers' progress."""

import contextlib
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterator

import numpy as np

from apex_replay_core import limits
from apex_replay_core.errors import InvalidInput
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.storage.params import ParamsStore
from apex_replay_server.storage.records import Entry
from apex_replay_server.table.budget import Budget
from apex_replay_server.table.table import Table

# An entry of Writers: one of an OrderedDict, with its tuple and three integers.
_WRITER_BYTES = 280


class Writers:
    """How far each recent writer has got, so that a request sent again is not stored again."""

    def __init__(self) -> None:
        # By writer id, the sequence number and first key of its last stored request; oldest first.
        self._last: OrderedDict[int, tuple[int, int]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._last)

    def stored_as(self, writer_id: int, sequence: int) -> int | None:
        """The first key that this request was given, or None if it has not been stored."""
        last, first_key = self._last.get(writer_id, (-1, None))
        if sequence < last:
            raise InvalidInput(f"sequence is {sequence}, but {last} came before it")
        return first_key if sequence == last else None

    def highest(self, writer_id: int) -> int:
        """Its last sequence number, or 0 if it is unknown."""
        return self._last.get(writer_id, (0, 0))[0]

    def note(self, writer_id: int, sequence: int, first_key: int) -> None:
        if writer_id and sequence >= self._last.get(writer_id, (0, 0))[0]:
            self._last[writer_id] = (sequence, first_key)
            self._last.move_to_end(writer_id)
            if len(self._last) > limits.REMEMBERED_WRITERS:
                self._last.popitem(last=False)

    def progress(self, only: Collection[int] | None = None) -> bytes:
        """The field Writers.progress of storage.proto, for these writers or for all."""
        ids = list(self._last) if only is None else [i for i in only if i in self._last]
        rows = np.empty((len(ids), 3), np.uint64)
        rows[:, 0] = np.fromiter(ids, np.uint64, len(ids))
        for column in (0, 1):
            rows[:, column + 1] = np.fromiter((self._last[i][column] for i in ids), np.uint64)
        return rows.tobytes()


class Contents:
    """Owns a table, its writers' progress and its params. One thread at a time uses it."""

    def __init__(self, table: Table, budget: Budget) -> None:
        self.table = table
        self.writers = Writers()
        self.params = ParamsStore()
        # A snapshot's copy of the items that its actors held, until they are claimed or inserted.
        self.unstored: list[Entry] = []
        self.on_drop: list[Callable[[], object]] = []  # called when the budget pushes out items
        self.budget = budget
        budget.add(self)

    def join(self, budget: Budget) -> None:
        """Moves the table to another budget."""
        if budget is not self.budget:
            self.budget.remove(self)
            self.budget = budget
            budget.add(self)

    def discard(self) -> None:
        """Takes the table out of the budget, which would otherwise keep its memory alive."""
        self.budget.remove(self)
        self.on_drop.clear()

    @property
    def other_bytes(self) -> int:
        return self.params.held_bytes + _WRITER_BYTES * len(self.writers)

    def receipts(self, ids: Collection[int]) -> list[pb.Receipt]:
        """See RECEIPTS in replay.proto. The `unstored` items count, as they will be inserted."""
        numbers = {each: self.writers.highest(each) for each in ids}
        for entry in self.unstored:
            for receipt in entry.record.unstored.receipts:
                if receipt.id in numbers:
                    numbers[receipt.id] = max(numbers[receipt.id], receipt.number)
        return [pb.Receipt(id=each, number=number) for each, number in numbers.items() if number]

    def note_drop(self) -> None:
        for listener in self.on_drop:
            listener()

    @contextlib.contextmanager
    def receiving_params(self, size_bytes: int) -> Iterator[None]:
        """Makes room for params that arrive during the `with` block, or refuses them."""
        budget = self.budget
        params = self.params
        params.arriving_bytes += size_bytes
        # A second version will arrive while this one is held, so its room is needed too.
        extra_bytes = max(2 * size_bytes - params.held_bytes, 0)
        params.arriving_bytes += extra_bytes
        try:
            if budget.is_passed(self):
                if budget.other_bytes > budget.size_bytes / 2:
                    raise InvalidInput(
                        f"the params take {size_bytes:,} B, and a shard holds two versions. "
                        f"That leaves too little of its {budget.size_bytes:,} B for the items; "
                        "publish smaller params, or give the service more memory."
                    )
                budget.make_room({})
            yield
        finally:
            params.arriving_bytes -= size_bytes + extra_bytes
