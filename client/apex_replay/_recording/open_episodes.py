"""A writer's episodes: which steps follow which, and on which shard they stay. No I/O."""

import hashlib
import heapq
import operator
import os
import secrets
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from apex_replay._deadlines import log
from apex_replay._recording.backlog import MAX_BLOCK_ITEMS
from apex_replay._table_view import ShardView, TableView
from apex_replay._values.convert import shown
from apex_replay._values.episode_names import last_row_of_each
from apex_replay_core import limits
from apex_replay_core.arrays import Bools, Ints
from apex_replay_core.codec.blocks import COUNT, ENDS, NAME, POSITION, RUN_COLUMNS
from apex_replay_core.errors import InvalidInput

_NO_SHARD = -1


class SourcedSteps(NamedTuple):
    """What is known of some steps. Those of one source are next to each other, and in order."""

    names: Sequence[Hashable]  # of the sources: environments, or the names that a user gave
    sources: Ints  # for each step, an index into those
    ends: Bools  # its episode ends with it
    positions: Ints | None = None  # the steps before it in its episode, if that is known


class Placed(NamedTuple):
    runs: Ints  # as in Block.runs, for all of the steps
    shards: Ints  # for each run
    remember: Callable[[], None]  # for when the steps are sure to be sent; safe to repeat


class _Open(NamedTuple):
    name: int
    position: int  # of its next step
    shard: int


class OpenEpisodes:
    """Owns each source's episode that may go on, and the shards' loads. Its caller locks it."""

    def __init__(self, view: TableView[Any]) -> None:
        self._view = view
        self._open: OrderedDict[Hashable, _Open] = OrderedDict()  # the longest unused first
        # The sources that no longer fit there, so that their later steps pass for no first ones.
        # None once they are too many, and any source may be one of them.
        self._begun: set[Hashable] | None = set()
        self._loads: _Loads | None = None
        self._shards: Sequence[ShardView] = ()  # those that the episodes were placed on
        self._shard_count = 0  # theirs, or that of a loaded state

    def place(self, rows: SourcedSteps, seed: bytes | None = None) -> Placed:
        """New episodes get random names. With a `seed`, the same rows get the same ones again."""
        if self._shards is not (now := self._view.shards):
            self._take_shards(now)
        runs, sources = _runs_of(rows, seed or os.urandom(16))
        shards = np.full(len(runs), _NO_SHARD)
        (lasts,) = _is_last_of_source(sources).nonzero()
        firsts = _firsts(lasts)
        names = [rows.names[source] for source in sources[firsts].tolist()]
        earlier = [self._open.get(name) for name in names]
        if known := [(run, *own) for run, own in zip(firsts.tolist(), earlier, strict=True) if own]:
            found = np.array(known)
            if rows.positions is not None:
                found = found[runs[found[:, 0], POSITION] == found[:, 2]]
            runs[found[:, 0], :COUNT] = found[:, 1:3]
            shards[found[:, 0]] = found[:, 3]
        if rows.positions is None and self._begun != set():
            is_lost = [name not in self._open and self._may_have_begun(name) for name in names]
            runs[firsts[is_lost], POSITION] = 1
        if len(self._shards) > 1:
            self._loads = self._loads or _Loads(self._view, self._shards, self._open.values())
            self._loads.assign(runs, shards, [own for own in earlier if own], lasts)
        else:
            shards[:] = 0
        later = list(zip(names, runs[lasts].tolist(), shards[lasts].tolist(), strict=True))

        def remember() -> None:
            for source, (name, position, count, ends), shard in later:
                self._open.pop(source, None)
                if not ends:
                    self._open[source] = _Open(name, position + count, shard)
            if self._begun:
                self._begun.difference_update(names)
            while len(self._open) > limits.OPEN_EPISODES_OF_CLIENT:
                self._forget_longest_unused()

        return Placed(runs, shards, remember)

    def to_end(self, lengths: Iterable[tuple[Hashable, int]]) -> dict[int, list[tuple[int, int]]]:
        """By shard, the name and length of each source's open episode, if it has this length."""
        if self._shards is not (now := self._view.shards):
            self._take_shards(now)
        found: dict[int, list[tuple[int, int]]] = {}
        for source, length in lengths:
            own = self._open.get(source)
            if own and own.position == length and own.shard != _NO_SHARD:
                found.setdefault(own.shard, []).append((own.name, length))
        return found

    def open_among(self, sources: Iterable[Hashable]) -> set[Hashable]:
        return {each for each in sources if each in self._open or self._may_have_begun(each)}

    def note_failure(self, rows: SourcedSteps, were_open: set[Hashable]) -> None:
        """Any of these steps may be stored, and their caller may send them again or go on.

        So a later step of such an episode is linked to no earlier one, and does not have the
        position 0 either. Only a source that these steps begin and end starts afresh.
        """
        last_rows = last_row_of_each(rows.sources)
        sources = [rows.names[source] for source in rows.sources[last_rows].tolist()]
        for source, has_ended in zip(sources, rows.ends[last_rows].tolist(), strict=True):
            self._open.pop(source, None)
            if source in were_open or not has_ended:
                self._open[source] = _Open(secrets.randbits(63), 1, _NO_SHARD)
        self._loads = None

    def state(self) -> dict[str, Any]:
        return {
            "shards": self._shard_count,
            "open": [[source, *own] for source, own in self._open.items()],
            "begun": None if self._begun is None else list(self._begun),
        }

    def load(self, state: Any) -> None:
        """Replaces the open episodes. For a damaged state, it raises and changes nothing."""
        try:
            shards = operator.index(state["shards"])
            found = OrderedDict((source, _checked(own, shards)) for source, *own in state["open"])
            forgotten = state.get("begun", [])  # which the first states of version 1 lack
            begun = None if forgotten is None else set(forgotten)
        except (AttributeError, LookupError, TypeError, ValueError):
            raise InvalidInput(
                f"the state's episodes are {shown(state)}, which is not as state_dict() made them"
            ) from None
        self._open = found
        self._begun = begun
        self._shards = ()
        self._shard_count = shards

    def _may_have_begun(self, source: Hashable) -> bool:
        return self._begun is None or source in self._begun

    def _forget_longest_unused(self) -> None:
        source, own = next(iter(self._open.items()))
        if self._begun is not None and len(self._begun) < limits.BEGUN_EPISODES_OF_CLIENT:
            self._begun.add(source)
        elif self._begun is not None:
            self._begun = None
            log.warning(
                "this client has left over %s episodes of table %r unfinished, and can no longer "
                "tell which steps are first ones, so Episode will draw none that it begins from "
                "now on. Other windows are not affected. End episodes with last=True.",
                f"{limits.OPEN_EPISODES_OF_CLIENT + limits.BEGUN_EPISODES_OF_CLIENT:,}",
                self._view.table,
            )
        del self._open[source]
        if self._loads:
            self._loads.count_open(own.shard, own.position, -1)

    def _take_shards(self, shards: Sequence[ShardView]) -> None:
        """A reshard has moved the episodes' earlier steps, so each goes on at any new shard."""
        # Episodes that began before the service was found are on shard 0, and stay there.
        if self._shards or self._shard_count not in (0, len(shards)):
            for source, own in list(self._open.items()):
                self._open[source] = own._replace(shard=_NO_SHARD)
        self._loads = None
        self._shards = shards
        self._shard_count = len(shards)


def _checked(saved: list[Any], shards: int) -> _Open:
    own = _Open(*map(operator.index, saved))
    fits = -(2**63) <= own.name < 2**63 and 0 < own.position < 2**62
    if not (fits and _NO_SHARD <= own.shard < max(shards, 1)):
        raise ValueError(own)
    return own


def _runs_of(rows: SourcedSteps, seed: bytes) -> tuple[Ints, Ints]:
    """Runs that each start an episode under a new name, and their sources."""
    is_last = _is_last_of_source(rows.sources) | rows.ends
    if rows.positions is not None:
        is_last[:-1] |= rows.positions[1:] - rows.positions[:-1] != 1
    (lasts,) = is_last.nonzero()
    firsts = _firsts(lasts)
    runs = np.zeros((len(lasts), RUN_COLUMNS), np.int64)
    sources = rows.sources[lasts]
    names = hashlib.shake_128(seed + sources.tobytes()).digest(8 * len(lasts))
    runs[:, NAME] = np.frombuffer(names, np.int64)
    runs[:, COUNT] = lasts + 1 - firsts
    runs[:, ENDS] = rows.ends[lasts]
    if rows.positions is not None:
        runs[:, POSITION] = rows.positions[firsts]
    return runs, sources


def _is_last_of_source(sources: Ints) -> Bools:
    return np.concatenate([sources[1:] != sources[:-1], [True]])


def _firsts(lasts: Ints) -> Ints:
    """Of stretches that lie side by side from 0."""
    return np.concatenate([[0], lasts[:-1] + 1])


def next_of(shard: int, usable: Sequence[int]) -> int:
    """The shard itself, or else the one that takes all of its episodes in its place."""
    return min(usable, key=lambda other: (other < shard, other))


class _Loads:
    """Owns the steps that each shard has been given, and those that its open episodes have."""

    def __init__(
        self, view: TableView[Any], shards: Sequence[ShardView], episodes: Iterable[_Open]
    ) -> None:
        self._view = view
        count = len(shards)
        # Writers that each send little would otherwise leave the shards uneven by chance.
        inserted = np.array([shard.stats.inserted for shard in shards])
        fewest = min((shard.stats.inserted for shard in view.live()), default=0)
        self._given = (inserted - fewest).clip(0, MAX_BLOCK_ITEMS)
        self._open_episodes, self._open_steps = np.zeros((2, count), np.int64)
        self._ended_episodes = self._ended_steps = 0
        self._turn = int.from_bytes(os.urandom(2)) % count  # the first of equals
        for own in episodes:
            self.count_open(own.shard, own.position, 1)

    def count_open(self, shard: int, steps: int, sign: int) -> None:
        if shard != _NO_SHARD:
            self._open_episodes[shard] += sign
            self._open_steps[shard] += sign * steps

    def assign(self, runs: Ints, shards: Ints, replaced: list[_Open], lasts: Ints) -> None:
        """Fills in `shards`. Each of `lasts` takes the place of its source's open episode."""
        count = len(self._given)
        # The view may have just taken more shards, which the next call will follow.
        live = [shard.index for shard in self._view.live() if shard.index < count]
        live = live or list(range(count))
        for down in set(range(count)).difference(live):
            shards[shards == down] = next_of(down, live)
            # Once it is back, it gets its part from then on, not all that it missed.
            self._given[down] = max(self._given[down], self._given[live].min())
        for own in replaced:
            self.count_open(own.shard, own.position, -1)
        lengths = runs[:, POSITION] + runs[:, COUNT]
        has_ended = runs[:, ENDS] > 0
        self._ended_episodes += int(has_ended.sum())
        self._ended_steps += int(lengths[has_ended].sum())
        stays_open = np.zeros(len(runs), np.bool_)
        stays_open[lasts] = ~has_ended[lasts]
        is_new = shards == _NO_SHARD
        self._count(runs[~is_new], shards[~is_new], stays_open[~is_new])
        if is_new.any():
            # An open episode counts for as long as it is likely to get. Otherwise all those that
            # start together would go to one shard.
            likely = max(
                self._ended_steps / max(self._ended_episodes, 1),
                self._open_steps.sum() / max(self._open_episodes.sum(), 1),
                lengths[stays_open].max(initial=0),
            )
            loads = self._given + (self._open_episodes * likely - self._open_steps).clip(0)
            heap = sorted((loads.item(s), (s - self._turn) % count, s) for s in live)
            chosen = []
            for cost in np.where(stays_open, likely, runs[:, COUNT])[is_new].tolist():
                load, turn, shard = heap[0]
                heapq.heapreplace(heap, (load + cost, turn, shard))
                chosen.append(shard)
            shards[is_new] = chosen
            self._count(runs[is_new], shards[is_new], stays_open[is_new])

    def _count(self, runs: Ints, shards: Ints, stays_open: Bools) -> None:
        np.add.at(self._given, shards, runs[:, COUNT])
        np.add.at(self._open_episodes, shards, stays_open)
        np.add.at(self._open_steps, shards, (runs[:, POSITION] + runs[:, COUNT]) * stays_open)
