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


def new_id() -> int:
    return secrets.randbits(64) or 1
