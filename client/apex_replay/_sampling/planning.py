"""Plans how many rows of a round's batches each shard is asked for. No I/O."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from apex_replay._sampling import arrivals, splitting
from apex_replay._sampling.reader import Reader, Spec
from apex_replay._sampling.supply import Memory
from apex_replay._table_view import ShardView, has_several_distributions
from apex_replay_core.arrays import Ints
from apex_replay_proto.v1 import replay_pb2 as pb


class Merge(NamedTuple):
    """Each of these shards offers a whole batch, and the best of all the offers are kept."""

    columns: slice
    sizes: Ints  # the rows to keep, for each batch


class Plan:
    """Its arrays have a row for each batch, and a column for each shard of each table.

    A shard's rows of a batch are its fresh ones, and then those that it draws.
    """

    def __init__(
        self,
        reader: Reader,
        shards: Sequence[ShardView],
        memories: list[Memory],
        spec: Spec,
        batches: int,
    ) -> None:
        self.counts = np.full((batches, len(shards)), spec.batch_size)  # that the batches expect
        self.fresh: Ints | None = None  # those of `counts` that are fresh, if any are
        self.merges: list[Merge] = []
        self.fractions = np.ones(len(shards))  # of its memory's drawn rows
        self.allows_massless = [True] * len(shards)
        self._reader = reader
        self._shards = shards
        self._spec = spec
        if batches and (len(shards) > 1 or spec.fresh_first):
            self._split(memories, batches)

    def asked(self) -> Ints:
        """The `counts` of the requests. They are more than the batches need, if shards offer."""
        if not self.merges:
            return self.counts
        asked = self.counts.copy()
        for columns, sizes in self.merges:
            asked[:, columns] = self.fresh_in(columns) + sizes[:, None]
        return asked

    def fresh_in(self, columns: slice = slice(None)) -> Ints:
        if self.fresh is None:
            return np.zeros_like(self.counts[:, columns])
        return self.fresh[:, columns]

    def _split(self, memories: list[Memory], batches: int) -> None:
        spec = self._spec
        sizes = np.full((batches, 1), spec.batch_size)
        if len(memories) > 1:
            shares = np.array([memory.share for memory in memories])
            sizes = splitting.rounded(shares, sizes[:, 0], self._reader.rng)
        self.counts[:] = 0
        for memory, own_sizes in zip(memories, sizes.T, strict=True):
            if spec.fresh_first:
                own_sizes = own_sizes - self._plan_fresh(memory, own_sizes)
            if len(self._shards) == 1:
                self.counts[:, 0] = own_sizes
            else:
                self._plan_draws(memory, own_sizes)
        if self.fresh is not None:
            self.counts += self.fresh

    def _plan_fresh(self, memory: Memory, sizes: Ints) -> Ints:
        """Returns how many rows of each batch are fresh."""
        waiting = self._reader.waiting(memory, self._spec)
        if not waiting or not any(map(len, waiting)):
            return np.zeros_like(sizes)
        fresh = arrivals.share_out(waiting, sizes)
        if self.fresh is None:
            self.fresh = np.zeros_like(self.counts)
        self.fresh[:, memory.columns] = fresh
        totals: Ints = fresh.sum(axis=1)
        return totals

    def _plan_draws(self, memory: Memory, sizes: Ints) -> None:
        spec = self._spec
        reader = self._reader
        columns = memory.columns
        shards = self._shards[columns]
        stats = [reader.supply.drawable(shard, spec) for shard in shards]
        if any(has_several_distributions(table.shards) for table in memory.tables):
            reader.warn(
                "laws",
                "the shards have different sampling options; until they agree, each gives its "
                "share of a batch by its size, and `probability` and `weight` allow for that",
            )
            stats = [pb.Stats(size=s.size, mass=s.size if s.mass else 0) for s in stats]
        if not any(each.size for each in stats):  # as another thread has just heard
            stats = [pb.Stats(size=1)] * len(stats)
        is_distinct = memory.is_distinct(spec)
        if is_distinct:
            is_merged = len(shards) > 1 and self._needs_offers(columns)
        else:
            is_one_batch = len(sizes) == 1 and len(shards) > 1
            is_merged = is_one_batch and reader.supply.is_drained_fast(memory, spec)
        replace = is_merged or not is_distinct
        split = splitting.split(stats, sizes, spec.stratified, replace, reader.rng)
        counts = split.counts
        if is_merged and sizes.any():
            self.merges.append(Merge(columns, sizes))
        elif memory.has_use_limit:
            room = reader.supply.room(memory, spec) - self.fresh_in(columns).sum(axis=0)
            counts = splitting.within(room, counts, split.fractions, reader.rng)
        self.counts[:, columns] = counts
        self.fractions[columns] = split.fractions
        self.allows_massless[columns] = [split.is_massless] * len(shards)

    def _needs_offers(self, columns: slice) -> bool:
        """Distinct items can be split by the shards' sizes only if they are all equally likely."""
        if self.fresh is not None and self.fresh[:, columns].any():
            return True
        stats = [shard.stats for shard in self._shards[columns]]
        return any(each.is_ordered or not each.has_unit_masses for each in stats)
