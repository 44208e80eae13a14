"""What goes into a table, and what comes out of it."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from apex_replay_core.arrays import Bools, Floats, Ints
from apex_replay_core.codec.blocks import Block
from apex_replay_core.windows import Window
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.table.store.located import Group, Located, Windows


class Found(NamedTuple):
    """Items that were drawn or read. The arrays have an entry for each."""

    keys: Ints
    priorities: Floats
    masses: Floats
    items: Located
    windows: list[Windows] | None = None  # which a reader then gets in place of the items
    # If any that are needed are cold: gives these items again, once it has read them. Any thread
    # may call it.
    read: Callable[[], "Found"] | None = None
    step_keys: Ints | None = None  # for a Sequence, a row for each window

    def groups(self, first_position: int = 0) -> Sequence[Group | Windows]:
        return self.windows or self.items.groups(first_position)

    def rows(self, rows: slice | Ints) -> "Found":
        return Found.of(
            self.keys[rows], self.priorities[rows], self.masses[rows], self.items.rows(rows)
        )

    @classmethod
    def of(cls, keys: Ints, priorities: Floats, masses: Floats, items: Located) -> "Found":
        """With `read`, if that is needed."""
        if items.log is None:
            return cls(keys, priorities, masses, items)
        return cls(
            keys,
            priorities,
            masses,
            items,
            None,
            lambda: cls(keys, priorities, masses, items.read()),
        )


class Incoming(NamedTuple):
    """The items of one insert. The arrays have an entry for each."""

    blocks: Sequence[Block]
    priorities: Floats
    has_priority: Bools
    max_priority_elsewhere: float | None = None
    priorities_are_final: bool = False
    are_blocks_trusted: bool = False  # this process has encoded them, so they need no check


class Stored(NamedTuple):
    """One block, with all else that is known of its items."""

    block: Block
    priorities: Floats
    first_key: int
    first_number: int
    born_s: float
    keys: Ints | None = None  # if they do not rise evenly from the first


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
