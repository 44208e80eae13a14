"""Which uses each reader may still give back, in a table with max_uses.

Readers report as they do to a queue (Reader in replay.proto). The two differ in what they promise
of a reader that has gone silent. A queue must lose no item, so its leases lapse, and hold the
items' bytes. A use must never be granted twice, so these leases never lapse, and hold only keys.
"""

from collections import OrderedDict
from typing import NamedTuple

import numpy as np

from apex_replay_core.arrays import Ints
from apex_replay_core.errors import InvalidInput
from apex_replay_proto.v1 import replay_pb2 as pb

# Past either of these, the oldest leased uses become final.
_REMEMBERED_READERS = 256
_MOST_LEASED = 1 << 22  # by one reader
_NO_KEYS = np.zeros(0, np.int64)


class _Lease(NamedTuple):
    start: int  # how many items the reader had drawn before these
    keys: Ints


class Settled(NamedTuple):
    """A key for each use that is no longer leased."""

    final: Ints
    returned: Ints


def check(reader: pb.Reader) -> None:
    if reader.used > reader.kept:
        raise InvalidInput("reader.used is above reader.kept")


class UseLeases:
    """Owns the readers' leases. It has no lock."""

    def __init__(self) -> None:
        self._leases: OrderedDict[int, _Lease] = OrderedDict()  # by reader, longest silent first

    @property
    def has_readers(self) -> bool:
        return bool(self._leases)

    def settle(self, reader: pb.Reader) -> Settled:
        """Ends the lease on what the reader has handed out, and on what it does not keep."""
        start, keys = self._leases.pop(reader.id, _Lease(reader.kept, _NO_KEYS))
        kept = max(reader.kept - start, 0)
        used = max(reader.used - start, min(kept, len(keys)) - _MOST_LEASED, 0)
        if kept > len(keys):  # it has drawn items that are not here, so positions cannot be told
            used = kept
        final = keys[:used]
        held = keys[used:kept]
        self._leases[reader.id] = _Lease(reader.kept - len(held), held)
        if len(self._leases) > _REMEMBERED_READERS:
            final = np.append(final, self._forget_one(besides=reader.id))
        return Settled(final, keys[kept:])

    def grant(self, reader_id: int, keys: Ints) -> None:
        """Adds to the lease of a reader that has just been settled."""
        start, held = self._leases[reader_id]
        self._leases[reader_id] = _Lease(start, np.concatenate([held, keys]))

    def _forget_one(self, besides: int) -> Ints:
        """Forgets the longest silent of the readers that hold nothing, or else of all."""
        idle = (i for i, lease in self._leases.items() if i != besides and not len(lease.keys))
        return self._leases.pop(next(idle, next(iter(self._leases)))).keys
