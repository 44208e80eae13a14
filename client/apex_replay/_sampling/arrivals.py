"""What a shard has listed of its arrivals, and how fresh_first shares rows among shards. No I/O."""

import bisect
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from apex_replay._sampling.place import MARK_LENGTH, Mark
from apex_replay_core.arrays import Ints, from_bytes
from apex_replay_proto.v1 import replay_pb2 as pb


class Listing(NamedTuple):
    """A shard's arrivals after one mark, in order."""

    kind: Hashable  # the window and the filter that it is for
    after: Mark  # empty if the request had none
    marks: list[Mark]
    born_us: Ints  # it never falls
    searched_to: Mark
    now_us: int

    @classmethod
    def of(cls, kind: Hashable, after: Mark, arrived: pb.Arrived) -> "Listing":
        born_us = from_bytes("born_us", arrived.born_us, np.int64)
        marks = from_bytes("marks", arrived.marks, np.int64, MARK_LENGTH * len(born_us))
        as_tuples = list(map(tuple, marks.reshape(-1, MARK_LENGTH).tolist()))
        rising = np.maximum.accumulate(born_us)  # a clock may have been set back
        return cls(kind, after, as_tuples, rising, tuple(arrived.searched_to), arrived.now_us)

    def waiting(self, kind: Hashable, mark: Mark) -> Ints | None:
        """When each item after this mark arrived; or None, if this listing does not say."""
        if kind != self.kind or mark < (self.after or self.searched_to):
            return None
        if mark != self.after and mark > self.searched_to:
            return None
        return self.born_us[bisect.bisect(self.marks, mark) :]

    def mark_after(self, served: int) -> Mark:
        """Where to go on from, once so many of the items have been served."""
        if served == len(self.marks):
            return self.searched_to
        return self.marks[served - 1] if served else self.after

    def time_after(self, served: int, before_us: int) -> int:
        """Likewise, as a time. No item that has been served is later."""
        return max(before_us, self.born_us.item(served - 1)) if served else before_us


def share_out(waiting: Sequence[Ints], sizes: Ints) -> Ints:
    """(batches, shards): how many of each shard's waiting items fill batches of these sizes.

    `waiting` has their times of arrival. The earliest go first.
    """
    owners = np.arange(len(waiting)).repeat([len(own) for own in waiting])
    owners = owners[np.concatenate(waiting).argsort(kind="stable")]
    in_batches = np.split(owners, sizes.cumsum())[:-1]
    return np.array([np.bincount(own, minlength=len(waiting)) for own in in_batches])
