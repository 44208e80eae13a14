"""Works out which row of which batch each item that the shards sent goes to. No I/O."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from apex_replay._sampling import splitting
from apex_replay._sampling.planning import Merge, Plan
from apex_replay_core.arrays import Array, Ints, from_bytes
from apex_replay_core.errors import InvalidInput
from apex_replay_proto.v1 import replay_pb2 as pb


class Placement(NamedTuple):
    """The items that were *sent* are those of each shard in turn, batch after batch."""

    sent: list[int]  # by shard
    taken: Ints  # (batches, shards): those that the batches keep, which are each shard's first
    # For each item, its row among all the batches. One that is not kept has a row of its own past
    # their end. None if the items are in order as they are.
    rows: Ints | None
    total: int  # the rows of all the batches

    def in_rows(self, values: Array) -> Array:
        placed = np.empty_like(values)
        placed[slice(None) if self.rows is None else self.rows] = values
        return placed[: self.total]


def has_enough(merge: Merge, heads: Sequence[pb.SampleResponse]) -> bool:
    """Whether the offers fill every batch."""
    return bool((_offered(merge, heads).sum(axis=1) >= merge.sizes).all())


def place(
    plan: Plan,
    heads: Sequence[pb.SampleResponse],
    arrived_us: Sequence[Ints],
    rng: np.random.Generator,
) -> Placement:
    """`arrived_us` has the times of each shard's fresh items, if the plan has any."""
    counts = plan.counts
    sent = counts.sum(axis=0).tolist()
    if len(heads) == 1:  # a lone shard has put its own in order
        return Placement(sent, counts, None, sent[0])
    if plan.fresh is None and not plan.merges:
        return Placement(sent, counts, splitting.destinations(counts, rng), sum(sent))
    return _Items(plan, heads, arrived_us).placed(rng)


class _Items:
    """Has an entry in each array for every item that was sent."""

    def __init__(
        self, plan: Plan, heads: Sequence[pb.SampleResponse], arrived_us: Sequence[Ints]
    ) -> None:
        fresh = plan.fresh_in()
        counts = plan.counts.copy()
        for merge in plan.merges:
            counts[:, merge.columns] = fresh[:, merge.columns] + _offered(merge, heads)
        batches, shards = counts.shape
        lengths = counts.T.reshape(-1)
        self._plan = plan
        self._sent = counts.sum(axis=0).tolist()
        self._shard = np.arange(shards).repeat(self._sent)
        self._batch = np.tile(np.arange(batches), shards).repeat(lengths)
        rank = np.arange(lengths.sum()) - (lengths.cumsum() - lengths).repeat(lengths)
        self._is_fresh = rank < fresh[self._batch, self._shard]
        self._born_us = np.zeros(len(rank), np.int64)
        self._turn = np.zeros(len(rank))
        if plan.fresh is not None:
            times = zip(arrived_us, fresh.sum(axis=0), strict=True)
            self._born_us[self._is_fresh] = np.concatenate([own[:count] for own, count in times])
        for merge in plan.merges:
            offered = self._offered_in(merge)
            offers = [head.offer for head in heads[merge.columns]]
            turns = b"".join(offer.turns for offer in offers)
            born_us = b"".join(offer.born_us for offer in offers)
            self._turn[offered] = from_bytes("turns", turns, np.float64, len(offered))
            self._born_us[offered] = from_bytes("born_us", born_us, np.int64, len(offered))

    def placed(self, rng: np.random.Generator) -> Placement:
        """In each batch, fresh rows come first. The rest are shuffled, unless one merge has all."""
        plan = self._plan
        is_kept = np.ones(len(self._shard), np.bool_)
        order = rng.random(len(is_kept))
        for merge in plan.merges:
            offered = self._offered_in(merge)
            batch = self._batch[offered]
            best = np.lexsort((-self._born_us[offered], self._turn[offered], batch))
            # A shard's items must keep their order even if its clock was set back, since under
            # max_uses it takes back the last ones.
            best[self._shard[offered[best]].argsort(kind="stable")] = np.arange(len(best))
            batch = batch[best]
            rank = np.arange(len(best)) - batch.searchsorted(batch)
            is_kept[offered[best]] = rank < merge.sizes[batch]
            if merge.columns == slice(0, len(self._sent)):
                order[offered[best]] = rank
        order[self._is_fresh] = self._born_us[self._is_fresh]
        sources = np.lexsort((order, ~self._is_fresh, self._batch, ~is_kept))
        rows = np.empty_like(sources)
        rows[sources] = np.arange(len(sources))
        taken = np.zeros_like(plan.counts)
        np.add.at(taken, (self._batch[is_kept], self._shard[is_kept]), 1)
        return Placement(self._sent, taken, rows, int(taken.sum()))

    def _offered_in(self, merge: Merge) -> Ints:
        is_own = (self._shard >= merge.columns.start) & (self._shard < merge.columns.stop)
        return np.flatnonzero(is_own & ~self._is_fresh)


def _offered(merge: Merge, heads: Sequence[pb.SampleResponse]) -> Ints:
    """(batches, shards)."""
    counts = [list(head.offer.counts) for head in heads[merge.columns]]
    if any(len(own) != len(merge.sizes) for own in counts):
        raise InvalidInput("a shard has answered without an offer for each batch; upgrade it")
    return np.array(counts, np.int64).T
