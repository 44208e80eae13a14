"""Some rows of a file."""

from typing import Any, NamedTuple

from apex_replay_proto.arrays import Array, Ints
from apex_replay_proto.errors import InvalidInput

PAGE_BYTES = 16 << 20
_PAGE_ITEMS = 1 << 16


class NoRoom(InvalidInput):
    """A page does not fit into the table. No file is at fault, so the error names none."""


class Page(NamedTuple):
    items: int
    data: dict[str, Any]
    priorities: Array | None
    is_exported: bool  # so its priorities are a table's, to which epsilon is not added again
    episodes: Ints | None = None  # if the items are steps, the name of each one's episode
    positions: Ints | None = None  # the steps before each in its episode, if that is known


def page_items(item_bytes: int) -> int:
    return max(min(PAGE_BYTES // item_bytes, _PAGE_ITEMS), 1)
