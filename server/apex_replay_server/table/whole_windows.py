"""The predicates for the windows that not every step has: `Sequence(whole=True)` and `Episode`.

To draw among all steps and reject the others would stall. They are never drawn, so never updated,
and with their high first priorities they come to hold most of the mass.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from apex_replay_core import windows
from apex_replay_core.arrays import Bools, Ints
from apex_replay_core.codec.blocks import POSITION
from apex_replay_server.table.episodes.links import Episodes

_STEPS_AT_ONCE = 1 << 16


class HasWholeWindow(NamedTuple):
    """A `Predicate` (views.py): a step has enough steps before and after it."""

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


class StartsWholeEpisode(NamedTuple):
    """A `Predicate`: a step is an episode's very first, and is linked to the one that ended it.

    Positions count from the writer's first step. So the later part of an episode never passes,
    whatever has become of the earlier part.
    """

    episodes: Episodes
    max_length: int

    def window(self) -> windows.Window:
        return windows.Episode(self.max_length)

    def passes(self, numbers: Ints) -> Bools:
        episodes = self.episodes
        passes = np.zeros(len(numbers), np.bool_)
        (rows,) = (episodes.labels(numbers)[:, POSITION] == 0).nonzero()
        rows = rows[episodes.extent(numbers[rows], 0, self.max_length)[1] < self.max_length]
        passes[rows] = episodes.ends(episodes.lasts(numbers[rows]))
        return passes

    def joining(self, newest: range) -> Ints:
        numbers = np.arange(newest.start, newest.stop)
        lasts = numbers[self.episodes.ends(numbers)]
        if not len(lasts):
            return lasts
        firsts = self._firsts(lasts)
        is_very_first: Bools = self.episodes.labels(firsts)[:, POSITION] == 0
        return firsts[is_very_first]

    def leaving(self, oldest: Ints) -> Iterator[Ints]:
        # An episode's first step is its oldest, and so is removed before any other.
        return iter(())

    def cut_off(self, lasts: Ints, firsts: Ints) -> Iterator[Ints]:
        if len(lasts):
            yield self._firsts(lasts)

    def _firsts(self, lasts: Ints) -> Ints:
        """Of the episodes that stop at these steps, unless they are too long."""
        is_short = self.episodes.labels(lasts)[:, POSITION] < self.max_length
        return self.episodes.firsts(lasts[is_short])


def predicate_for(
    episodes: Episodes, window: windows.Window | None
) -> HasWholeWindow | StartsWholeEpisode | None:
    """What a step must pass to be drawn with this window, if anything."""
    if isinstance(window, windows.Episode):
        return StartsWholeEpisode(episodes, window.max_length)
    shape = windows.whole_shape(window)
    return HasWholeWindow(episodes, *shape) if shape else None


def steps_to_read(episodes: Episodes, window: windows.Window, numbers: Ints) -> tuple[Ints, Bools]:
    """For a read by key: the steps that a draw would cut these windows around, and which exist.

    An Episode is that of any of its steps.
    """
    predicate = predicate_for(episodes, window)
    if predicate is None or not len(numbers):
        return numbers, np.ones(len(numbers), np.bool_)
    if isinstance(window, windows.Episode):
        numbers = episodes.firsts(numbers)
    return numbers, predicate.passes(numbers)
