"""Priority updates: checked, then sorted by shard."""

from typing import Any, NamedTuple

import numpy as np

from apex_replay._batch import Batch
from apex_replay._convert import finite_column, key_column
from apex_replay._link import Link
from apex_replay_proto import keys, limits
from apex_replay_proto.arrays import Floats, Ints
from apex_replay_proto.v1 import replay_pb2 as pb


class Updates(NamedTuple):
    keys: Ints
    td_errors: Floats

    @classmethod
    def checked(cls, batch_or_keys: Any, td_errors: Any, shards: int) -> "Updates":
        """Copies of the arguments. `shards` is 0 while their number is not known."""
        if isinstance(batch_or_keys, Batch):
            given = key_column(batch_or_keys.key)  # these came from the service
        else:
            given = key_column(batch_or_keys)
            keys.check(given, range(shards or limits.SHARDS))
        return cls(given, finite_column("td_errors", td_errors, len(given)))

    @classmethod
    def joined(cls, parts: list["Updates"]) -> "Updates":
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

    def by_shard(self, links: list[Link]) -> dict[Link, "Updates"]:
        """`links` are all of the service's shards."""
        if len(links) == 1:
            return {links[0]: self}
        keys.check(self.keys, range(len(links)))
        shards = keys.shards_of(self.keys)
        parts = {link: self.rows(shards == link.index) for link in links}
        return {link: part for link, part in parts.items() if len(part.keys)}

    def to_proto(self) -> pb.Updates:
        return pb.Updates(keys=self.keys.tobytes(), td_errors=self.td_errors.tobytes())
