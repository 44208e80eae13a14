"""Lets the list of runs see interleaved steps as if each episode's had come side by side.

Steps that several environments send in turn have alternating numbers, so each would be a run by
itself. Their numbers cannot change, since keys and slots follow from them. So the list of runs uses
*sorted numbers*: within one block, the same numbers dealt out again, episode by episode. Anywhere
else, a step's sorted number is its number.
"""

import copy

import numpy as np

from apex_replay_core.arrays import Array, Ints

# The most steps that are sorted together, so that a distance between two of them fits 16 bits.
MOST_SORTED_STEPS = 1 << 15
# Two such distances, and room to grow by a quarter.
_STEP_BYTES = 5


class StepOrder:
    """Owns the distance from each number to its sorted number, and back. It has no lock.

    Entry i of the arrays is for `_first + i`. Their first and last entries are 0, and stand for all
    the numbers beyond them, such as -1.
    """

    def __init__(self) -> None:
        self._first = 0
        self._covered = range(0)  # no number outside this is both needed and moved
        self._to_sorted: Array = np.zeros(1, np.int16)
        self._to_number: Array = np.zeros(1, np.int16)

    @property
    def size_bytes(self) -> int:
        return _STEP_BYTES * len(self._covered)

    def copy(self) -> "StepOrder":
        other = copy.copy(self)
        other._to_sorted = self._to_sorted.copy()
        other._to_number = self._to_number.copy()
        return other

    def to_sorted(self, numbers: Ints) -> Ints:
        if not self._covered:
            return numbers
        return numbers + self._to_sorted.take(numbers - self._first, mode="clip")

    def to_numbers(self, sorted_numbers: Ints) -> Ints:
        if not self._covered:
            return sorted_numbers
        return sorted_numbers + self._to_number.take(sorted_numbers - self._first, mode="clip")

    def overlaps(self, numbers: range) -> bool:
        return numbers.start < self._covered.stop and self._covered.start < numbers.stop

    def edge_before(self, number: int) -> int:
        """The highest number up to this one that no step is moved across."""
        stop = min(number + MOST_SORTED_STEPS, self._covered.stop)
        while self._covered.start < number < stop:
            lowest = int(self.to_sorted(np.arange(number, stop)).min())
            stop = number
            number = min(lowest, number)
        return number

    def rearrange(self, old_sorted_numbers: Ints, stop: int) -> None:
        """Deals out the sorted numbers just below `stop` again, to their steps in this order."""
        start = stop - len(old_sorted_numbers)
        numbers = self.to_numbers(old_sorted_numbers)
        self._cover(range(start, stop))
        self._pair(numbers, np.arange(start, stop))

    def close_holes(self, numbers: range, live_sorted_numbers: Ints) -> None:
        """The live steps get the last of these numbers, and keep both of their orders.

        The range must start and stop at edges.
        """
        live = self.to_numbers(live_sorted_numbers)
        self._cover(numbers)
        holes, new = np.split(np.arange(numbers.start, numbers.stop), [len(numbers) - len(live)])
        self._pair(holes, holes)
        self._pair(new, new[live.argsort()])

    def forget_before(self, edge: int) -> None:
        if self._covered and edge > self._covered.start:
            self._covered = range(edge, max(edge, self._covered.stop))
            if len(self._to_sorted) > 2 * len(self._covered):
                self._reallocate(self._covered)

    def _pair(self, numbers: Ints, sorted_numbers: Ints) -> None:
        self._to_sorted[numbers - self._first] = sorted_numbers - numbers
        self._to_number[sorted_numbers - self._first] = numbers - sorted_numbers

    def _cover(self, numbers: range) -> None:
        old = self._covered or numbers
        covered = range(min(old.start, numbers.start), max(old.stop, numbers.stop))
        if covered.start <= self._first or covered.stop >= self._first + len(self._to_sorted):
            self._reallocate(covered)
        self._covered = covered

    def _reallocate(self, covered: range) -> None:
        to_sorted, to_number = np.zeros((2, len(covered) * 5 // 4 + 2), np.int16)
        old, first = self._covered, covered.start - 1
        if old:
            source = slice(old.start - self._first, old.stop - self._first)
            target = slice(old.start - first, old.stop - first)
            to_sorted[target] = self._to_sorted[source]
            to_number[target] = self._to_number[source]
        self._first = first
        self._to_sorted = to_sorted
        self._to_number = to_number
