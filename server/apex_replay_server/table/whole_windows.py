"""The predicate for `Sequence(whole=True)`: a step has enough steps before and after it.

To draw among all steps and reject the others would stall. They are never drawn, so never updated,
and with their high first priorities they come to hold most of the mass.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from apex_replay_core import windows
from apex_replay_core.arrays import Bools, Ints
from apex_replay_server.table.episodes.links import Episodes

_STEPS_AT_ONCE = 1 << 16


class HasWholeWindow(NamedTuple):
    """A `Predicate` (views.py)."""

    episodes: Episodes
    before: int
    after: int

    def window(self) -> windows.Window:
        return windows.Sequence(length=self.after + 1, burn_in=self.before, whole=True)

    def passes(self, numbers: Ints) -> Bools:
        before, after = self.episodes.extent(numbers, self.before, self.after)
        passes: Bools = (before == self.before) & (after == self.after)
        return passes

    def joining(self, newest: range) -> Ints:
        # Each new step is the last of at most one window.
        steps = self.episodes.follow(np.arange(newest.start, newest.stop), -self.after, 1)
        steps = steps[steps >= 0]
        if self.before:
            steps = steps[self.episodes.extent(steps, self.before, 0)[0] == self.before]
        return steps

    def leaving(self, oldest: Ints) -> Iterator[Ints]:
        # Each old step is the first of at most one window.
        if self.before and len(oldest):
            steps = self.episodes.follow(oldest, self.before, 1)
            yield steps[steps > oldest[-1]]

    def cut_off(self, lasts: Ints, firsts: Ints) -> Iterator[Ints]:
        yield from self._near(lasts, 1 - self.after, self.after)
        yield from self._near(firsts, 0, self.before)

    def _near(self, edges: Ints, offset: int, length: int) -> Iterator[Ints]:
        """The live steps among the `length` that start `offset` steps after each edge."""
        if not length:
            return
        at_once = max(_STEPS_AT_ONCE // length, 1)
        for start in range(0, len(edges), at_once):
            steps = self.episodes.follow(edges[start : start + at_once], offset, length)
            yield steps[steps >= 0]
