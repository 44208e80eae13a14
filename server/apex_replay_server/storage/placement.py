"""Chooses a new shard for each item of a table that is being resharded. It has no I/O."""

import itertools
import secrets
from collections.abc import Mapping

import numpy as np

from apex_replay_core.arrays import Ints
from apex_replay_core.codec.blocks import NAME
from apex_replay_server.table.table_options import ShardPosition

# Each shard gets at least this many pieces, so that the ages of all shards' items are alike.
_PIECES_A_SHARD = 16


class Placement:
    """Owns each new shard's count so far, and where each episode is. One thread uses it."""

    def __init__(self, shards: int, items: int, room: int) -> None:
        """`room` is the items that the limits on bytes allow, over all shards."""
        self.cuts = 0  # of episodes that had to go on at another shard
        self._sizes = np.zeros(shards, np.int64)
        self._planned = np.zeros(shards, np.int64)  # with the rest of the episodes begun there
        positions = [ShardPosition(index, shards) for index in range(shards)]
        self._equal = np.array([each.portion(items) for each in positions])
        self._most = np.array([each.portion(max(items, room)) for each in positions])
        self._piece = max(items // (shards * _PIECES_A_SHARD), 1)
        # By its old shard and name: an episode's new shard and name, and its steps yet to come.
        self._episodes: dict[tuple[int, int], tuple[int, int, int]] = {}

    def of_items(self, count: int) -> Ints:
        """The new shard of each of the next `count` items."""
        shards = np.empty(count, np.int64)
        done = 0
        while done < count:
            shard = int((self._equal - self._sizes).argmax())
            own = min(count - done, self._piece, int(self._equal[shard] - self._sizes[shard]))
            self._sizes[shard] += own
            shards[done : done + own] = shard
            done += own
        return shards

    def of_steps(self, source: int, steps: Ints, lengths: Mapping[int, int]) -> Ints:
        """As `of_items`, for runs of one step each, to which it gives their new names.

        Episodes get new ones since two old shards may have parts of one, which were not linked.
        `lengths` has about the number of steps of each episode of the old shard `source`.
        """
        shards = np.empty(len(steps), np.int64)
        edges = np.flatnonzero(np.diff(steps[:, NAME])) + 1
        for start, stop in itertools.pairwise([0, *edges.tolist(), len(steps)]):
            old = (source, steps.item(start, NAME))
            while start < stop:
                shard, name, left = self._episodes.get(old) or self._begin(lengths.get(old[1], 0))
                if self._sizes[shard] == self._most[shard]:
                    self.cuts += 1
                    self._planned[shard] -= left
                    shard, name, left = self._begin(left)
                own = min(stop - start, int(self._most[shard] - self._sizes[shard]))
                self._sizes[shard] += own
                self._episodes[old] = (shard, name, left - own)
                shards[start : start + own] = shard
                steps[start : start + own, NAME] = name
                start += own
        return shards

    def _begin(self, length: int) -> tuple[int, int, int]:
        shard = int(np.where(self._sizes < self._most, self._planned, np.inf).argmin())
        self._planned[shard] += length
        return shard, secrets.randbits(63), length
