"""Whether an import fits into a table, and how much of it the table has afterwards."""

from dataclasses import dataclass, field

import numpy as np

from apex_replay._base.core import Core
from apex_replay._remote.link import Link
from apex_replay._remote.sampling import lookup
from apex_replay._transfer import deletion
from apex_replay_core import keys
from apex_replay_core.arrays import Ints
from apex_replay_core.errors import InvalidInput
from apex_replay_proto.v1 import replay_pb2 as pb

_CONSENT = "or add --keep-newest (keep_newest=True) to let the oldest items go"


@dataclass
class Needs:
    """What an import takes in a table."""

    items: int = 0
    shard_bytes: int = 0  # on the shard that gets the most; 0 if they fit by a wide margin
    page_bytes: list[int] = field(default_factory=list)  # on all shards, for each page


class Room:
    """What the table can take before it pushes an item out, as of the last `refresh`.

    The capacity is for the whole table, and bytes are for each shard. One thread uses it.
    """

    def __init__(self, core: Core) -> None:
        self._core = core
        self.refresh()

    def refresh(self) -> None:
        cluster = self._core.cluster
        cluster.describe_all(self._core.deadline())
        self._said = [link.description for link in cluster.shards]
        self.size = sum(said.stats.size for said in self._said)
        self._settings = cluster.settings
        self.least_bytes = min(said.free_bytes for said in self._said)

    def with_extras(self, size_bytes: int, items: int, blocks: int, runs: int) -> int:
        """What blocks of this size take, with a shard's own records of them."""
        said = self._said[0]
        size_bytes += items * said.extra_item_bytes
        return size_bytes + blocks * said.extra_block_bytes + runs * said.extra_run_bytes

    def check_items(self, items: int, rows: int) -> None:
        """`items` are those found so far in files of so many `rows`."""
        capacity = self._settings.capacity
        if items and self.size + items > capacity:
            raise InvalidInput(
                f"the import has {rows:,} rows, but table {self._core.cluster.table!r} has room "
                f"for {max(capacity - self.size, 0):,}: it holds {self.size:,} items, and its "
                f"capacity is {capacity:,}. Nothing was imported. Raise the capacity to "
                f"{self.size + rows:,}, {_CONSENT}."
            )

    def check(self, needs: Needs, rows: int) -> None:
        self.check_items(needs.items, rows)
        if needs.shard_bytes > self.least_bytes:
            limit = "max_disk_bytes" if self._settings.max_disk_bytes else "max_bytes"
            where = " on one of its shards" if len(self._said) > 1 else ""
            raise InvalidInput(
                f"the import's {needs.items:,} items take {needs.shard_bytes:,} bytes of table "
                f"{self._core.cluster.table!r}{where}, but its {limit} leaves {self.least_bytes:,} "
                f"beside the {self.size:,} items that it holds. Nothing was imported. Raise "
                f"{limit}, {_CONSENT}."
            )

    def check_page(self, items: int, size_bytes: int) -> None:
        """Just before a page goes in, since other writers may have taken the room."""
        self.refresh()
        free_bytes = sum(said.free_bytes for said in self._said)
        if self.size + items > self._settings.capacity or size_bytes > free_bytes:
            raise InvalidInput(
                f"table {self._core.cluster.table!r} has filled up meanwhile, at {self.size:,} "
                "items, so the import stopped before it would push any out"
            )


class Outcome:
    """Owns the keys of an import's items, as ranges for each shard. One thread uses it.

    Make it once every shard has been described, and before the first insert.
    """

    def __init__(self, core: Core) -> None:
        self._core = core
        self._before = {link: link.stats for link in core.cluster.shards}
        self._ranges: dict[int, list[range]] = {}
        self.inserted = 0

    def add(self, new_keys: Ints) -> None:
        self.inserted += len(new_keys)
        shards = keys.shards_of(new_keys)
        for shard in np.unique(shards).tolist():
            own = np.sort(new_keys[shards == shard])
            for run in np.split(own, np.flatnonzero(np.diff(own) != keys.STEP) + 1):
                found = range(int(run[0]), int(run[-1]) + 1, keys.STEP)
                self._ranges.setdefault(shard, []).append(found)

    def settle(self, trims: bool) -> tuple[int, int]:
        """How many of the import's items the table has, and how many others have been pushed out.

        With `trims`, the table is first cut to its capacity, as its next trim would do anyway.
        """
        cluster = self._core.cluster
        if cluster.is_queue or not self.inserted:  # what has left a queue was drawn, not lost
            return self.inserted, 0
        if trims:
            deletion.trim(cluster, self._core.deadline())
        cluster.describe_all(self._core.deadline())
        kept = sum(self._kept(cluster.shards[shard]) for shard in self._ranges)
        removed = sum(link.stats.trimmed - stats.trimmed for link, stats in self._before.items())
        return kept, max(removed - (self.inserted - kept), 0)

    def _kept(self, link: Link) -> int:
        """Items leave a shard oldest first, so its oldest key says which are left."""
        cluster, before, ranges = self._core.cluster, self._before[link], self._ranges[link.index]
        if (link.stats.trimmed, keys.era_of(link.stats)) == (before.trimmed, keys.era_of(before)):
            return sum(map(len, ranges))
        if cluster.schema is None:
            return 0
        request = pb.ScanRequest(table=cluster.table, max_items=1)
        oldest = lookup.scan(cluster, link, cluster.schema, request, self._core.deadline()).keys
        if not len(oldest):
            return 0
        return sum(len(range(max(r.start, int(oldest[0])), r.stop, r.step)) for r in ranges)
