"""Reads all of a table's items, oldest first."""

from collections.abc import Callable, Iterator

from apex_replay._client import Client
from apex_replay._connection.link import Link
from apex_replay._inputs import nests
from apex_replay._sampling import lookup
from apex_replay_proto import keys
from apex_replay_proto.arrays import Array
from apex_replay_proto.codec.schema import Schema
from apex_replay_proto.errors import InvalidInput, ReplayError

_PAGE_BYTES = 16 << 20
_PAGE_ITEMS = 1 << 16
# With several shards, a file keeps their items in order only page by page.
_PAGES_A_SHARD = 64


def page_items(schema: Schema) -> int:
    return max(min(_PAGE_BYTES // schema.item_bytes, _PAGE_ITEMS), 1)


class Export:
    """Owns the shards' stats at the start, which say what is exported. One thread uses it.

    It needs every shard, since a part would pass for all.
    """

    def __init__(self, client: Client) -> None:
        self._client, cluster, deadline = client, client._cluster, client._core.deadline()
        cluster.find(deadline)
        answered: list[Link] = []
        while len(answered) < len(cluster.shards):
            cluster.wait_for_all(cluster.shards, deadline)
            answered = cluster.describe(cluster.shards, deadline)
        self._stats = {link: link.stats for link in answered}
        self.size = sum(stats.size for stats in self._stats.values())
        if cluster.schema is None or not self.size:
            raise InvalidInput(f"table {cluster.table!r} is empty, so there is nothing to export")
        self.schema = cluster.schema

    def pages(self, report: Callable[[int], None]) -> Iterator[list[Array]]:
        """Each has the fields, then the priorities, then any episodes' names and positions.

        `report` is told the items so far.
        """
        cluster, done = self._client._cluster, 0
        left = {link: stats.size for link, stats in self._stats.items() if stats.size}
        from_key, step = dict.fromkeys(left, 0), page_items(self.schema)
        if len(left) > 1:
            step = min(step, max(left.values()) // _PAGES_A_SHARD + 1)
        while left:
            link = max(left, key=lambda link: left[link] / self._stats[link].size)
            count, deadline = min(step, left[link]), self._client._core.deadline()
            page = lookup.scan(cluster, link, self.schema, from_key[link], count, deadline)
            if keys.era_of(link.stats) != keys.era_of(self._stats[link]):
                raise ReplayError(f"shard {link.index} was cleared or restarted during the export")
            count = int(page.keys.searchsorted(self._stats[link].next_key))  # not those added since
            left[link] -= count
            if not left[link] or not count:
                del left[link]
            if count:
                from_key[link], done = int(page.keys[count - 1]) + keys.STEP, done + count
                arrays = [*nests.flatten(page.data, ())[1], page.priorities]
                if page.episodes is not None:
                    # An episode that went on at another shard kept its name, but is a new one.
                    arrays += [page.episodes[:, 0] ^ link.index, page.episodes[:, 1].copy()]
                yield [array[:count] for array in arrays]
                report(done)
