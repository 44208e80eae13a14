"""fresh_first: finds what has arrived since a reader's mark. See Arrivals in replay.proto.

Nothing is remembered for a reader. Keys rise in order of arrival, through restarts too, and a
step's position in its episode says whether it completes a window. So a search goes on from a key.

A mark is (the key of the step that the item arrived with, 0, the item's key). If an episode was
ended after its last step had been stored, its last windows arrive with that end. Their mark is (the
newest key at that time, the end's serial number, the item's key).
"""

import bisect
import itertools
from typing import NamedTuple

import numpy as np

from apex_replay_core import keys, limits, names, windows
from apex_replay_core.arrays import Bools, Ints
from apex_replay_core.errors import InvalidInput
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.table.episodes.links import Episodes
from apex_replay_server.table.items import Wanted
from apex_replay_server.table.parts import Parts
from apex_replay_server.table.population import Population

Mark = tuple[int, ...]

_MARK_LENGTH = 3
_PAST_ALL = 2**63 - 1  # as the last number of a mark
_FEWEST_STEPS_AT_ONCE = 1 << 10
_MOST_STEPS_AT_ONCE = 1 << 16
# One request searches no further, so that a reader far behind cannot hold up the shard.
_MOST_STEPS = 1 << 20
_NONE = np.zeros(0, np.int64)


def check(parts: Parts, wanted: Wanted) -> None:
    assert wanted.arrivals is not None
    arrivals = wanted.arrivals
    if len(arrivals.after) not in (0, _MARK_LENGTH) or min(arrivals.after, default=0) < 0:
        raise InvalidInput("arrivals.after must be empty, or a mark that this shard has given")
    are_as_many = len(arrivals.counts) == len(wanted.counts)
    if not are_as_many or any(np.greater(arrivals.counts, wanted.counts)):
        raise InvalidInput("arrivals.counts must have a number for each of counts, and none higher")
    if parts.uses and len(arrivals.counts) > 1 and any(arrivals.counts):
        raise InvalidInput("under max_uses, a request that draws arrivals takes only one batch")
    if parts.options.settings.sampler == names.QUEUE:
        raise InvalidInput("the table is a queue, which gives every item once; leave out arrivals")
    for name, most in ("look_ahead", limits.REQUEST_ITEMS), ("steps", limits.WINDOW):
        if (value := getattr(arrivals, name)) > most:
            raise InvalidInput(f"arrivals.{name} is {value:,}; the limit is {most:,}")


def search(parts: Parts, items: Population, wanted: Wanted) -> tuple[Wanted, pb.Arrived]:
    """Lists the arrivals among `items`, and fills in `fresh` if the request draws any."""
    assert wanted.arrivals is not None
    slots, message = _first_arrivals(parts, items, wanted)
    if any(wanted.arrivals.counts):
        wanted = wanted._replace(fresh=np.split(slots, np.cumsum(wanted.arrivals.counts))[:-1])
    return wanted, message


def _first_arrivals(parts: Parts, items: Population, wanted: Wanted) -> tuple[Ints, pb.Arrived]:
    """Those that the request draws or looks ahead to, in order: their slots, and their marks."""
    assert wanted.arrivals is not None
    index = parts.index
    count = sum(wanted.arrivals.counts) + wanted.arrivals.look_ahead
    after = tuple(wanted.arrivals.after)
    now = (index.next_key - keys.STEP, parts.changes.late_ends.last_serial, _PAST_ALL)
    # A reshard gives every item a higher key, so after an older mark they would all seem new.
    is_known = bool(after) and after[0] >= parts.counters.resharded_key - keys.STEP
    if not is_known and wanted.arrivals.HasField("since_us") and len(index):
        return _NONE, pb.Arrived(searched_to=_mark_at(parts, wanted.arrivals.since_us))
    if not is_known or after >= now or not len(index):
        return _NONE, pb.Arrived(searched_to=now)

    finder = _Finder(parts, items, _Cut.of(wanted.window, wanted.arrivals.steps), after)
    found = []
    searched_to: Mark = now
    from_key = after[0]
    at_once = finder.steps_at_once(count)
    for searched in itertools.count(at_once, at_once):
        numbers = index.live_from(from_key, at_once)
        found.append(finder.arrived_with(numbers))
        if len(numbers) < at_once:
            break
        from_key = index.numbering.key(numbers.item(-1)) + 1
        if sum(map(len, found)) >= count or searched >= _MOST_STEPS:
            searched_to = max((from_key - 1, 0, _PAST_ALL), after)
            break
    rows = np.concatenate([*found, finder.ended_late(searched_to)])
    rows = rows[np.lexsort(rows[:, _MARK_LENGTH - 1 :: -1].T)]
    if len(rows) > count:
        rows = rows[:count]
        searched_to = tuple(rows[-1, :_MARK_LENGTH].tolist()) if count else after
    slots, last_steps = rows[:, _MARK_LENGTH:].T.copy()
    message = pb.Arrived(marks=rows[:, :_MARK_LENGTH].tobytes(), searched_to=searched_to)
    if len(rows):
        message.born_us = _born_us(parts, last_steps).tobytes()
    return slots, message


def _mark_at(parts: Parts, time_us: int) -> Mark:
    """The mark that lies just before the first live item that came after this time."""
    index = parts.index

    def is_next_item_later(number: int) -> bool:
        found = index.live_from(index.numbering.key(number), 1)
        return not len(found) or _born_us(parts, found).item() > time_us

    earlier = bisect.bisect_left(index.span, True, key=is_next_item_later)
    key = index.numbering.key(index.span[earlier - 1]) if earlier else index.first_key - 1
    return key, 0, _PAST_ALL


def _born_us(parts: Parts, numbers: Ints) -> Ints:
    of_blocks_us = parts.store.locate(numbers).born_us
    return parts.store.times.born_us(parts.index.slots_of(numbers), of_blocks_us)


def choose(
    items: Population, wanted: Wanted, may_draw: bool
) -> tuple[Ints, pb.Offer | None] | None:
    """As drawing.py chooses, with each batch's fresh items first. An offer is of the others."""
    assert wanted.fresh is not None
    assert wanted.arrivals is not None
    if sum(map(len, wanted.fresh)) < sum(wanted.arrivals.counts):
        return None
    counts = [count - len(own) for count, own in zip(wanted.counts, wanted.fresh, strict=True)]
    offer = None
    if wanted.distinct or wanted.wants_offer or items.sampler.is_ordered:
        drawn = []
        turns = []
        for count, own in zip(counts, wanted.fresh, strict=True):
            # Skipping some items of a race leaves the others in the order they would have alone.
            slots, own_turns = items.offer(count + len(own) if count and may_draw else 0)
            others = np.flatnonzero(~np.isin(slots, own))[:count]
            drawn.append(slots[others])
            turns.append(own_turns[others])
        if wanted.wants_offer:
            offer = pb.Offer(counts=map(len, drawn), turns=np.concatenate(turns).tobytes())
        elif list(map(len, drawn)) != counts:
            return None
    elif not any(counts):
        drawn = [_NONE] * len(counts)
    elif may_draw:
        slots = items.select(counts, wanted.independent, distinct=False)
        drawn = np.split(slots, np.cumsum(counts[:-1], dtype=np.int64))
    else:
        return None
    in_turn = itertools.chain.from_iterable(zip(wanted.fresh, drawn, strict=True))
    return np.concatenate(list(in_turn)), offer


def offered_rows(wanted: Wanted, offer: pb.Offer) -> Ints | slice:
    """Which of a draw's rows are those of its offer."""
    if wanted.fresh is None:
        return slice(None)
    fresh_so_far = np.cumsum([len(own) for own in wanted.fresh])
    rows: Ints = np.arange(sum(offer.counts)) + fresh_so_far.repeat(offer.counts)
    return rows


class _Cut(NamedTuple):
    """Which steps' windows arrive: those at the positions first, first + stride, and so on."""

    steps: int | None  # from the drawn step to the one that completes it; None for an episode
    stride: int = 1
    first: int = 0

    @classmethod
    def of(cls, window: windows.Window | None, n_steps: int) -> "_Cut":
        if isinstance(window, windows.Episode):
            return cls(None)
        if isinstance(window, windows.Sequence):
            return cls(window.length, window.length, window.burn_in if window.whole else 0)
        if isinstance(window, windows.NStep):
            return cls(n_steps or window.n)
        return cls(1)

    def completed_by(self, episodes: Episodes, numbers: Ints) -> tuple[Ints, Ints]:
        """The indices of the steps that complete a window, and those windows' drawn steps."""
        if self.steps is None:
            return _NONE, _NONE
        rows = np.arange(len(numbers))
        if self.steps == 1:
            return rows, numbers
        if self.stride > 1:
            positions = episodes.labels(numbers)[:, 1]
            rows = np.flatnonzero((positions + 1 - self.first) % self.stride == 0)
        drawn = episodes.follow(numbers[rows], 1 - self.steps, 1).reshape(-1)
        return rows[drawn >= 0], drawn[drawn >= 0]

    def cut_short_by(self, episodes: Episodes, lasts: Ints) -> tuple[Ints, Ints]:
        """As `completed_by`, for the windows that these ends of episodes leave short."""
        if self.steps == 1 or not len(lasts):
            return _NONE, _NONE
        if self.steps is None:
            return np.arange(len(lasts)), episodes.firsts(lasts)
        recent = episodes.follow(lasts, 2 - self.steps, self.steps - 1)
        positions = episodes.labels(lasts)[:, 1:] + np.arange(2 - self.steps, 1)
        is_drawn = (recent >= 0) & ((positions - self.first) % self.stride == 0)
        return is_drawn.nonzero()[0], recent[is_drawn]


class _Finder:
    """Gives a row for each arrival after a mark: its mark, its slot, and its last step's number."""

    def __init__(self, parts: Parts, items: Population, cut: _Cut, after: Mark) -> None:
        self._index = parts.index
        self._episodes = parts.store.episodes
        self._items = items
        self._cut = cut
        self._after = after
        # For each: the newest key at the time, its serial number, and the key of its last step.
        self._late_ends = parts.changes.late_ends.since(after[0])

    def steps_at_once(self, count: int) -> int:
        likely = max(count * self._cut.stride, _FEWEST_STEPS_AT_ONCE)
        return min(likely, _MOST_STEPS_AT_ONCE, limits.WINDOW_STEPS // (self._cut.steps or 1))

    def arrived_with(self, numbers: Ints) -> Ints:
        """For these live steps."""
        step_keys = self._index.numbering.keys(numbers)
        rows, drawn = self._cut.completed_by(self._episodes, numbers)
        if self._cut.steps != 1 and len(numbers):
            (lasts,) = self._episodes.ends(numbers).nonzero()
            lasts = lasts[~np.isin(step_keys[lasts], self._late_ends[:, 2])]
            short_rows, short_drawn = self._cut.cut_short_by(self._episodes, numbers[lasts])
            rows = np.append(rows, lasts[short_rows])
            drawn = np.append(drawn, short_drawn)
        return self._rows(step_keys[rows], np.zeros_like(rows), drawn, numbers[rows])

    def ended_late(self, up_to: Mark) -> Ints:
        """For the ends that came after their last steps, and not after this mark."""
        ends = self._late_ends
        slots, _ = self._index.live_slots(ends[:, 2].copy())
        is_later = _are_after(ends[:, 0], ends[:, 1], np.zeros(len(ends), np.int64), up_to)
        ends = ends[(slots >= 0) & ~is_later]
        lasts = self._index.numbers_of(ends[:, 2].copy())
        rows, drawn = self._cut.cut_short_by(self._episodes, lasts)
        return self._rows(ends[rows, 0], ends[rows, 1], drawn, lasts[rows])

    def _rows(self, arrival_keys: Ints, serials: Ints, drawn: Ints, last_steps: Ints) -> Ints:
        item_keys = self._index.numbering.keys(drawn)
        slots = self._index.slots_of(drawn)
        rows = np.stack([arrival_keys, serials, item_keys, slots, last_steps], axis=1)
        if not len(rows):
            return rows
        is_new = _are_after(arrival_keys, serials, item_keys, self._after)
        found: Ints = rows[is_new & self._items.contains(slots)]
        return found


def _are_after(firsts: Ints, seconds: Ints, thirds: Ints, mark: Mark) -> Bools:
    """Compares the marks that have these numbers with one."""
    first, second, third = mark
    is_later_in_step = (seconds > second) | ((seconds == second) & (thirds > third))
    are_after: Bools = (firsts > first) | ((firsts == first) & is_later_in_step)
    return are_after
