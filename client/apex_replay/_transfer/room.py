"""Whether an import fits into a table, and how much of it the table has afterwards."""

from dataclasses import dataclass, field

import numpy as np

from apex_replay import _scan, _table_calls
from apex_replay._backend import Backend
from apex_replay._table_view import ShardView
from apex_replay._transfer.page import PAGE_BYTES, page_items
from apex_replay_core import keys, names
from apex_replay_core.arrays import Ints
from apex_replay_core.errors import InvalidInput
from apex_replay_proto.v1 import replay_pb2 as pb


def _evicts_oldest(settings: pb.TableSettings) -> bool:
    return settings.evict in ("", names.EVICT_OLDEST)


@dataclass
class ImportNeeds:
    """What an import takes in a table."""

    items: int = 0
    shard_bytes: int = 0  # on the shard that gets the most; 0 if they fit by a wide margin
    page_bytes: list[int] = field(default_factory=list)  # on all shards, for each page


class Room:
    """What the table can take before it pushes an item out, as of the last `refresh`.

    The capacity is for the whole table, and bytes are for each shard. One thread uses it.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self.refresh()

    def refresh(self) -> None:
        self._backend.describe_all(self._backend.guard.deadline())
        self._said = [shard.description for shard in self._backend.view.shards]
        self.size = sum(said.stats.size for said in self._said)
        self._settings = self._backend.view.settings
        self.least_bytes = min(said.free_bytes for said in self._said)

    @property
    def _consent(self) -> str:
        settings = self._settings
        victims = "the oldest items" if _evicts_oldest(settings) else "what `evict` chooses"
        return f"or add --keep-newest (keep_newest=True) to let {victims} go"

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
                f"the import has {rows:,} rows, but table {self._backend.table!r} has room "
                f"for {max(capacity - self.size, 0):,}: it holds {self.size:,} items, and its "
                f"capacity is {capacity:,}. Nothing was imported. Raise the capacity to "
                f"{self.size + rows:,}, {self._consent}."
            )

    def check(self, needs: ImportNeeds, rows: int) -> None:
        self.check_items(needs.items, rows)
        if needs.shard_bytes > self.least_bytes:
            limit = "max_disk_bytes" if self._settings.max_disk_bytes else "max_bytes"
            where = " on one of its shards" if len(self._said) > 1 else ""
            raise InvalidInput(
                f"the import's {needs.items:,} items take {needs.shard_bytes:,} bytes of table "
                f"{self._backend.table!r}{where}, but its {limit} leaves {self.least_bytes:,} "
                f"beside the {self.size:,} items that it holds. Nothing was imported. Raise "
                f"{limit}, {self._consent}."
            )

    def check_page(self, items: int, size_bytes: int) -> None:
        """Just before a page goes in, since other writers may have taken the room."""
        self.refresh()
        free_bytes = sum(said.free_bytes for said in self._said)
        if self.size + items > self._settings.capacity or size_bytes > free_bytes:
            raise InvalidInput(
                f"table {self._backend.table!r} has filled up meanwhile, at {self.size:,} "
                "items, so the import stopped before it would push any out"
            )


class Outcome:
    """Owns the keys of an import's items, as ranges for each shard. One thread uses it.

    Make it once every shard has been described, and before the first insert.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._before = {shard: shard.stats for shard in backend.view.shards}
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
        backend = self._backend
        if backend.view.is_queue or not self.inserted:  # what has left a queue was drawn, not lost
            return self.inserted, 0
        if trims:
            _table_calls.trim(backend, backend.guard.deadline())
        backend.describe_all(backend.guard.deadline())
        removed = sum(shard.stats.trimmed - stats.trimmed for shard, stats in self._before.items())
        if removed and not _evicts_oldest(backend.view.settings):
            kept = self._count_by_scan()
        else:
            kept = sum(self._kept(backend.view.shards[index]) for index in self._ranges)
        return kept, max(removed - (self.inserted - kept), 0)

    def _count_by_scan(self) -> int:
        """The import's items that are left, if they may have gone from anywhere."""
        scan = _scan.Scan(self._backend)
        if scan.schema is None:
            return 0
        smallest = int(np.argmin(scan.schema.field_bytes))
        kept = 0
        for shard, page, _ in scan.pages(page_items(1), PAGE_BYTES, [smallest]):
            edges = [(each.start, each.stop) for each in self._ranges.get(shard, ())]
            kept += int(np.diff(page.keys.searchsorted(np.reshape(edges, (-1, 2)))).sum())
        return kept

    def _kept(self, shard: ShardView) -> int:
        """Items leave a shard oldest first, so its oldest key says which are left."""
        before = self._before[shard]
        now = shard.stats
        ranges = self._ranges[shard.index]
        if now.trimmed == before.trimmed and keys.era_of(now) == keys.era_of(before):
            return sum(map(len, ranges))
        if (schema := self._backend.view.schema) is None:
            return 0
        request = pb.ScanRequest(table=self._backend.table, max_items=1)
        oldest = _scan.read_page(self._backend, shard.index, schema, request).keys
        if not len(oldest):
            return 0
        return sum(len(range(max(r.start, int(oldest[0])), r.stop, r.step)) for r in ranges)
