"""What goes into a table, and what comes out of it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from apex_replay_core.arrays import Bools, Floats, Ints
from apex_replay_core.codec.blocks import Block
from apex_replay_core.filters import Where
from apex_replay_core.windows import Window
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.table.store.groups import Group, Windows
from apex_replay_server.table.store.located import Located


class Found(NamedTuple):
    """Items that were drawn or read. The arrays have an entry for each."""

    keys: Ints
    priorities: Floats
    masses: Floats
    items: Located
    windows: list[Windows] | None = None  # if set, a reader gets these in place of the items
    # Set if some of the items are cold. It reads them from the disk, and returns a Found that has
    # their bytes. Any thread may call it.
    read: Callable[[], "Found"] | None = None
    step_keys: Ints | None = None  # as in SampleResponse, but for a Sequence a row for each window
    offer: pb.Offer | None = None  # if the draw was asked for one
    uses: Ints | None = None  # of a draw under max_uses, as in SampleResponse

    def groups(self, first_position: int = 0) -> Sequence[Group | Windows]:
        return self.windows or self.items.groups(first_position)

    def rows(self, rows: slice | Ints) -> "Found":
        return Found.of(
            self.keys[rows], self.priorities[rows], self.masses[rows], self.items.rows(rows)
        )

    @classmethod
    def of(cls, keys: Ints, priorities: Floats, masses: Floats, items: Located) -> "Found":
        return cls(keys, priorities, masses, items).readable()

    def readable(self) -> "Found":
        """Sets `read` if some of the items are cold."""
        if self.items.log is None:
            return self
        return self._replace(read=lambda: self._replace(items=self.items.read()))


class Incoming(NamedTuple):
    """The items of one insert. The arrays have an entry for each."""

    blocks: Sequence[Block]
    priorities: Floats
    has_priority: Bools
    max_priority_elsewhere: float | None = None
    priorities_are_final: bool = False
    are_blocks_trusted: bool = False  # this process has encoded them, so they need no check
    shard_sizes: Sequence[int] = ()  # see CAPACITY in replay.proto


class Stored(NamedTuple):
    """One block, with all else that is known of its items."""

    block: Block
    priorities: Floats
    first_key: int
    first_number: int
    born_s: float
    keys: Ints | None = None  # if they do not rise evenly from the first
    item_born_s: Floats | None = None  # if they came in several inserts


class Wanted(NamedTuple):
    """The draws of one request: counts[i] items for batch i."""

    counts: Sequence[int]
    independent: bool = False
    distinct: bool = False
    allow_massless: bool = False
    reader: pb.Reader | None = None
    window: Window | None = None
    plain: bool = False  # windows are to be decoded, and so in order
    ignores_min_size: bool = False
    shard_sizes: Sequence[int] = ()  # see CAPACITY in replay.proto
    # See RATIO in replay.proto for these three.
    charged: int | None = None
    warm_up: int | None = None
    lead_offset: float | None = None
    oldest: Found | None = None  # a queue's next items, if they were cold and have been read
    where: Where | None = None
    wants_offer: bool = False  # the counts are upper limits; see Offer in replay.proto
    arrivals: pb.Arrivals | None = None
    fresh: list[Ints] | None = None  # the slots of each batch's first rows, from `find_arrivals`


class Draw(NamedTuple):
    """The answer to a `Wanted`."""

    parts: list[Found] | None  # None if the table cannot give the items just now
    stats: pb.Stats  # as the items were drawn, before any trim that followed
    eligible: pb.Stats | None  # of the items that it drew among, if those are not all


class Priorities(NamedTuple):
    """Of live items, in order of key."""

    keys: Ints
    priorities: Floats
    masses: Floats
