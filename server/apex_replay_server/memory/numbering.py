"""Converts between items' keys and their numbers.

Numbers have no gaps. Keys jump ahead at every restart, past any that a lost insert was given.
"""

import bisect
import copy

import numpy as np

from apex_replay_proto.arrays import Ints
from apex_replay_proto.keys import STEP


class Numbering:
    """Owns the list of jumps in the keys. It has no lock."""

    def __init__(self, number: int, key: int) -> None:
        self._set([number], [key])

    def copy(self) -> "Numbering":
        return copy.copy(self)

    def jump(self, number: int, key: int) -> None:
        """Gives `key` to `number`, which no item has yet, and the following keys to later ones."""
        if key != self.key(number):
            kept = bisect.bisect_left(self._numbers, number)
            self._set([*self._numbers[:kept], number], [*self._keys[:kept], key])

    def forget_before(self, number: int) -> None:
        if stretch := self._stretch(number):
            self._set(self._numbers[stretch:], self._keys[stretch:])

    def key(self, number: int) -> int:
        stretch = self._stretch(number)
        return self._keys[stretch] + STEP * (number - self._numbers[stretch])

    def first_from(self, key: int) -> int:
        """The lowest number whose key is at least this."""
        stretch = max(bisect.bisect_right(self._keys, key) - 1, 0)
        number = self._numbers[stretch] - (self._keys[stretch] - key) // STEP
        return min([number, *self._numbers[stretch + 1 :][:1]])

    def _set(self, numbers: list[int], keys: list[int]) -> None:
        """Where each stretch without a jump starts. These are replaced, never changed."""
        self._numbers, self._keys = numbers, keys
        self.jumps: Ints = np.array(list(zip(numbers, keys, strict=True)), np.int64)

    def _stretch(self, number: int) -> int:
        return max(bisect.bisect_right(self._numbers, number) - 1, 0)
