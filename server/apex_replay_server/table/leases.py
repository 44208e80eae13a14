"""The items that have left a queue and may come back.

A reader holds a lease on the items that it has drawn until it says that it has used them. So it can
return those that it fetched ahead or never received, and they are then drawn first.

A reader that fetches ahead gives its lease a length, and the lease lapses if the reader is silent
for that long. Any other lease lasts, since its reader may have used the items and not said so yet.
Items that stay leased for long are copied out of the block store, whose segments they would keep
alive.
"""

from collections import OrderedDict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from apex_replay_core.arrays import Ints, from_bytes
from apex_replay_core.keys import STEP
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_proto.v1.storage_pb2 import LeaseRecord
from apex_replay_server.table.items import Found

_REMEMBERED_READERS = 256
_LONGEST_LEASE_S = 600


@dataclass
class _Lease:
    """The items that a reader has not used yet. It had drawn `start` items before them."""

    start: int
    parts: list[Found] = field(default_factory=list)
    length_s: int = 0  # 0 for one that never lapses
    silent_s: float = 0.0
    lapsed_keys: Ints | None = None  # of the items that it had when it lapsed

    def will_lapse(self) -> bool:
        return bool(self.length_s and self.parts)


class LeaseSnapshot(NamedTuple):
    """The leases at one version: the stored format's record of who has what, and the items."""

    version: int
    record: LeaseRecord
    parts: list[Found]


class Leases:
    """Owns the leased and the returned items. It has no lock."""

    def __init__(self) -> None:
        self.version = 0  # rises at every change, so it is 0 if there has never been a lease
        self.returned: list[Found] = []  # in order, and older than every item in the index
        self._leases: OrderedDict[int, _Lease] = OrderedDict()  # by reader, longest silent first
        self._copied_before = 0  # a segment number

    @property
    def returned_count(self) -> int:
        return _size(self.returned)

    def settle(self, reader: pb.Reader) -> int:
        """Forgets the items that the reader has used, and takes back those that it does not keep.

        Returns by how many the returned items have grown.
        """
        old = self._leases.pop(reader.id, _Lease(reader.kept))
        kept, back = _split(old.parts, max(reader.kept - old.start, 0))
        unused = _split(kept, max(reader.used - old.start, 0))[1]
        length_s = min(reader.lease_s, _LONGEST_LEASE_S)
        self._leases[reader.id] = new = _Lease(reader.kept - _size(unused), unused, length_s)
        self._return(back)
        if old.parts and (new.start, _size(new.parts)) != (old.start, _size(old.parts)):
            self.version += 1
        if len(self._leases) > _REMEMBERED_READERS:
            self._forget_one(besides=reader.id)
        if old.lapsed_keys is None:
            return _size(back)
        # The reader was only cut off. What it used meanwhile must not be drawn again.
        return -self.delete_returned(old.lapsed_keys[: max(reader.used - old.start, 0)])

    def lapse(self, elapsed_s: float) -> int:
        """Lets time pass, and takes back the items of leases that lapse. Returns how many."""
        count = 0
        for lease in filter(_Lease.will_lapse, self._leases.values()):
            lease.silent_s += elapsed_s
            if lease.silent_s >= lease.length_s:
                lease.lapsed_keys = np.concatenate([part.keys for part in lease.parts])
                count += len(lease.lapsed_keys)
                self._return(lease.parts)
                lease.parts = []
                self.version += 1
        return count

    def take_returned(self, count: int) -> list[Found]:
        """Removes and gives the `count` oldest returned items."""
        parts, self.returned = _split(self.returned, count)
        if parts:
            self.version += 1
        return parts

    def delete_returned(self, item_keys: Ints) -> int:
        """Returns how many of these were among the returned items."""
        before = self.returned_count
        kept = (part.rows(np.flatnonzero(~np.isin(part.keys, item_keys))) for part in self.returned)
        self.returned = [part for part in kept if len(part.keys)]
        if self.returned_count < before:
            self.version += 1
        return before - self.returned_count

    def replace_returned(self, position: int, part: Found) -> None:
        """`part` has the same items as returned[position], with other values."""
        self.returned[position] = part
        self.version += 1

    def grant(self, reader_id: int, parts: list[Found]) -> None:
        """Adds to the lease of a reader that has just been settled."""
        self._leases[reader_id].parts += parts
        self.version += 1

    def clear(self) -> None:
        if self.version:
            self.version += 1
        self.returned = []
        self._leases = OrderedDict()
        self._copied_before = 0

    def copy_out(self, before_segment: int) -> None:
        """Gives memory of their own to the items that keep an earlier segment than this alive."""
        if before_segment <= self._copied_before:
            return
        self._copied_before = before_segment
        for parts in self._lists():
            for at, part in enumerate(parts):
                segment = part.items.segments_freed
                if segment is not None and segment < before_segment:
                    parts[at] = _copied(part)
                    self.version += 1  # so that no snapshot keeps the segment either

    def copied_bytes(self) -> int:
        """The memory that items take outside the block store."""
        located = (part.items for parts in self._lists() for part in parts)
        copies = {id(each.segments): each for each in located if each.segments_freed is None}
        return sum(len(segment) for each in copies.values() for segment in each.segments)

    def snapshot(self) -> LeaseSnapshot:
        record = LeaseRecord(returned=self.returned_count, returned_spans=_spans(self.returned))
        for reader_id, lease in self._leases.items():
            if lease.parts:
                record.leases.add(
                    reader_id=reader_id,
                    start=lease.start,
                    spans=_spans(lease.parts),
                    lease_s=lease.length_s,
                )
        return LeaseSnapshot(self.version, record, [p for parts in self._lists() for p in parts])

    def restore(self, record: LeaseRecord, items: Found | None) -> None:
        """`items` are in order of key. Any that the record names but they lack are skipped."""

        def parts(data: bytes) -> list[Found]:
            if items is None:
                return []
            spans = from_bytes("spans", data, np.int64).reshape(-1, 2)
            starts = items.keys.searchsorted(spans[:, 0])
            stops = items.keys.searchsorted(spans[:, 1], "right")
            rows = np.concatenate([starts[:0], *map(np.arange, starts, stops)])
            rising = np.split(rows, np.flatnonzero(np.diff(rows) < 0) + 1)
            return [_copied(items.rows(own)) for own in rising if len(own)]

        self.returned = parts(record.returned_spans)
        for lease in record.leases:
            self._leases[lease.reader_id] = _Lease(lease.start, parts(lease.spans), lease.lease_s)
        self.version += 1

    def _return(self, parts: list[Found]) -> None:
        if parts:
            self.returned = sorted(self.returned + parts, key=lambda part: int(part.keys[0]))

    def _forget_one(self, besides: int) -> None:
        """Forgets the reader that has been silent longest, of those whose lease will not lapse."""
        for reader_id, lease in self._leases.items():
            if reader_id != besides and not lease.will_lapse():
                del self._leases[reader_id]
                if lease.parts:
                    self.version += 1
                return

    def _lists(self) -> list[list[Found]]:
        return [self.returned, *(lease.parts for lease in self._leases.values())]


def _copied(part: Found) -> Found:
    return Found(part.keys.copy(), part.priorities.copy(), part.masses.copy(), part.items.copied())


def _size(parts: list[Found]) -> int:
    return sum(len(part.keys) for part in parts)


def _spans(parts: list[Found]) -> bytes:
    """A span has no gap in its keys, or a restore would fill that with deleted items."""
    spans = []
    for part in parts:
        (gaps,) = (np.diff(part.keys) != STEP).nonzero()
        spans.append(part.keys[np.stack([np.append(0, gaps + 1), np.append(gaps, -1)], axis=1)])
    return b"".join(span.tobytes() for span in spans)


def _split(parts: list[Found], count: int) -> tuple[list[Found], list[Found]]:
    """The first `count` items, and the rest."""
    front = []
    rest = []
    for part in parts:
        if count >= len(part.keys):
            front.append(part)
        elif count <= 0:
            rest.append(part)
        else:
            front.append(part.rows(slice(count)))
            rest.append(part.rows(slice(count, None)))
        count -= len(part.keys)
    return front, rest
