"""Samplers: the rules that turn priorities into masses. To add one, add it to this file."""

from collections.abc import Iterator
from typing import Protocol

import numpy as np

from apex_replay_proto import names
from apex_replay_proto.arrays import Floats, Ints
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.memory import ranking


class Items(Protocol):
    """A table, as its sampler sees it. Items are known by their numbers."""

    @property
    def live(self) -> range: ...

    def priorities_of(self, numbers: Ints) -> Floats: ...

    def set_masses(self, numbers: Ints, masses: Floats) -> None: ...


class Sampler:
    """Every item has the same mass. Other samplers change that."""

    def __init__(self, settings: pb.TableSettings, items: Items) -> None:
        self._alpha, self._items = settings.alpha, items

    def masses(self, priorities: Floats) -> Floats:
        """The masses of items that are given these priorities now."""
        return np.ones(len(priorities))

    def maintain(self, batches: int, inserted: int) -> None:
        """Called after every change and every draw, with what has happened. It may set masses."""

    def catch_up(self) -> None:
        """Does at once whatever `maintain` has left for later."""


class Proportional(Sampler):
    def masses(self, priorities: Floats) -> Floats:
        # 0 ** 0 is 1, but a priority of 0 has no mass under any alpha.
        return priorities**self._alpha if self._alpha else np.sign(priorities)


class Rank(Sampler):
    """mass = rank ** -alpha, rank 1 being the highest priority, and of equal ones the newest.

    A small table is ranked after every change. A large one is ranked a slice at a time, paid for
    by batches and inserts, so that no call waits long and the same calls give the same masses. In
    between, a new priority is ranked against the last ranking.
    """

    _ALWAYS_EXACT_ITEMS = 8192
    # A ranking takes two units of work an item.
    _WORK_A_BATCH = 4096
    _WORK_AN_INSERT = 4

    def __init__(self, settings: pb.TableSettings, items: Items) -> None:
        super().__init__(settings, items)
        self._ranking = ranking.Ranking(np.zeros(0))  # of priorities negated, so that they rise
        self._ranked_items: range | None = range(0)  # None once a priority has changed
        self._refresh: Iterator[int] | None = None
        self._credit = 0

    def masses(self, priorities: Floats) -> Floats:
        if not len(priorities):
            return priorities
        self._ranked_items = None
        return self._ranking.ranks(-priorities, len(self._items.live)) ** -self._alpha

    def maintain(self, batches: int, inserted: int) -> None:
        is_current = self._ranked_items == self._items.live
        if is_current and self._refresh is None:
            return
        if len(self._items.live) <= self._ALWAYS_EXACT_ITEMS:
            self.catch_up()
            return
        self._refresh = refresh = self._refresh or self._rank_all()
        self._credit += batches * self._WORK_A_BATCH + inserted * self._WORK_AN_INSERT
        while self._credit > 0:
            if (work := next(refresh, None)) is None:
                self._refresh, self._credit = None, 0
            else:
                self._credit -= work

    def catch_up(self) -> None:
        self._refresh, self._credit = None, 0
        for _ in self._rank_all():
            pass

    def _rank_all(self) -> Iterator[int]:
        """Yields the work of each slice."""
        items = self._items
        self._ranked_items = live = items.live

        def negated(rows: Ints) -> Floats:
            # A slot that was trimmed meanwhile holds something else, which is left out below.
            return -items.priorities_of(np.maximum(live.stop - 1 - rows, items.live.start))

        ranked, done = np.empty(len(live)), 0
        for work, rows, values in ranking.in_slices(len(live), negated):
            ranked[done : done + len(rows)] = values
            numbers, ranks = live.stop - 1 - rows, done + 1.0 + np.arange(len(rows))
            holds = (numbers >= items.live.start) & (negated(rows) == values)
            items.set_masses(numbers[holds], ranks[holds] ** -self._alpha)
            done += len(rows)
            yield work
        self._ranking = ranking.Ranking(ranked)


SAMPLERS: dict[str, type[Sampler]] = {
    "proportional": Proportional,
    "uniform": Sampler,
    "rank": Rank,
    names.QUEUE: Sampler,  # a queue draws by order, not by mass: see queue.py
}
