"""A table as a queue: each item is drawn once, oldest first, and inserts wait at the capacity.

An insert that finds any room is stored whole. Its items beyond the capacity stay out of sight, and
it is not acknowledged, until draws have made room for them. So no size of block or batch can leave
both sides waiting.

A reader's items are remembered until it has used them, so that it can give back those that it
fetched ahead or never received.
"""

from collections import OrderedDict
from dataclasses import dataclass, field

import numpy as np

from apex_replay_proto import limits
from apex_replay_proto.arrays import from_bytes
from apex_replay_proto.errors import InvalidInput
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_proto.v1.storage_pb2 import Loans
from apex_replay_server.memory.items import Found, Wanted
from apex_replay_server.memory.table import INDEX_BYTES, Table

_REMEMBERED_READERS = 256


@dataclass
class _Loan:
    """The items that a reader has not used yet. The first is its item number `start`."""

    start: int
    parts: list[Found] = field(default_factory=list)


class Queue(Table):
    def _slots(self) -> int:
        return self.capacity + limits.REQUEST_ITEMS

    def _start(self, first_key: int) -> None:
        super()._start(first_key)
        self._returned: list[Found] = []  # older than all that is stored, and in order
        self._needed = 0  # items, by the last draw
        self._loans: OrderedDict[int, _Loan] = OrderedDict()

    def stats(self) -> pb.Stats:
        stats = super().stats()
        hidden = max(len(self._store) - self.capacity, 0)
        stats.size += _size(self._returned) - hidden
        stats.inserted -= hidden
        stats.next_key = self._numbering.key(stats.inserted)
        stats.mass, stats.min_mass, stats.trimmed = stats.size, min(stats.size, 1), 0
        return stats

    def has_room_after(self, key: int | None) -> bool:
        store = self._store
        if key is not None:
            return key < self._numbering.key(store.first + self.capacity)
        is_heavy = store.size_bytes + INDEX_BYTES * len(store) > self.max_bytes
        # A batch must be able to fill, whatever it weighs.
        return len(store) < self.capacity and (not is_heavy or len(store) < self._needed)

    def check_wanted(self, wanted: Wanted) -> None:
        if wanted.counts.sum() > self.capacity:
            raise InvalidInput(
                f"batch_size is {wanted.counts.sum()}, but the queue holds only {self.capacity} "
                "items, so the batch could never be filled"
            )
        if wanted.reader and wanted.reader.used > wanted.reader.kept:
            raise InvalidInput("reader.used is above reader.kept")

    def draw(self, wanted: Wanted, now_s: float) -> list[Found] | None:
        loan = self._settle(wanted.reader) if wanted.reader else _Loan(0)
        count, store = int(wanted.counts.sum()), self._store
        if not count:
            return []
        self._needed = max(count, self.settings.min_size)
        if _size(self._returned) + len(store) < self._needed:
            return None
        parts, self._returned = _split(self._returned, count)
        if missing := count - _size(parts):
            numbers = np.arange(store.first, store.first + missing)
            parts.append(self._found(numbers, store.slots_of(numbers)))
            self._drop_before(store.first + missing)
        loan.parts += parts
        return [self._count(part, now_s) for part in parts]

    def scan(self, from_key: int, max_items: int) -> Found:
        for part in self._returned:
            if part.keys[-1] >= from_key:
                start = int(part.keys.searchsorted(from_key))
                return part.rows(slice(start, start + max_items))
        return super().scan(from_key, max_items)

    def trim(self) -> int:
        return 0

    def lent(self) -> list[Found]:
        """The items that have been drawn, and that are back or may come back."""
        return self._returned + [part for loan in self._loans.values() for part in loan.parts]

    def loans(self) -> Loans:
        return Loans(
            returned=_size(self._returned),
            returned_spans=_spans(self._returned),
            loans=[
                Loans.Loan(reader_id=reader_id, start=loan.start, spans=_spans(loan.parts))
                for reader_id, loan in self._loans.items()
                if loan.parts
            ],
        )

    def restore_loans(self, loans: Loans, lent: Found) -> None:
        """`lent` has, in order of key, at least the items that `loans` names."""

        def parts(data: bytes) -> list[Found]:
            spans = from_bytes("spans", data, np.int64).reshape(-1, 2)
            starts = lent.keys.searchsorted(spans[:, 0])
            stops = lent.keys.searchsorted(spans[:, 1], "right")
            return [lent.rows(slice(a, b)) for a, b in zip(starts, stops, strict=True) if a < b]

        self._returned = parts(loans.returned_spans)
        for loan in loans.loans:
            self._loans[loan.reader_id] = _Loan(loan.start, parts(loan.spans))

    def _keep_within_bytes(self) -> None:
        """A queue waits instead."""

    def _settle(self, reader: pb.Reader) -> _Loan:
        """Forgets what the reader has used, and takes back what it does not keep."""
        loan = self._loans.pop(reader.id, _Loan(reader.kept))
        kept, back = _split(loan.parts, max(reader.kept - loan.start, 0))
        loan = _Loan(reader.kept, _split(kept, max(reader.used - loan.start, 0))[1])
        loan.start -= _size(loan.parts)
        self._sampled = max(self._sampled - _size(back), 0)
        self._returned = sorted(self._returned + back, key=lambda part: int(part.keys[0]))
        self._loans[reader.id] = loan
        if len(self._loans) > _REMEMBERED_READERS:
            self._loans.popitem(last=False)
        return loan


def _size(parts: list[Found]) -> int:
    return sum(len(part.keys) for part in parts)


def _spans(parts: list[Found]) -> bytes:
    return np.array([(part.keys[0], part.keys[-1]) for part in parts], np.int64).tobytes()


def _split(parts: list[Found], count: int) -> tuple[list[Found], list[Found]]:
    """The first `count` items, and the rest."""
    front, rest = [], []
    for part in parts:
        if count > 0:
            front.append(part.rows(slice(count)))
        if count < len(part.keys):
            rest.append(part.rows(slice(max(count, 0), None)))
        count -= len(part.keys)
    return front, rest
