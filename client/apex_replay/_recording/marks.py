"""Numbers that say how far an actor had got when it sealed. No I/O.

Each block carries its seal's mark to the table, as a receipt (see RECEIPTS in replay.proto). An
actor that loads a state asks for the highest mark there. If that is later than the state's own last
seal, then the table already has some of the items that the state holds as unfinished.
"""

import secrets
from typing import NamedTuple

from apex_replay._recording.steps import Extent

# An id and a number, of which a shard remembers the highest.
Receipt = tuple[int, int]
# The number of a receipt that names one block. Any other of a block's is that of a request which
# had it, and says nothing once the request's blocks have gone separate ways.
_OF_ONE_BLOCK = 1 << 62

_CUT_BITS = 8
_EXTENT_BITS = 2
MAX_CUTS = (1 << _CUT_BITS) - 1


class Moment(NamedTuple):
    """A point in an actor's life. Later ones are greater."""

    steps: int
    cuts: int = 0  # the times that episodes were ended from outside since the last of those steps


def mark_of(moment: Moment, extent: Extent) -> int:
    """A seal that takes more items has a higher mark. Saved states and snapshots hold these."""
    return (moment.steps << _CUT_BITS | moment.cuts) << _EXTENT_BITS | extent.value


def read_mark(mark: int) -> tuple[Moment, Extent]:
    position, extent = divmod(mark, 1 << _EXTENT_BITS)
    return Moment(*divmod(position, 1 << _CUT_BITS)), Extent(extent)


def own_receipts(receipts: list[Receipt]) -> list[Receipt]:
    return [receipt for receipt in receipts if receipt[1] == _OF_ONE_BLOCK]


def new_own_receipt() -> Receipt:
    return new_id(), _OF_ONE_BLOCK


def new_id() -> int:
    return secrets.randbits(64) or 1
