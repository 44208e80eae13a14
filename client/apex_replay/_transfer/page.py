"""Some rows of a file."""

from typing import Any, NamedTuple

import numpy as np

from apex_replay_core.arrays import Array, Bools, Ints
from apex_replay_core.errors import InvalidInput

PAGE_BYTES = 16 << 20
_PAGE_ITEMS = 1 << 16
_MAX_POSITION = 2**48


class Page(NamedTuple):
    items: int
    data: dict[str, Any]
    priorities: Array | None
    is_exported: bool  # so its priorities are a table's, to which epsilon is not added again
    episodes: Ints | None = None  # if the items are steps, the name of each one's episode
    positions: Ints | None = None  # the steps before each in its episode, if that is known
    ends: Bools | None = None  # the steps that end their episodes, beside those whose flags say so
    first_row: int = 0  # in the file, for errors


def page_items(item_bytes: int) -> int:
    return max(min(PAGE_BYTES // max(item_bytes, 1), _PAGE_ITEMS), 1)


def checked_positions(given: Array) -> Ints:
    if not ((given >= 0) & (given < _MAX_POSITION) & (given % 1 == 0)).all():
        raise InvalidInput(f"a step's place in its episode must be 0 to {_MAX_POSITION:,}")
    return given.astype(np.int64)
