"""Keys: an item's serial number on its shard, above one byte that names the shard.

Serials start at 2**52, so a key is at least 2**60, and its lowest byte is never 0. A key that was
cut to 32 bits is then too small and one that was rounded to a float has lost its shard, so neither
can be taken for another item's, even after a cast back to int64.
"""

import zlib

import numpy as np

from apex_replay_core.arrays import Ints
from apex_replay_core.codec import kernels
from apex_replay_core.errors import InvalidInput
from apex_replay_proto.v1 import replay_pb2 as pb

STEP = 256
NONE = -1  # in place of a key, as for the padding of a window
_LOWEST_SERIAL = 1 << 52
_CLOCK_START_S = 1_700_000_000
_SERIALS_PER_S = 1 << 24


def first_serial(table: str, now_s: float) -> int:
    """Where a table starts counting, given the Unix time.

    The clock runs faster than a shard can insert, so a restarted shard starts above every key that
    it gave out. The name sets tables far apart, so that one's keys find nothing in another. An
    int64 holds these until 2074.
    """
    elapsed_s = max(now_s - _CLOCK_START_S, 0.0)
    return _LOWEST_SERIAL + (zlib.crc32(table.encode()) << 20) + int(elapsed_s * _SERIALS_PER_S)


def make(serial: int, shard_index: int) -> int:
    return serial * STEP + shard_index + 1


def era_of(stats: pb.Stats) -> int:
    """A number that changes only when the table is cleared or its shard restarts."""
    return stats.next_key - STEP * stats.inserted


def shards_of(keys: Ints) -> Ints:
    return (keys & 0xFF) - 1


def check_or_none(keys: Ints, shards: range) -> None:
    """As `check`, but NONE passes too."""
    check(np.where(keys == NONE, make(_LOWEST_SERIAL, shards.start), keys), shards)


def check(keys: Ints, shards: range) -> None:
    """Refuses keys that none of `shards` can have given out."""
    row = kernels.active.first_foreign(
        np.ascontiguousarray(keys), _LOWEST_SERIAL * STEP, shards.start + 1, len(shards)
    )
    if row < 0:
        return
    key = int(keys[row])
    if key < _LOWEST_SERIAL * STEP:
        cause = "it is too small to be a key, so it was probably cut to 32 bits"
    elif key % STEP == 0:
        cause = "its lowest bits are gone, so it was probably turned into a float"
    else:
        cause = f"it belongs to shard {key % STEP - 1}, of another service or at another address"
    raise InvalidInput(f"keys[{row}] is {key}: {cause}. Pass keys as they came, in NumPy int64.")
