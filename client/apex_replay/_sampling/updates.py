"""Priority updates: checked, cut to fit requests, and sorted by shard. No I/O."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from apex_replay._values.convert import finite_column, key_array, real_array, real_column
from apex_replay_core import keys, limits
from apex_replay_core.arrays import Array, Floats, Ints
from apex_replay_core.errors import InvalidInput
from apex_replay_proto.v1 import replay_pb2 as pb

Shard = TypeVar("Shard")


class Updates(NamedTuple):
    keys: Ints
    td_errors: Floats

    @classmethod
    def checked(cls, item_keys: Any, td_errors: Any, shards: int) -> "Updates":
        """Flat copies of the arguments, without the rows whose key is -1.

        `shards` is TableView.most_shards, or 0 if that is unknown.
        """
        given = key_array(item_keys)
        if given.ndim != 1:
            td_errors = _flat_errors(td_errors, given.shape)
            given = given.reshape(-1)
        try:
            keys.check(given, range(shards or limits.SHARDS))
        except InvalidInput:  # which is how -1 is found, so that other updates spend no time on it
            is_kept = given != keys.NONE
            if is_kept.all():
                raise
        else:
            return cls(given, finite_column("td_errors", td_errors, len(given)))
        keys.check_or_none(given, range(shards or limits.SHARDS))
        # The TD error of padding is often NaN.
        errors = np.where(is_kept, real_column("td_errors", td_errors, len(given)), 0)
        return cls(given, finite_column("td_errors", errors, len(given))).rows(is_kept)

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
        last = last_rows(self.keys)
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


def last_rows(item_keys: Ints) -> Ints:
    """The last row of each distinct key, in the order of the keys."""
    return len(item_keys) - 1 - np.unique(item_keys[::-1], return_index=True)[1]


def _flat_errors(td_errors: Any, key_shape: tuple[int, ...]) -> Array:
    """Either the keys or their errors may have a last axis of 1 that the other lacks."""
    errors = real_array("td_errors", td_errors)
    shapes = {key_shape, (*key_shape, 1)}
    if errors.shape not in shapes and (*errors.shape, 1) != key_shape:
        raise InvalidInput(
            f"td_errors has shape {errors.shape}, but must have that of the keys, {key_shape}"
        )
    return errors.reshape(-1)
