"""The episodes that were ended after their last steps had been stored.

For fresh_first, such an episode's last windows arrive with its end, and not with a step. So each
end has a place among the keys: the table's newest key at the time, and a serial number.
"""

import itertools
from collections import OrderedDict

import numpy as np

from apex_replay_core.arrays import Ints

PLACE_LENGTH = 2
_NO_PLACE = (0, 0)
# Past this many, the oldest is taken to have come with its step. Each takes about 200 B.
_MOST_ENDS = 1 << 15


class LateEnds:
    """Owns the places of the newest late ends. It has no lock."""

    def __init__(self) -> None:
        self.last_serial = 0
        # By the key of the episode's last step. The oldest end is first, if `_is_in_order`.
        self._places: OrderedDict[int, tuple[int, int]] = OrderedDict()
        self._is_in_order = True

    def add(self, step_keys: Ints, newest_key: int, first_live_key: int) -> None:
        self._put_in_order()
        places = self._places
        for step_key in step_keys.tolist():
            self.last_serial += 1
            places[step_key] = (newest_key, self.last_serial)
        while len(places) > _MOST_ENDS or (places and next(iter(places)) < first_live_key):
            places.popitem(last=False)

    def since(self, key: int) -> Ints:
        """A row for each end that came once this key was stored: its place, and its step's key."""
        self._put_in_order()
        newest_first = ((*place, step_key) for step_key, place in reversed(self._places.items()))
        rows = list(itertools.takewhile(lambda row: row[0] >= key, newest_first))
        return np.array(rows, np.int64).reshape(-1, PLACE_LENGTH + 1)

    def places_of(self, step_keys: Ints) -> Ints:
        """A row for each of these steps, with zeros for an end that has been forgotten."""
        rows = [self._places.get(step_key, _NO_PLACE) for step_key in step_keys.tolist()]
        return np.array(rows, np.int64).reshape(-1, PLACE_LENGTH)

    def restore(self, step_keys: Ints, places: Ints) -> None:
        """Takes what `places_of` gave, in any order."""
        for step_key, (newest_key, serial) in zip(step_keys.tolist(), places.tolist(), strict=True):
            if newest_key >= step_key:  # or it was forgotten, or a reshard has raised all keys
                self._places[step_key] = (newest_key, serial)
                self.last_serial = max(self.last_serial, serial)
                self._is_in_order = False

    def _put_in_order(self) -> None:
        if not self._is_in_order:
            oldest_first = sorted(self._places.items(), key=lambda end: end[1])
            self._places = OrderedDict(oldest_first[-_MOST_ENDS:])
            self._is_in_order = True
