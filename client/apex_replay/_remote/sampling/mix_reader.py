"""A learner as the reader of several tables: in fixed shares, or as one memory. No I/O."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from apex_replay._remote.sampling.reader import (
    Memory,
    Reader,
    Spec,
    allowed_by_ratio,
    check_batch,
    held_by_ratio,
)
from apex_replay._remote.table_view import ShardView, TableView
from apex_replay._values.warn_once import Warn
from apex_replay_core.errors import InvalidInput

_Table = tuple[TableView[Any], Sequence[ShardView]]


class MixReader(Reader):
    """As Reader. The shards that it is given are those of each table in turn."""

    is_mix = True

    def __init__(
        self,
        views: Sequence[TableView[Any]],
        shares: Sequence[float] | None,
        warn: Warn,
        seed: int | None = None,
    ) -> None:
        super().__init__(views[0], warn, seed)
        self._views, self._shares = views, shares

    def live(self) -> Sequence[ShardView]:
        live = [view.live() for view in self._views]
        return [shard for own in live for shard in own] if all(live) else []

    def tables(self, shards: Sequence[ShardView]) -> list[_Table]:
        return [(view, [s for s in shards if s in view.shards]) for view in self._views]

    def memories(self, shards: Sequence[ShardView]) -> list[Memory]:
        if self._shares is None:
            return [Memory(slice(None), 1.0, max(view.settings.min_size for view in self._views))]
        memories, done = [], 0
        for (view, own), share in zip(self.tables(shards), self._shares, strict=True):
            if share:
                memories.append(Memory(slice(done, done + len(own)), share, view.settings.min_size))
            done += len(own)
        return memories

    def check(self, spec: Spec) -> None:
        for view in self._views:
            if view.is_queue:
                raise InvalidInput(
                    f"table {view.table!r} is a queue, which has no law to draw by, so it cannot "
                    "be mixed; give it a Learner of its own"
                )
        for tables, own in self._draws([], spec):
            for view, _ in tables:
                check_batch(view.settings, own._replace(replace=own.replace or len(tables) > 1))

    def _allowed(self, shards: Sequence[ShardView], spec: Spec) -> int:
        return min(
            0 if self._lack(tables, own) else allowed_by_ratio(*table, own.batch_size)
            for tables, own in self._draws(shards, spec)
            for table in tables
        )

    def _why_held(self, shards: Sequence[ShardView], spec: Spec) -> str:
        reasons = (
            self._lack(tables, own) or held_by_ratio(*table, own.batch_size)
            for tables, own in self._draws(shards, spec)
            for table in tables
        )
        return next(filter(None, reasons), "")

    def _draws(
        self, shards: Sequence[ShardView], spec: Spec
    ) -> Iterator[tuple[list[_Table], Spec]]:
        """The tables of each memory, and the most that a batch takes from it."""
        tables = self.tables(shards)
        if self._shares is None:
            yield tables, spec
        for table, share in zip(tables, self._shares or (), strict=False):
            if share:
                yield [table], spec._replace(batch_size=math.ceil(share * spec.batch_size - 1e-9))
