"""Reads all of a table's items in order, rather than by chance."""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from apex_replay._backend import Backend
from apex_replay._batch import Items
from apex_replay._episode_numbers import EpisodeNumbers
from apex_replay._sampling.columns import Columns, Recycler
from apex_replay_core import filters, limits
from apex_replay_core import keys as key_rules
from apex_replay_core.arrays import Bools, Floats, Ints, from_bytes
from apex_replay_core.codec.blocks import Block
from apex_replay_core.codec.nest import Path
from apex_replay_core.codec.schema import Schema
from apex_replay_core.codec.selection import fields_named
from apex_replay_core.errors import InvalidInput, ReplayError
from apex_replay_proto.v1 import replay_pb2 as pb


class ScannedPage(NamedTuple):
    """Items of one shard, oldest first."""

    keys: Ints
    priorities: Floats
    columns: Columns
    episodes: Ints | None  # of steps: a row for each, with its episode's name and its position
    episode_ends: Bools | None  # of steps: whether each has ended its episode


def read_page(backend: Backend, shard: int, schema: Schema, request: pb.ScanRequest) -> ScannedPage:
    """`schema` is the table's."""

    def decode(head: pb.GetResponse, blocks: Iterator[Block]) -> ScannedPage:
        check_schema(head, schema)
        keys = from_bytes("keys", head.keys, np.int64)
        asked = schema.only(request.fields) if request.fields else schema
        columns = Columns(asked, len(keys), Recycler())
        columns.fill(blocks, len(keys), None)
        priorities = from_bytes("priorities", head.priorities, np.float64, len(keys))
        episodes = ends = None
        if schema.has_episodes:
            episodes = from_bytes("episodes", head.episodes, np.int64, 2 * len(keys)).reshape(-1, 2)
            ends = from_bytes("episode_ends", head.episode_ends, np.uint8, len(keys)) != 0
        return ScannedPage(keys, priorities, columns, episodes, ends)

    return backend.read(shard, request, decode, backend.guard.deadline())


class Scan:
    """Reads the items that a table has when this is made. One thread uses it.

    It needs every shard, since a part of the table would pass for all of it.
    """

    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        backend.describe_all(backend.guard.deadline())
        self._at_start = [shard.stats for shard in backend.view.shards]
        self.sizes = [stats.size for stats in self._at_start if stats.size]
        self.schema = backend.view.schema

    def pages(
        self,
        max_items: int,
        max_bytes: int,
        fields: Sequence[int] = (),
        where: filters.Where | None = None,
    ) -> Iterator[tuple[int, ScannedPage, slice]]:
        """Each with its shard's index, and its rows that were there at the start.

        The shards take turns, so that all of them end at about the same time.
        """
        backend = self._backend
        at_start = self._at_start
        left = {shard: stats.size for shard, stats in enumerate(at_start) if stats.size}
        from_key = dict.fromkeys(left, 0)
        while left and self.schema:
            backend.guard.check()
            shard = max(left, key=lambda shard: left[shard] / at_start[shard].size)
            request = pb.ScanRequest(
                table=backend.table,
                from_key=from_key[shard],
                max_items=min(max_items, at_start[shard].size),
                max_bytes=max_bytes,
                fields=fields,
                where=filters.to_proto(where),
            )
            page = read_page(backend, shard, self.schema, request)
            if key_rules.era_of(backend.view.shards[shard].stats) != key_rules.era_of(
                at_start[shard]
            ):
                raise ReplayError(f"shard {shard} was cleared or restarted while it was read")
            # It ends by key, not by count, since a reader may give older items back to a queue.
            stop = at_start[shard].next_key
            count = int(page.keys.searchsorted(stop))
            left[shard] -= count
            if not count or count < len(page.keys) or page.keys[-1] + key_rules.STEP >= stop:
                del left[shard]
            if count:
                from_key[shard] = int(page.keys[count - 1]) + key_rules.STEP
                yield shard, page, slice(count)

    def items(
        self, max_items: int, names_of_fields: Any, where: filters.Where | None = None
    ) -> Iterator[Items]:
        """For `Client.scan`. It checks the names at once."""
        if (schema := self.schema) is None:
            return iter(())
        if where:
            filters.resolved(schema, where)
        wanted = None if names_of_fields is None else _fields_named(schema, names_of_fields)
        fields = [] if wanted is None else wanted
        if wanted is not None and not any(schema.field_bytes[field] for field in wanted):
            # No item can be empty, so the smallest field comes along.
            sizes = [(i in schema.variable, n, i) for i, n in enumerate(schema.field_bytes) if n]
            fields = sorted([*wanted, min(sizes)[2]])
        paths = [schema.fields[field].path for field in wanted or ()]
        numbers = EpisodeNumbers(gaps_split=not where)

        def items(shard: int, page: ScannedPage, rows: slice) -> Items:
            data = page.columns.data(rows)
            data = data if wanted is None else _only(data, paths)
            episode = None
            if page.episodes is not None and page.episode_ends is not None:
                episode = numbers.of(shard, page.episodes[rows], page.episode_ends[rows])
            return Items(page.keys[rows].copy(), page.priorities[rows].copy(), data, episode)

        return itertools.starmap(items, self.pages(max_items, limits.ITEM_BYTES, fields, where))


def check_schema(head: pb.GetResponse, schema: Schema) -> None:
    if head.HasField("schema") and head.schema != schema.proto:
        Schema.from_proto(head.schema).check_same(schema)


def _fields_named(schema: Schema, wanted: Any) -> list[int]:
    """Those at or under these names, such as "reward", "obs" and "extras.version"."""
    wanted = [wanted] if isinstance(wanted, str) else wanted
    if not isinstance(wanted, Iterable):
        raise InvalidInput(f"fields is {wanted!r:.60}, but must be a list of names, or None")
    names = list(wanted)
    if not all(isinstance(name, str) for name in names):
        raise InvalidInput(f"fields is {names!r:.60}, but must be a list of names, or None")
    return list(fields_named(schema, names, "fields"))


def _only(data: Any, paths: list[Path]) -> Any:
    """Without the entries of dicts that lead to none of these. A tuple has None for those."""
    if not isinstance(data, dict):
        return data
    below = {key: [path[1:] for path in paths if path[0] == key] for key in data}
    return {key: _only(data[key], own) for key, own in below.items() if own}
