"""Finds an episode's ends, and any step between, without walking along its runs.

Hindsight needs that for an episode that came in many runs. Each step gets an *address*: a number
for its episode in the high bits, and its place in that episode in the low ones. A deletion or a
trim changes no address. It only adds a *wall*, which is the address of a step that is gone.
"""

import numpy as np

from apex_replay_core.arrays import Floats, Ints
from apex_replay_core.windows import Hindsight
from apex_replay_server.table.episodes.run_list import ADDRESS, ARRIVAL, HOLE, RunList
from apex_replay_server.table.kernels.twin import AHEAD, BACK

# An entry takes 16 bytes. By the time an index is worn out, it has three for each run in the table.
INDEXED_RUN_BYTES = 48
_ROWS_AT_ONCE = 1 << 12  # so that they stay in the cache
_PLACE_BITS = 32
_PLACES = (1 << _PLACE_BITS) - 1
_BELOW_ALL = -2
_ABOVE_ALL = np.iinfo(np.int64).max
# Each of a _SortedMap's arrays is at least this many times as long as the next.
_LEVEL_RATIO = 16
_SMALLEST_LEVEL = 1024


class EpisodeIndex:
    """Owns the walls, the addresses of the runs' last steps, and the label ADDRESS. No lock.

    New runs are taken in only at a draw, so that inserts do not pay for them.
    """

    def __init__(self, runs: RunList) -> None:
        self._runs = runs
        self._made_at = runs.firsts.item(-1)
        self._next_arrival = 0  # of the first step that has no address yet
        self._episodes = 0  # that have been given a number
        self._last_arrivals = _SortedMap()  # of each run's last step, by its address
        self._walls = _SortedMap()

    @property
    def is_worn_out(self) -> bool:
        """An index forgets nothing, so it is made anew once most of its steps are gone."""
        first, stop = self._runs.firsts.item(0), self._runs.firsts.item(-1)
        return stop - self._made_at > min(2 * (stop - first), _PLACES // 4)

    def cut(self, lasts: Ints, firsts: Ints) -> None:
        """Adds walls after the steps that now end an episode, and before those that start one."""
        runs = self._runs
        numbers = np.concatenate([lasts, firsts])
        walls = runs.label(numbers, ADDRESS) + np.repeat([1, -1], [len(lasts), len(firsts)])
        walls = walls[runs.label(numbers, ARRIVAL) < self._next_arrival]
        self._walls.add(walls, walls)

    def choose_goals(self, numbers: Ints, uniform: Floats, window: Hindsight) -> Ints:
        """The goals that the kernel `choose_goals` finds by walking."""
        self._take_new_runs()
        runs = self._runs
        (relabelled,) = (uniform[1] < window.share).nonzero()
        own = runs.label(numbers[relabelled], ADDRESS)
        lasts = np.minimum(
            self._last_arrivals.floor(own | _PLACES), self._walls.ceiling(own)[0] - 1
        )
        if window.strategy == "final":
            firsts = lasts
        elif window.strategy == "episode":
            firsts = np.maximum(own & ~_PLACES, self._walls.floor(own) + 1)
        else:
            firsts = own
        addresses = firsts + (uniform[0, relabelled] * (lasts + 1 - firsts)).astype(np.int64)
        last_addresses, last_arrivals = self._last_arrivals.ceiling(addresses)
        arrivals = last_arrivals - (last_addresses - addresses)
        rows = runs.rows_at_arrivals(arrivals)
        goals = np.full(len(numbers), -1)
        goals[relabelled] = runs.firsts[rows] + (arrivals - runs.labels[rows, ARRIVAL])
        return goals

    def _take_new_runs(self) -> None:
        """Ctrl-C may cut this short, as it is safe to run again."""
        runs = self._runs
        stop = self._runs.firsts.item(-1)
        if self._next_arrival == stop:
            return
        first_new = int(runs.labels[:, ARRIVAL].searchsorted(self._next_arrival))
        episodes = self._episodes
        for low in range(first_new, len(runs), _ROWS_AT_ONCE):
            episodes += self._give_addresses(low, min(low + _ROWS_AT_ONCE, len(runs)), episodes)
        # The run before these may have been lengthened since it got its address.
        start = max(first_new - 1, 0)
        is_live = runs.links[start:, AHEAD] != HOLE
        to_last = np.diff(runs.firsts[start:])[is_live] - 1
        self._last_arrivals.add(
            runs.labels[start:, ADDRESS][is_live] + to_last,
            runs.labels[start:, ARRIVAL][is_live] + to_last,
        )
        self._episodes = episodes
        self._next_arrival = stop

    def _give_addresses(self, low: int, high: int, first_episode: int) -> int:
        """Addresses these rows, after all earlier ones. Returns how many start an episode."""
        runs = self._runs
        rows = np.arange(low, high)
        earlier = rows - runs.links[low:high, BACK]  # the row itself, if it starts an episode
        # The address of each run, or for now its distance from the run `low + origins[i]`.
        addresses = np.where(earlier < low, runs.labels[earlier, ADDRESS], 0)
        addresses += runs.counts(earlier)
        origins = np.where(earlier < rows, earlier - low, -1)
        (starts,) = ((earlier == rows) & (runs.links[low:high, AHEAD] != HOLE)).nonzero()
        addresses[starts] = (first_episode + np.arange(len(starts))) << _PLACE_BITS
        # Each round doubles how far back the origins are, until all addresses are known.
        going = np.flatnonzero(origins >= 0)
        while len(going):
            addresses[going] += addresses[origins[going]]
            origins[going] = origins[origins[going]]
            going = going[origins[going] >= 0]
        runs.labels[low:high, ADDRESS] = addresses
        return len(starts)


class _SortedMap:
    """Keys with values, in a few sorted arrays, so that to add some seldom copies many."""

    def __init__(self) -> None:
        self._levels: list[tuple[Ints, Ints]] = []  # each has the keys _BELOW_ALL and _ABOVE_ALL

    def add(self, keys: Ints, values: Ints) -> None:
        if not len(keys):
            return
        levels = self._levels.copy()
        keys = np.append(keys, [_BELOW_ALL, _ABOVE_ALL])
        values = np.append(values, [0, 0])
        while levels and len(levels[-1][0]) < max(_LEVEL_RATIO * len(keys), _SMALLEST_LEVEL):
            older_keys, older_values = levels.pop()
            keys = np.concatenate([older_keys[1:-1], keys])
            values = np.concatenate([older_values[1:-1], values])
        order = keys.argsort(kind="stable")  # which merges sorted stretches in linear time
        self._levels = [*levels, (keys[order], values[order])]

    def floor(self, wanted: Ints) -> Ints:
        """For each, the highest key that is not above it."""
        found = np.full(len(wanted), _BELOW_ALL)
        for keys, _ in self._levels:
            found = np.maximum(found, keys[keys.searchsorted(wanted, "right") - 1])
        return found

    def ceiling(self, wanted: Ints) -> tuple[Ints, Ints]:
        """For each, the lowest key that is not below it, and that key's value."""
        found = np.full(len(wanted), _ABOVE_ALL)
        found_values = np.zeros(len(wanted), np.int64)
        for keys, values in self._levels:
            at = keys.searchsorted(wanted)
            found_values = np.where(keys[at] < found, values[at], found_values)
            found = np.minimum(found, keys[at])
        return found, found_values
