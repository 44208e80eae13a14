"""Reads the items that a table has at the start, oldest first on each shard."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from apex_replay._base.core import Core
from apex_replay._items import Items
from apex_replay._remote.sampling import lookup
from apex_replay._remote.sampling.lookup import Page
from apex_replay_core import keys, limits
from apex_replay_core.codec.nest import Path, path_name
from apex_replay_core.codec.schema import Schema, listed
from apex_replay_core.errors import InvalidInput, ReplayError
from apex_replay_proto.v1 import replay_pb2 as pb


class Scan:
    """Owns the shards' stats at the start, which say what is read. One thread uses it.

    It needs every shard, since a part would pass for all.
    """

    def __init__(self, core: Core) -> None:
        self._core, cluster = core, core.cluster
        cluster.describe_all(core.deadline())
        self._stats = {link: link.stats for link in cluster.shards}
        self.sizes = [stats.size for stats in self._stats.values() if stats.size]
        self.schema = cluster.schema

    def pages(
        self, max_items: int, max_bytes: int, fields: Sequence[int] = ()
    ) -> Iterator[tuple[int, Page, slice]]:
        """Each with its shard's index, and its rows that were there at the start.

        The shards take turns, so that all of them end at about the same time.
        """
        cluster = self._core.cluster
        left = {link: stats.size for link, stats in self._stats.items() if stats.size}
        from_key = dict.fromkeys(left, 0)
        while left and self.schema:
            self._core.check()
            link = max(left, key=lambda link: left[link] / self._stats[link].size)
            request = pb.ScanRequest(
                table=cluster.table,
                from_key=from_key[link],
                max_items=min(max_items, self._stats[link].size),
                max_bytes=max_bytes,
                fields=fields,
            )
            page = lookup.scan(cluster, link, self.schema, request, self._core.deadline())
            if keys.era_of(link.stats) != keys.era_of(self._stats[link]):
                raise ReplayError(f"shard {link.index} was cleared or restarted while it was read")
            # Not by count, since a reader may give older items back to a queue meanwhile.
            stop = self._stats[link].next_key
            count = int(page.keys.searchsorted(stop))
            left[link] -= count
            if not count or count < len(page.keys) or page.keys[-1] + keys.STEP >= stop:
                del left[link]
            if count:
                from_key[link] = int(page.keys[count - 1]) + keys.STEP
                yield link.index, page, slice(count)

    def items(self, max_items: int, names_of_fields: Any) -> Iterator[Items]:
        """For `Client.scan`. It checks the names at once."""
        if (schema := self.schema) is None:
            return iter(())
        wanted = None if names_of_fields is None else _fields_named(schema, names_of_fields)
        fields = [] if wanted is None else wanted
        if wanted is not None and not any(schema.field_bytes[field] for field in wanted):
            # No item can be empty, so the smallest field comes along.
            sizes = [(i in schema.variable, n, i) for i, n in enumerate(schema.field_bytes) if n]
            fields = sorted([*wanted, min(sizes)[2]])
        paths = [schema.fields[field].path for field in wanted or ()]

        def items(page: Page, rows: slice) -> Items:
            data = page.columns.data(rows)
            data = data if wanted is None else _only(data, paths)
            return Items(page.keys[rows].copy(), page.priorities[rows].copy(), data)

        return (
            items(page, rows) for _, page, rows in self.pages(max_items, limits.ITEM_BYTES, fields)
        )


def _fields_named(schema: Schema, wanted: Any) -> list[int]:
    """Those at or under these names, such as "reward", "obs" and "extras.version"."""
    wanted = [wanted] if isinstance(wanted, str) else wanted
    if not isinstance(wanted, Iterable):
        raise InvalidInput(f"fields is {wanted!r:.60}, but must be a list of names, or None")
    found = set[int]()
    for name in wanted:
        own = [
            index
            for index, (path, *_) in enumerate(schema.fields)
            if any(name == path_name(path[:depth]) for depth in range(1, len(path) + 1))
        ]
        if not own:
            known = listed(field.name for field in schema.fields)
            raise InvalidInput(f"fields has {name!r:.100}, but the table has only {known}")
        found.update(own)
    return sorted(found)


def _only(data: Any, paths: list[Path]) -> Any:
    """Without the entries of dicts that lead to none of these. A tuple has None for those."""
    if not isinstance(data, dict):
        return data
    below = {key: [path[1:] for path in paths if path[0] == key] for key in data}
    return {key: _only(data[key], own) for key, own in below.items() if own}
