"""What a shard notes as a table is used: its rates, who writes, who waits, and the items' ages.

This runs on every insert and draw, so it does next to nothing until it is asked.
"""

import itertools
import time
from collections import Counter, OrderedDict
from collections.abc import Callable

import numpy as np

from apex_replay_core.arrays import Ints
from apex_replay_core.health import bins
from apex_replay_core.health.rates import Rate
from apex_replay_proto.v1 import monitor_pb2, replay_pb2

_UNBINNED_AGES = 1 << 14
_REMEMBERED_ACTORS = 1 << 16
_LISTED_ACTORS = 1024
_NAME_LENGTH = 80
_FORGET_AFTER_S = 60.0
_REMEMBERED_WAITS = 256
_LISTED_WAITS = 16
_REASON_LENGTH = 400
_LONGEST_WAIT_S = 1e9
# For this long after a client last said that it waits, the shard says that it does.
STILL_WAITING_S = 2.0
_TOTALS = tuple(monitor_pb2.Totals.DESCRIPTOR.fields_by_name)


class Traffic:
    """Owns one table's rates, ages, actors and waiting readers. Only the table's thread uses it."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._inserts = Rate(clock())
        self._draws = Rate(clock())
        self._offsets = Counter[str]()  # what to add to a counter of Stats, to get its total
        self._ages_us = np.empty(_UNBINNED_AGES, np.int64)
        self._unbinned = 0
        self._age_bins = np.zeros(bins.COUNT, np.int64)
        self._age_sum_s = 0.0
        # By id: its name, its params' version, and when it was heard. The longest silent is first.
        self._actors: OrderedDict[int, tuple[str, int, float]] = OrderedDict()
        # By the reader's id: its wait, and when that was heard. The longest silent is first.
        self._waits: OrderedDict[int, tuple[replay_pb2.ReaderWait, float]] = OrderedDict()

    def note_start(self, restored: replay_pb2.Stats) -> None:
        self._offsets.subtract({name: getattr(restored, name) for name in _TOTALS})

    def note_clear(self, before: replay_pb2.Stats) -> None:
        self._offsets.update({name: getattr(before, name) for name in _TOTALS})

    def note_insert(self, items: int) -> None:
        self._inserts.note(items, self._clock())

    def note_draw(self, born_us: Ints, now_s: float) -> None:
        self._draws.note(len(born_us), self._clock())
        if self._unbinned + len(born_us) > _UNBINNED_AGES:
            self._bin_waiting()
        if len(born_us) > _UNBINNED_AGES:
            self._bin(int(now_s * 1e6) - born_us)
        else:
            start = self._unbinned
            self._unbinned += len(born_us)
            np.subtract(int(now_s * 1e6), born_us, self._ages_us[start : self._unbinned])

    def note_actor(self, sender: replay_pb2.Sender) -> None:
        if actor := sender.id:
            name = sender.name[:_NAME_LENGTH]
            self._actors[actor] = (name, sender.params_version, self._clock())
            self._actors.move_to_end(actor)
            self._forget_silent()

    def forget_actor(self, actor: int) -> None:
        self._actors.pop(actor, None)

    def note_wait(self, wait: replay_pb2.ReaderWait) -> None:
        kept = replay_pb2.ReaderWait(reader_id=wait.reader_id, reason=wait.reason[:_REASON_LENGTH])
        if wait.waited_s > 0:  # which NaN is not
            kept.waited_s = min(wait.waited_s, _LONGEST_WAIT_S)
        self._waits[wait.reader_id] = (kept, self._clock())
        self._waits.move_to_end(wait.reader_id)
        if len(self._waits) > _REMEMBERED_WAITS:
            self._waits.popitem(last=False)

    def forget_wait(self, reader_id: int) -> None:
        self._waits.pop(reader_id, None)

    def waits(self) -> list[replay_pb2.ReaderWait]:
        """The longest of the waits that readers have told of just now."""
        since = self._clock() - STILL_WAITING_S
        current = [wait for wait, heard_at in self._waits.values() if heard_at > since]
        return sorted(current, key=lambda wait: -wait.waited_s)[:_LISTED_WAITS]

    def fill_in_counts(self, seen: monitor_pb2.Observation) -> None:
        """Fills in the totals and the ages. `seen` must have its `stats` already."""
        for name in _TOTALS:
            setattr(seen.totals, name, getattr(seen.stats, name) + self._offsets[name])
        self._bin_waiting()
        seen.age_bins.update(bins.sparse(self._age_bins))
        seen.age_sum_s = self._age_sum_s

    def fill_in_activity(self, seen: monitor_pb2.Observation) -> None:
        """Fills in the rates, the actors and the waits."""
        now = self._clock()
        seen.waits.extend(self.waits())
        seen.rates.inserted_per_s = self._inserts.per_s(now)
        seen.rates.sampled_per_s = self._draws.per_s(now)
        if (since_s := self._inserts.since_s(now)) is not None:
            seen.since_insert_s = since_s
        if (since_s := self._draws.since_s(now)) is not None:
            seen.since_sample_s = since_s
        self._forget_silent()
        seen.actor_count = len(self._actors)
        latest = itertools.islice(reversed(self._actors.items()), _LISTED_ACTORS)
        for actor, (name, version, heard_at) in latest:
            sender = seen.actors.add(silent_s=now - heard_at).sender
            sender.id = actor
            sender.name = name
            sender.params_version = version

    def _forget_silent(self) -> None:
        actors = self._actors
        since = self._clock() - _FORGET_AFTER_S
        while len(actors) > _REMEMBERED_ACTORS or (
            actors and next(iter(actors.values()))[2] < since
        ):
            actors.popitem(last=False)

    def _bin_waiting(self) -> None:
        self._bin(self._ages_us[: self._unbinned])
        self._unbinned = 0

    def _bin(self, ages_us: Ints) -> None:
        ages_s = np.maximum(ages_us, 0) / 1e6  # the clock may have been set back
        self._age_bins += np.bincount(bins.places(ages_s), minlength=bins.COUNT)
        self._age_sum_s += float(ages_s.sum())
