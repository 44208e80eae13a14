"""A table's runs of steps, in order of number, each linked to its neighbours in its episode.

The kernels search the rows by number and follow the links, so the rows must stay sorted in one
array. A deletion splits a run, which takes more rows. So that it need not move all later ones,
*spare* rows lie among the others: they have no steps, and the `first` and labels of the next row.
A split spreads out the smallest group of rows around it that has enough spare ones. (This is a
packed-memory array.)

Every number here is a sorted number (step_order.py).

Every link joins two rows of the list, and is stored in both. Whatever removes a row clears them.
"""

from typing import NamedTuple

import numpy as np

from apex_replay_core.arrays import Array, Bools, Ints
from apex_replay_core.codec.blocks import COUNT, ENDS, POSITION, RUN_COLUMNS
from apex_replay_server.table.kernels.twin import AHEAD, BACK, Runs
from apex_replay_server.table.store import pages

# As links ahead. A HOLE is a spare row, or one of deleted steps. An episode has ENDED if its writer
# has said so, and is CUT if its next step was deleted.
ENDED = -1
HOLE = -2
CUT = -3
# The labels of a run's first step: NAME, POSITION, the number that the step had on arrival, and its
# address in an EpisodeIndex. All but NAME rise by one with each step. Arrivals rise with the rows.
ARRIVAL = 2
ADDRESS = 3
_LABEL_COLUMNS = 4

# A row takes 48 bytes, and the arrays have room for 1 to 1.5 times the rows that are in use.
RUN_BYTES = 64
_MIN_ROWS = 256
_MAPPED_FROM_BYTES = 128 << 10
_HUGE_PAGES_FROM_BYTES = 8 << 20
_SMALLEST_GROUP_ROWS = 32
_RUNS_PER_SPARE = 4
# Each doubling of a group must leave this much more of it spare. So to spread out a large group
# makes room in all its parts, and is seldom needed again.
_SPARE_PER_DOUBLING = 1 / 128
# To spread a row out takes about as long as to shift this many.
_SHIFTS_PER_SPREAD = 16


class _Lifted(NamedTuple):
    """Runs that have been copied out of their rows, to be put into others."""

    firsts: Ints
    ends: Array  # ENDED, HOLE, CUT or 0
    labels: Ints
    # For each link that they have, the arrivals of the two steps that it joins.
    earlier: Ints
    later: Ints


class RunList:
    """Owns the rows. `firsts`, `links` and `labels` are views of them. It has no lock."""

    def __init__(self) -> None:
        self._splittable = 0  # runs of several steps, since the last spare rows were added
        self._allocate(0, 0)

    def __len__(self) -> int:
        return len(self.links)

    def for_kernels(self) -> Runs:
        return self.firsts, self.links, self.firsts.item(0)

    def counts(self, rows: Ints) -> Ints:
        return self.firsts[rows + 1] - self.firsts[rows]

    def rows_at(self, numbers: Ints) -> Ints:
        return self.firsts.searchsorted(numbers, "right") - 1

    def rows_at_arrivals(self, arrivals: Ints) -> Ints:
        """The rows of the steps with these arrivals. A step that is gone gets another, or -1."""
        return self.labels[:, ARRIVAL].searchsorted(arrivals, "right") - 1

    def label(self, numbers: Ints, column: int) -> Ints:
        """The POSITION, ARRIVAL or ADDRESS of each of these live steps."""
        rows = self.rows_at(numbers)
        labels: Ints = self.labels[rows, column] + (numbers - self.firsts[rows])
        return labels

    def is_live(self, numbers: Ints) -> Bools:
        """Whether each is a live step. All must be below the stop of the last run."""
        is_in_hole = self.links[self.rows_at(numbers), AHEAD] == HOLE
        is_live: Bools = (numbers >= self.firsts[0]) & ~is_in_hole
        return is_live

    def append(self, first_number: int, runs: Ints) -> int:
        """Adds the runs of a block, with no links. Returns the row of the first."""
        stops = first_number + runs[:, COUNT].cumsum()
        self._splittable += min(len(runs), stops.item(-1) - first_number - len(runs))
        spares = 0
        if self._splittable >= _SMALLEST_GROUP_ROWS:
            spares = self._splittable // _RUNS_PER_SPARE
            self._splittable = 0
        start = self._add_rows(len(runs) + spares)
        stop = start + len(runs)
        self.firsts[start] = first_number
        self.firsts[start + 1 : stop + 1] = stops
        self.links[start:stop, AHEAD] = np.where(runs[:, ENDS], ENDED, 0)
        self.labels[start:stop, :COUNT] = runs[:, :COUNT]
        self.labels[start:stop, ARRIVAL] = self.firsts[start:stop]
        if spares:
            self._make_spare_from(stop)
        return start

    def lengthen_last(self, count: int, ends: bool) -> bool:
        """Adds steps to the last run, unless its steps have been deleted or renumbered."""
        stop = self.firsts.item(-1)
        row = int(self.firsts.searchsorted(stop)) - 1  # only spare rows follow it
        if row < 0 or self.links.item(row, AHEAD) != 0:
            return False
        if self.labels.item(row, ARRIVAL) != self.firsts.item(row):
            return False
        self.firsts[row + 1 :] = self.labels[row + 1 :, ARRIVAL] = stop + count
        if ends:
            self.links[row, AHEAD] = ENDED
        return True

    def sort_newest(self, first_number: int) -> Ints | None:
        """Makes one run of each episode's runs from this number on, unless that saves few rows.

        Returns the numbers that the steps had, in their new order. The new ones are their arrivals.
        """
        low = int(self.firsts.searchsorted(first_number))
        rows = low + np.flatnonzero(np.diff(self.firsts[low:]))
        earlier = rows - self.links[rows, BACK]
        episodes = rows.searchsorted(np.where(earlier < low, rows, earlier))
        while (episodes[episodes] != episodes).any():  # each round looks twice as far back
            episodes = episodes[episodes]
        order = episodes.argsort(kind="stable")
        starts = np.flatnonzero(np.diff(episodes[order], prepend=-1))
        if 2 * len(starts) >= len(rows):
            return None
        rows = rows[order]
        earlier = earlier[order][starts]
        counts = self.counts(rows)
        first = self.firsts.item(low)
        old_numbers = self.firsts[rows].repeat(counts) + _places_in_groups(counts)
        runs = np.zeros((len(starts), RUN_COLUMNS), np.int64)
        runs[:, :COUNT] = self.labels[rows[starts], :COUNT]
        runs[:, COUNT] = np.add.reduceat(counts, starts)
        ends = self.links[rows[np.append(starts[1:], len(rows)) - 1], AHEAD]
        (continuing,) = (earlier < low).nonzero()
        continued = self.firsts[earlier[continuing]]

        self.links[earlier[continuing], AHEAD] = self.links[low:] = 0
        self._use_rows(self._head, low)
        start = self.append(first, runs)
        self.links[start : start + len(runs), AHEAD] = ends
        self.join(self.rows_at(continued), start + continuing)
        return old_numbers

    def join(self, earlier: Ints, later: Ints) -> None:
        self.links[earlier, AHEAD] = self.links[later, BACK] = later - earlier

    def drop_before(self, number: int) -> tuple[int, Ints]:
        """Returns how many episodes are gone whole, and the steps that now start the others."""
        gone = int(self.firsts[1:].searchsorted(number, "right"))
        ahead = self.links[:gone, AHEAD]
        episodes = int(np.count_nonzero((ahead <= 0) & (ahead != HOLE)))
        later = np.arange(gone) + ahead
        later = later[later >= gone]
        self.links[later, BACK] = 0
        starts = self.firsts[later[later > gone]]
        self._use_rows(self._head + gone, len(self) - gone)
        if len(self):
            self.labels[0, POSITION:] += number - self.firsts[0]
            self.firsts[0] = number
            starts = np.append(starts, number)
        if len(self._all_links) > max(len(self) * 3 // 2, _MIN_ROWS):
            self._reallocate(0)
        return episodes, starts

    def split(self, numbers: Ints) -> None:
        """Makes each of these rising numbers start a run, which is linked to the rest."""
        numbers = numbers[self.firsts[self.rows_at(numbers)] != numbers]
        doublings = 0
        while len(numbers):
            size = _SMALLEST_GROUP_ROWS << doublings
            low, high = self.rows_at(numbers[[0, -1]]).tolist()
            # Larger groups would cost more than to shift all the later rows, and spread out these.
            cost = high - low + (len(self) - high) // _SHIFTS_PER_SPREAD
            if doublings and cost <= size + _SMALLEST_GROUP_ROWS * len(numbers):
                self._split_in_new_rows(numbers, size)
                return
            numbers = self._split_in_groups(numbers, doublings)
            doublings += 1

    def close_holes(self, numbers: range) -> None:
        """Gives the live steps among these numbers the last of them, after one hole."""
        edges = np.array([numbers.start, numbers.stop])
        self.split(edges[edges < self.firsts[-1]])  # a run may reach from one block into the next
        low, high = self.rows_at(np.array([numbers.start, numbers.stop - 1])).tolist()
        rows = np.arange(low, high + 1)
        live = rows[self.links[rows, AHEAD] != HOLE]
        counts = self.counts(live)
        if counts.sum() == len(numbers):
            return
        lifted = self._lift(live)
        moved = numbers.stop - counts[::-1].cumsum()[::-1]
        # The hole takes the first row's labels, so that arrivals still rise.
        lifted = lifted._replace(
            firsts=np.append(numbers.start, moved),
            ends=np.append(HOLE, lifted.ends),
            labels=np.concatenate([self.labels[low : low + 1], lifted.labels]),
        )
        self._spread_one_group(lifted, range(low, high + 1))

    def _split_in_groups(self, numbers: Ints, doublings: int) -> Ints:
        """Splits where the group of this size has room. Returns the other numbers."""
        size = _SMALLEST_GROUP_ROWS << doublings
        last_group = max(len(self) // size - 1, 0)  # which also has the rows that are left over
        groups = np.minimum(self.rows_at(numbers) // size, last_group)
        groups, splits = np.unique(groups, return_counts=True)
        starts = groups * size
        lengths = np.where(groups == last_group, len(self) - starts, size)
        rows = starts.repeat(lengths) + _places_in_groups(lengths)
        is_used = self.counts(rows) > 0
        needed = splits + np.add.reduceat(is_used, lengths.cumsum() - lengths, dtype=np.int64)
        fits = needed <= lengths * (1 - doublings * _SPARE_PER_DOUBLING)
        if fits.any():
            lifted = self._lift(rows[is_used & fits.repeat(lengths)])
            pieces = _in_pieces(lifted, numbers[fits.repeat(splits)])
            self._spread(pieces, starts[fits], lengths[fits], needed[fits])
        left: Ints = numbers[~fits.repeat(splits)]
        return left

    def _split_in_new_rows(self, numbers: Ints, margin: int) -> None:
        """Shifts the later rows, to make room for these runs and for `margin` rows around them."""
        added = len(numbers) + (len(numbers) + margin) // _RUNS_PER_SPARE
        stop = self._add_rows(added)
        self._make_spare_from(stop)
        low, high = self.rows_at(numbers[[0, -1]]).tolist()
        low, high = max(low - margin // 2, 0), min(high + 1 + margin // 2, stop)
        rows = np.arange(low, high)
        pieces = _in_pieces(self._lift(rows[self.counts(rows) > 0]), numbers)
        later = np.arange(high, stop)
        earlier = later - self.links[high:stop, BACK]
        for column in (self.firsts, self.links, self.labels):
            column[high + added : stop + added] = column[high:stop]
        self.join(earlier[earlier < low], later[earlier < low] + added)
        self._spread_one_group(pieces, range(low, high + added))

    def _lift(self, rows: Ints) -> _Lifted:
        back, ahead = self.links[rows, BACK], self.links[rows, AHEAD]
        earlier = np.concatenate([(rows - back)[back > 0], rows[ahead > 0]])
        later = earlier + self.links[earlier, AHEAD]
        return _Lifted(
            self.firsts[rows],
            np.minimum(ahead, 0),
            self.labels[rows],
            self.labels[earlier, ARRIVAL] + self.counts(earlier) - 1,
            self.labels[later, ARRIVAL],
        )

    def _spread(self, lifted: _Lifted, starts: Ints, lengths: Ints, counts: Ints) -> None:
        """Puts counts[i] of the runs evenly into lengths[i] rows from starts[i], and links them."""
        rows = starts.repeat(lengths) + _places_in_groups(lengths)
        # A group's last row is used, so each spare row has a run after it to take labels from.
        shares = (_places_in_groups(counts) + 1) * lengths.repeat(counts) // counts.repeat(counts)
        used = starts.repeat(counts) + shares - 1
        next_run = used.searchsorted(rows)
        self.firsts[rows] = lifted.firsts[next_run]
        self.labels[rows] = lifted.labels.take(next_run, axis=0)
        self.links[rows] = 0, HOLE
        self.links[used, AHEAD] = lifted.ends
        self.join(self.rows_at_arrivals(lifted.earlier), self.rows_at_arrivals(lifted.later))

    def _spread_one_group(self, lifted: _Lifted, rows: range) -> None:
        counts = np.array([len(lifted.firsts)])
        self._spread(lifted, np.array([rows.start]), np.array([len(rows)]), counts)

    def _make_spare_from(self, row: int) -> None:
        self.firsts[row:] = self.labels[row:, ARRIVAL] = self.firsts[row]
        self.links[row:, AHEAD] = HOLE

    def _add_rows(self, count: int) -> int:
        """Returns the first of them. Other rows may have moved."""
        if self._head + len(self) + count > len(self._all_links):
            self._reallocate(count)
        start = len(self)
        self._use_rows(self._head, start + count)
        return start

    def _reallocate(self, more_rows: int) -> None:
        firsts = self.firsts
        links = self.links
        labels = self.labels
        used = np.flatnonzero(np.diff(firsts))
        if len(used) and 2 * len(used) < len(self):  # compactions have left too many spare rows
            lifted = self._lift(used)
            rows = len(used) + len(used) // _RUNS_PER_SPARE
            self._allocate(rows, more_rows)
            self.firsts[-1] = firsts[-1]
            self._spread_one_group(lifted, range(rows))
        else:
            self._allocate(len(links), more_rows)
            self.firsts[:] = firsts
            self.links[:] = links
            self.labels[:] = labels

    def _allocate(self, rows: int, more_rows: int) -> None:
        size = max((rows + more_rows) * 5 // 4, _MIN_ROWS) if rows + more_rows else 0
        self._all_firsts: Ints = _zeros(size + 1, np.int64)
        self._all_links: Array = _zeros(size * 2, np.int32).reshape(-1, 2)
        self._all_labels: Ints = _zeros(size * _LABEL_COLUMNS, np.int64).reshape(-1, _LABEL_COLUMNS)
        self._use_rows(0, rows)

    def _use_rows(self, head: int, count: int) -> None:
        self._head = head
        self.firsts = self._all_firsts[head : head + count + 1]  # and where the last run stops
        self.links = self._all_links[head : head + count]
        self.labels = self._all_labels[head : head + count]


def _zeros(count: int, dtype: type[np.generic]) -> Array:
    """A large array is mapped by itself, since the heap would keep its memory once it is freed."""
    size_bytes = count * np.dtype(dtype).itemsize
    if size_bytes < _MAPPED_FROM_BYTES:
        return np.zeros(count, dtype)
    memory = pages.allocate(size_bytes, huge_pages=size_bytes >= _HUGE_PAGES_FROM_BYTES)
    return np.frombuffer(memory, dtype, count)


def _in_pieces(runs: _Lifted, numbers: Ints) -> _Lifted:
    """Splits the runs before each of these numbers, which lie within them."""
    firsts = np.sort(np.concatenate([runs.firsts, numbers]))
    whole = runs.firsts.searchsorted(firsts, "right") - 1
    offsets = firsts - runs.firsts[whole]
    labels = runs.labels[whole]
    labels[:, POSITION:] += offsets[:, None]
    arrivals = labels[(offsets > 0) & (runs.ends[whole] != HOLE), ARRIVAL]
    earlier, later = np.append(runs.earlier, arrivals - 1), np.append(runs.later, arrivals)
    return _Lifted(firsts, runs.ends[whole], labels, earlier, later)


def _places_in_groups(lengths: Ints) -> Ints:
    """[2, 3] gives [0, 1, 0, 1, 2]."""
    stops = lengths.cumsum()
    places: Ints = np.arange(stops[-1]) - (stops - lengths).repeat(lengths)
    return places
