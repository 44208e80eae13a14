"""Converts between items' keys and their numbers.

Numbers have no gaps. Keys jump ahead at every restart, past any that a lost insert was given; and
wherever a compaction has closed the holes that deleted items left.
"""

import copy

import numpy as np

from apex_replay_core.arrays import Ints
from apex_replay_core.keys import STEP

NUMBER, KEY = range(2)


class Numbering:
    """Owns the jumps: a row for the start of each stretch in which keys rise evenly. No lock."""

    def __init__(self, number: int, key: int) -> None:
        self._set(np.array([[number, key]], np.int64))

    @property
    def size_bytes(self) -> int:
        """With the room that is kept for as many jumps again."""
        return 2 * self.jumps.nbytes

    def copy(self) -> "Numbering":
        """The copy stays right for the items that have a number now."""
        return copy.copy(self)

    def jump(self, number: int, key: int) -> None:
        """Gives `key` to `number`, which no item has yet, and the following keys to later ones."""
        if key != self.key(number):
            self._extend(np.array([[number, key]], np.int64))

    def jump_to_each(self, number: int, keys: Ints) -> None:
        """As `jump`, with a key for each of the next items."""
        self._extend(_jumps_of(number, keys))

    def move(self, numbers: range, keys: Ints) -> None:
        """Gives these keys to the last of these numbers. The others then stand for no item."""
        low, high = self.jumps[:, NUMBER].searchsorted([numbers.start, numbers.stop + 1]).tolist()
        moved = _jumps_of(numbers.stop - len(keys), np.append(keys, self.key(numbers.stop)))
        self._set(np.concatenate([self.jumps[:low], moved, self.jumps[high:]]))

    def forget_before(self, number: int) -> None:
        if stretch := self._stretch(NUMBER, number):
            self._set(self._room[stretch:], len(self.jumps) - stretch)
            held = self._room.base  # a slice holds all of the array that it was cut from
            if held is not None and held.nbytes > 3 * self.jumps.nbytes:
                self._set(self.jumps.copy())

    def key(self, number: int) -> int:
        first, key = self._last
        if number < first:
            first, key = self.jumps[self._stretch(NUMBER, number)].tolist()
        return key + STEP * (number - first)

    def keys(self, numbers: Ints) -> Ints:
        if len(self.jumps) == 1:  # the usual case, which needs no search
            return STEP * numbers + self.key(0)
        firsts, keys = self.jumps[self.jumps[1:, NUMBER].searchsorted(numbers, "right")].T
        found: Ints = keys + STEP * (numbers - firsts)
        return found

    def keys_of_run(self, numbers: range) -> Ints:
        """As `keys`, with no search for each."""
        first = self._stretch(NUMBER, numbers.start)
        jumps = self.jumps[first : self._stretch(NUMBER, numbers.stop) + 1]
        offsets = jumps[:, KEY] - STEP * jumps[:, NUMBER]
        if len(jumps) > 1:
            lengths = np.diff(jumps[1:, NUMBER], prepend=numbers.start, append=numbers.stop)
            offsets = offsets.repeat(lengths)
        return STEP * np.arange(numbers.start, numbers.stop) + offsets

    def first_from(self, key: int) -> int:
        """The lowest number whose key is at least this."""
        (first, own), *later = self.jumps[self._stretch(KEY, key) :][:2].tolist()
        return int(min([first - (own - key) // STEP, *(jump[NUMBER] for jump in later)]))

    def _extend(self, new: Ints) -> None:
        room = self._room
        kept = int(self.jumps[:, NUMBER].searchsorted(new[0, NUMBER]))
        if kept + len(new) > len(room):
            room = np.resize(room[:kept], (2 * (kept + len(new)), 2))
        room[kept : kept + len(new)] = new
        self._set(room, kept + len(new))

    def _set(self, room: Ints, count: int | None = None) -> None:
        self._room = room
        self.jumps = room[:count]
        self._last: list[int] = self.jumps[-1].tolist()

    def _stretch(self, column: int, value: int) -> int:
        if value >= self._last[column]:
            return len(self.jumps) - 1
        return int(self.jumps[1:, column].searchsorted(value, "right"))


def _jumps_of(first_number: int, keys: Ints) -> Ints:
    is_start = np.ones(len(keys), bool)
    is_start[1:] = keys[1:] - keys[:-1] != STEP
    (starts,) = is_start.nonzero()
    jumps = np.empty((len(starts), 2), np.int64)
    jumps[:, NUMBER] = first_number + starts
    jumps[:, KEY] = keys[starts]
    return jumps
