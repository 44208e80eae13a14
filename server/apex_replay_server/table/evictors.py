"""Evictors: the rules for which items leave a table that has too many.

The capacity, max_bytes and the shard's budget each say only how many items must go. They all end in
`Parts.evict`, which asks the table's evictor which ones. A new rule is a class in this file, and a
line in `evictor_for`.

Items that are hidden, since a reader holds their last use, are not counted and not chosen.
"""

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

import numpy as np

from apex_replay_core import names
from apex_replay_core.arrays import Ints
from apex_replay_core.codec.schema import Schema
from apex_replay_core.errors import InvalidInput
from apex_replay_proto.v1 import replay_pb2 as pb
from apex_replay_server.table.followers import Follower
from apex_replay_server.table.ranking import RANKING_ITEM_BYTES, Ranking
from apex_replay_server.table.views import View

if TYPE_CHECKING:
    from apex_replay_server.table.parts import Parts

_MOST_HYPERGEOMETRIC = 10**9  # NumPy's limit
_LEAST_FOR_BYTES = 1 / 16  # of the items


class Evictor(Follower):
    """A table makes a new one when it is cleared, and when it takes other options."""

    item_bytes: ClassVar[int] = 0  # the memory that it holds for each item

    def victims(self, items: View, count: int) -> range | Ints:
        """The numbers of the `count` items that leave now. The table has at least so many.

        A range must begin at the oldest item, and costs the least to remove. An array must rise.
        The choice must follow from the items, the table's counters and its generator alone.
        """
        raise NotImplementedError

    def count_for_bytes(self, items: View, count: int) -> int:
        """How many items are to leave, if a limit on bytes has no room for `count`.

        Their bytes are freed only by a compaction, which is too much work for a few.
        """
        return max(count, int(_LEAST_FOR_BYTES * items.size))


class Oldest(Evictor):
    """The only one whose victims can leave before the items that push them out are stored."""

    def victims(self, items: View, count: int) -> range:
        index = items.index
        if not (hidden := len(index) - items.size):
            return index.oldest(count)
        numbers = index.oldest(count + hidden)
        shown = _shown(items, np.arange(numbers.start, numbers.stop))
        return range(numbers.start, shown.item(count)) if count < len(shown) else numbers

    def count_for_bytes(self, items: View, count: int) -> int:
        return count


class LowestPriority(Evictor):
    """Of equal priorities, the oldest leaves first."""

    item_bytes = RANKING_ITEM_BYTES

    def __init__(self, parts: "Parts") -> None:
        self._parts = parts
        self._index = parts.index
        self._ranking = Ranking(self._index)
        self._ranking.release_memory()  # which gives it huge pages
        self.add(self._index.slots_of(self._index.live_among(self._index.span)))

    def victims(self, items: View, count: int) -> Ints:
        if not (hidden := len(self._index) - items.size):
            return self._ranking.first_numbers(count)
        slots = self._ranking.first(count + hidden)
        return np.sort(_shown(items, self._index.numbers_at(slots))[:count])

    def add(self, slots: Ints) -> None:
        self.note_priorities(slots)

    def note_priorities(self, slots: Ints) -> None:
        self._ranking.set(slots, self._parts.views.of_all.tree.priorities(slots))

    def remove(self, oldest: range) -> None:
        self._ranking.remove(oldest)

    def delete(self, slots: Ints) -> None:
        self._ranking.delete(slots)

    def move(self, slots: Ints, new_slots: Ints) -> None:
        self._ranking.move(slots, new_slots)

    def resize(self, old_slots: Sequence[range]) -> None:
        self._ranking.resize(old_slots)

    def release_memory(self) -> None:
        self._ranking.release_memory()


class Reservoir(Evictor):
    """Keeps a uniform sample of all the items that were ever inserted.

    The *old* items are such a sample of the `reservoir_seen` items from before the last eviction.
    A sample of those and the *new* ones has a hypergeometric number of new ones, and the rest is a
    uniform part of the old. If too few old ones are left for that, as after a deletion or with a
    higher capacity, new ones fill the room.
    """

    def __init__(self, parts: "Parts") -> None:
        self._parts = parts
        self._has_evicted = False  # under the present options

    def victims(self, items: View, count: int) -> Ints:
        self._has_evicted = True
        parts = self._parts
        counters = parts.counters
        old_numbers, new = self._old_and_new(items)
        old = items.size - len(new)
        kept = items.size - count
        seen = max(counters.reservoir_seen, old)
        if seen + len(new) < _MOST_HYPERGEOMETRIC:
            kept_new = int(parts.rng.hypergeometric(len(new), seen, kept))
        else:  # with the same mean
            kept_new = int(parts.rng.binomial(len(new), kept / (seen + len(new))))
        kept_new = min(max(kept_new, kept - old), kept)
        counters.reservoir_seen = seen + len(new)
        counters.reservoir_key = items.index.next_key
        of_new = parts.rng.choice(new, len(new) - kept_new, replace=False)
        of_old = self._any_of(items, old_numbers, count - len(of_new))
        return np.sort(np.append(of_old, of_new))

    def count_for_bytes(self, items: View, count: int) -> int:
        """Such a limit frees more than it must, and new items must not keep that room."""
        new = len(self._old_and_new(items)[1])
        # The limit may have risen if the options are new, or if the table has doubled.
        if self._has_evicted and 2 * new <= items.size:
            count = max(count, new)
        return super().count_for_bytes(items, count)

    def _old_and_new(self, items: View) -> tuple[range, Ints]:
        """The part of the span that has the old items, and the numbers of the new ones."""
        span = items.index.span
        first_new = items.index.numbering.first_from(self._parts.counters.reservoir_key)
        first_new = min(max(first_new, span.start), span.stop)
        return range(span.start, first_new), _shown(items, np.arange(first_new, span.stop))

    def _any_of(self, items: View, numbers: range, count: int) -> Ints:
        """A uniform sample of the items among these numbers, with no look at all the others."""
        found = np.zeros(0, np.int64)
        tries = count
        while len(found) < count:
            tries = min(2 * tries + 16, len(numbers))
            positions = self._parts.rng.choice(len(numbers), tries, replace=False)
            found = _shown(items, numbers.start + positions)
        return found[:count]


def _shown(items: View, numbers: Ints) -> Ints:
    """Those of these numbers of the span that are neither holes nor hidden."""
    shown: Ints = numbers[items.contains(items.index.slots_of(numbers))]
    return shown


_EVICTORS: dict[str, type[LowestPriority | Reservoir]] = {
    names.EVICT_PRIORITY: LowestPriority,
    names.EVICT_RESERVOIR: Reservoir,
}


def check(settings: pb.TableSettings, schema: Schema) -> None:
    """Refuses a rule that these items cannot have."""
    if schema.has_episodes and settings.evict in _EVICTORS:
        raise InvalidInput(
            f"evict is {settings.evict!r}, which would cut holes in episodes, so steps take only "
            f"{names.EVICT_OLDEST!r}; use that, or store whole items, as an Actor or a "
            "SequenceActor does"
        )


def item_bytes(settings: pb.TableSettings) -> int:
    return _EVICTORS.get(settings.evict, Oldest).item_bytes


def evictor_for(settings: pb.TableSettings, parts: "Parts") -> Evictor | None:
    """With None, no limit ever removes an item."""
    if settings.sampler == names.QUEUE:
        return None
    kind = _EVICTORS.get(settings.evict)
    return kind(parts) if kind else Oldest()
