"""An epoch: each item that a table has at the start, once, in shuffled batches.

The keys are listed at the start, and each batch is fetched when it is asked for. So a batch has the
items' values as they are then, and none that has gone meanwhile.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from apex_replay import _get
from apex_replay._backend import Backend
from apex_replay._batch import Batch, finish_window, with_weights
from apex_replay._sampling.columns import Recycler
from apex_replay._sampling.rounds import Drawn
from apex_replay._values.convert import whole_option
from apex_replay._windows import Hindsight, Window, window_at
from apex_replay_core import filters, limits, windows
from apex_replay_core import keys as key_rules
from apex_replay_core.arrays import Ints, from_bytes
from apex_replay_core.codec.selection import select
from apex_replay_core.errors import InvalidInput, ReplayError
from apex_replay_proto.v1 import replay_pb2 as pb

_MAX_WORLD_SIZE = 1 << 20


class Part(NamedTuple):
    """Which of an epoch's items one caller gets, and in which order."""

    seed: int | None
    rank: int
    world_size: int

    @classmethod
    def checked(cls, seed: Any, rank: Any, world_size: Any) -> "Part":
        world_size = whole_option("world_size", world_size, 1, _MAX_WORLD_SIZE)
        rank = whole_option("rank", rank, 0, world_size - 1)
        if seed is not None:
            return cls(whole_option("seed", seed, 0, 2**64 - 1), rank, world_size)
        if world_size > 1:
            raise InvalidInput(
                f"world_size is {world_size}, but with no seed the ranks' parts would overlap; "
                "give every rank the same seed, such as the number of the epoch"
            )
        return cls(None, rank, world_size)


class Epoch:
    """Owns one rank's keys, which it lists when it is made. One thread uses it.

    It needs every shard, since a part of the table would pass for all of it.
    """

    def __init__(
        self,
        backend: Backend,
        part: Part,
        window: Window | None,
        where: filters.Where | None,
        fields: tuple[str, ...],
    ) -> None:
        self._backend = backend
        self._window = window
        self._where = where
        self._fields = fields
        self._recycler = Recycler()
        cut = window_at(window, None)
        backend.describe_all(backend.guard.deadline())
        if schema := backend.view.schema:  # so that a wrong name is refused at the call
            whole = windows.schema_of(schema, cut) if cut else schema
            if fields:
                select(whole, fields)
        at_start = [shard.stats for shard in backend.view.shards]
        self._shard_count = len(at_start)
        by_shard = [self._list(index, stats.next_key, cut) for index, stats in enumerate(at_start)]
        keys = np.concatenate(by_shard)
        self._size = len(keys)
        self._largest_part = len(keys)
        if part.world_size > 1:
            eras = np.repeat([key_rules.era_of(s) for s in at_start], [len(k) for k in by_shard])
            ranks = _ranks_of((keys - eras) // key_rules.STEP, key_rules.shards_of(keys), part)
            self._largest_part = int(np.bincount(ranks, minlength=1).max())
            keys = keys[ranks == part.rank]
        np.random.default_rng(part.seed).shuffle(keys)
        self._keys = keys
        self._keeps_empty_batches = part.world_size > 1  # or the ranks would fall out of step

    def batches(self, batch_size: int) -> Iterator[Batch]:
        count = -(-self._largest_part // batch_size)
        start = 0
        for size in _batch_sizes(len(self._keys), count, batch_size):
            batch = self._fetch(self._keys[start : start + size])
            start += size
            if len(batch) or self._keeps_empty_batches:
                yield batch

    def _list(self, shard: int, stop_key: int, cut: windows.Window | None) -> Ints:
        backend = self._backend
        request = pb.ScanRequest(
            table=backend.table,
            max_items=limits.REQUEST_ITEMS,
            keys_only=True,
            where=filters.to_proto(self._where),
            window=windows.to_proto(cut) if cut else None,
        )
        pages = []
        while True:
            page = backend.read(shard, request, _keys_in, backend.guard.deadline())
            pages.append(page[: page.searchsorted(stop_key)])
            if len(pages[-1]) < request.max_items:
                return np.concatenate(pages)
            request.from_key = int(page[-1]) + key_rules.STEP

    def _fetch(self, keys: Ints) -> Batch:
        backend = self._backend
        guard = backend.guard
        guard.check()
        got = _get.get(
            backend,
            keys,
            self._recycler,
            guard.deadline(),
            self._window,
            self._fields,
            self._where,
            skips_gone=True,
        )
        if len(backend.view.shards) != self._shard_count:
            raise ReplayError("a reshard has changed all keys during the epoch; start another")
        ones = np.ones(len(got.keys))
        chances = ones / self._size
        drawn = Drawn(got.keys, ones, chances, got.priorities, got.data, step_key=got.step_key)
        if not isinstance(self._window, Hindsight):  # `get` has relabelled already
            finish_window(drawn, self._window)
        return with_weights(drawn, ones.astype(np.float32), backend.tables)


def _keys_in(head: pb.GetResponse, _: object) -> Ints:
    return from_bytes("keys", head.keys, np.int64)


def _ranks_of(numbers: Ints, shards: Ints, part: Part) -> Ints:
    """Deals each `world_size` neighbours out to the ranks, starting at one that the seed picks.

    An item's rank follows from its own number alone. So the parts are disjoint even if the table
    changes between the starts of two ranks, as they would not be if they were cut from one shuffle.
    """
    groups = (numbers // part.world_size * key_rules.STEP + shards).astype(np.uint64)
    for odd in np.random.default_rng(part.seed).integers(2**64, size=3, dtype=np.uint64) | 1:
        groups = (groups + odd) * odd
        groups ^= groups >> np.uint64(32)
    firsts = (groups % np.uint64(part.world_size)).astype(np.int64)
    ranks: Ints = (numbers + firsts) % part.world_size
    return ranks


def _batch_sizes(items: int, count: int, batch_size: int) -> list[int]:
    """`count` sizes that add up to `items`. They are full, but for the last few."""
    full = items // batch_size
    if -(-items // batch_size) < count:  # another rank has more, and no batch need be empty for it
        full = max(min(full - 1, (items - count) // max(batch_size - 1, 1)), 0)
    others = count - full
    left = items - full * batch_size
    return [batch_size] * full + [(left + index) // others for index in reversed(range(others))]
