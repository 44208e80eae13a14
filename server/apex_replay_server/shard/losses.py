"""What a shard knows of items that went with an earlier process: its own, or a peer's.

A client asks before a snapshot, which would otherwise pass for whole. See LOSSES in replay.proto.
"""

import time
from collections.abc import Callable, Sequence

from apex_replay_proto.v1 import replay_pb2 as pb


class Losses:
    """Owns the notes on losses, for all of a shard's tables."""

    def __init__(self, is_restart: bool, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._is_restart = is_restart
        self._started_at = self._clock()
        self._started_empty: set[str] = set()
        self._reported: set[str] = set()
        # By table and shard: when a client first said that that shard had items.
        self._first_heard_at: dict[str, dict[int, float]] = {}

    def note_empty_start(self, table: str) -> None:
        self._started_empty.add(table)

    def note_restart(self) -> None:
        """A client has come that knew an earlier process of this shard."""
        self._is_restart = True

    def note_sizes(self, table: str, shard_sizes: Sequence[int]) -> None:
        heard_at = self._first_heard_at.setdefault(table, {})
        if len(heard_at) < len(shard_sizes):
            for shard, size in enumerate(shard_sizes):
                if size and shard not in heard_at:
                    heard_at[shard] = self._clock()

    def note_clear(self, table: str) -> None:
        self._started_empty.discard(table)
        self._first_heard_at.pop(table, None)

    def note_restored(self, table: str) -> None:
        self._started_empty.discard(table)

    def note_reported(self, table: str) -> None:
        self._reported.add(table)

    def of(self, table: str, stats: pb.Stats) -> pb.Losses:
        now = self._clock()
        losses = pb.Losses(is_restart=self._is_restart, was_reported=table in self._reported)
        # Once the table has filled up, the items from before would have been trimmed anyway.
        if table in self._started_empty and not stats.trimmed:
            losses.started_empty_s_ago = now - self._started_at
        for shard, heard_at in self._first_heard_at.get(table, {}).items():
            losses.had_items_s_ago[shard] = now - heard_at
        return losses
