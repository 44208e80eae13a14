"""Priority updates: checked, cut to fit requests, and sorted by shard. No I/O."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from apex_replay._values.convert import finite_column, key_column
from apex_replay_core import keys, limits
from apex_replay_core.arrays import Floats, Ints
from apex_replay_proto.v1 import replay_pb2 as pb

Shard = TypeVar("Shard")


class Updates(NamedTuple):
    keys: Ints
    td_errors: Floats

    @classmethod
    def checked(cls, item_keys: Any, td_errors: Any, shards: int) -> "Updates":
        """Copies of the arguments. `shards` is TableView.most_shards, or 0 if that is unknown."""
        given = key_column(item_keys)
        keys.check(given, range(shards or limits.SHARDS))
        return cls(given, finite_column("td_errors", td_errors, len(given)))

    @classmethod
    def joined(cls, parts: list["Updates"]) -> "Updates":
        if len(parts) == 1:
            return parts[0]
        return cls(*(np.concatenate(columns) for columns in zip(*parts, strict=True)))

    def rows(self, rows: Any) -> "Updates":
        return Updates(self.keys[rows], self.td_errors[rows])

    def in_requests(self) -> list["Updates"]:
        """Parts that each fit one request. No key is in two of them."""
        if len(self.keys) <= limits.REQUEST_ITEMS:
            return [self]
        last = len(self.keys) - 1 - np.unique(self.keys[::-1], return_index=True)[1]
        starts = range(0, len(last), limits.REQUEST_ITEMS)
        return [self.rows(last[start : start + limits.REQUEST_ITEMS]) for start in starts]

    def by_shard(self, shards: Sequence[Shard], most_shards: int) -> dict[Shard, "Updates"]:
        """`shards` are all of the table's, by index. Keys of shards that are gone are left out."""
        if most_shards == 1:
            return {shards[0]: self}
        keys.check(self.keys, range(most_shards))
        owners = keys.shards_of(self.keys).astype(np.uint16)
        own_keys, td_errors = self.rows(owners.argsort(kind="stable"))
        ends = np.bincount(owners, minlength=len(shards)).cumsum().tolist()
        return {
            shard: Updates(own_keys[start:end], td_errors[start:end])
            for shard, start, end in zip(shards, [0, *ends], ends, strict=False)
            if end > start
        }

    def to_proto(self) -> pb.Updates:
        return pb.Updates(keys=self.keys.tobytes(), td_errors=self.td_errors.tobytes())
