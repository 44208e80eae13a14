"""A table's state file: what has changed about its items and writers since they were logged.

Changes are appended. Once they outweigh what they describe, a new file starts with all of it.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from apex_replay_core.arrays import Ints
from apex_replay_core.disk import files
from apex_replay_core.disk.folder import Folder
from apex_replay_proto.v1.storage_pb2 import Head, Priorities, Record
from apex_replay_server.storage.contents import Contents
from apex_replay_server.storage.steps import Steps, on_disk
from apex_replay_server.table.leases import LeaseSnapshot

# Priorities are read this many at a time, and the shard serves other calls in between.
_CHUNK_ITEMS = 1 << 15
_ITEM_BYTES, _WRITER_BYTES = 16, 24
MIN_REWRITE_BYTES = 1 << 18


class Changes(NamedTuple):
    starts_new_file: bool
    records: Iterator[bytes]  # each reads its priorities from the table when it is made


class State:
    """Owns the list of keys and writers that have changed since the last save.

    Only the table's thread uses it, with no lock.
    """

    def __init__(self, folder: Folder, contents: Contents, head: Head) -> None:
        self.number, self.size_bytes = head.state_number, head.state_bytes  # as far as it is synced
        self.needs_rewrite, self._clip = False, head.settings.priority_clip
        self._table_id = head.table_id
        self._folder, self._contents, self._table = folder, contents, contents.table
        self._keys: list[Ints] = []
        self._key_count = 0
        self._writers: set[int] = set()
        self.note_clip()

    @property
    def whole_bytes(self) -> int:
        """About what a new file would take."""
        return _ITEM_BYTES * len(self._table.index) + _WRITER_BYTES * len(self._contents.writers)

    def note_priorities(self, keys: Ints) -> None:
        self._key_count += len(keys)
        self.needs_rewrite |= self._key_count > len(self._table.index)
        if len(keys) and not self.needs_rewrite:
            self._keys.append(keys)

    def note_clip(self) -> None:
        """A new clip has changed priorities that no update will mention."""
        old, self._clip = self._clip, self._table.settings.priority_clip
        self.needs_rewrite |= old != self._clip

    def note_writer(self, writer_id: int) -> None:
        self._writers.add(writer_id)
        if len(self._writers) > len(self._contents.writers):  # some are forgotten already
            self._writers, self.needs_rewrite = set(), True

    def take_changes(self, leases: LeaseSnapshot) -> Changes | None:
        """What the next save must write. `leases` are the last ones in the log."""
        is_new = self.needs_rewrite or self.size_bytes > 3 * self.whole_bytes + MIN_REWRITE_BYTES
        keys, writers = self._keys, self._writers
        self._keys, self._key_count, self._writers, self.needs_rewrite = [], 0, set(), False
        if not (is_new or keys or writers):
            return None
        first = [self._contents.writers_record(None if is_new else writers)]
        if not is_new and self.number:
            return Changes(
                False, itertools.chain(first, map(self._priorities, self._changed(keys)))
            )
        priorities = map(self._priorities, self._all() if is_new else self._changed(keys))
        return Changes(
            True, itertools.chain(first, self._contents.lease_records(leases), priorities)
        )

    def write(self, changes: Changes, before_use: Steps[None]) -> Steps[None]:
        """`before_use` runs after the last record, and before any head can name them."""
        is_new, records = changes
        folder, number = self._folder, self.number + is_new
        name, size = files.numbered(files.STATE, number), 0 if is_new else self.size_bytes
        try:
            if is_new:
                yield from on_disk(folder.create, name)
            for record in records:
                frame = files.framed(self._table_id, record)
                size = yield from on_disk(folder.write, name, size, *frame)
            yield from on_disk(folder.sync_file, name)
            if is_new:
                yield from on_disk(folder.sync_names)
            yield from before_use
        except OSError:
            if is_new:
                yield from on_disk(folder.remove, name)
            raise
        self.number, self.size_bytes = number, size

    def _all(self) -> Iterator[Ints]:
        """By key, since a compaction may change the numbers between two chunks."""
        index, key, stop = self._table.index, 0, self._table.next_key
        while key < stop and len(numbers := index.live_from(key, _CHUNK_ITEMS)):
            key = index.numbering.key(numbers.item(-1)) + 1
            yield numbers

    def _changed(self, keys: list[Ints]) -> Iterator[Ints]:
        group, count = [], 0
        for part in (k[i : i + _CHUNK_ITEMS] for k in keys for i in range(0, len(k), _CHUNK_ITEMS)):
            group.append(part)
            if (count := count + len(part)) >= _CHUNK_ITEMS:
                yield self._live_among(group)
                group, count = [], 0
        if group:
            yield self._live_among(group)

    def _live_among(self, keys: list[Ints]) -> Ints:
        index = self._table.index
        slots = index.live_slots(np.concatenate(keys))[0]
        return index.items_at(slots[slots >= 0])[0]

    def _priorities(self, numbers: Ints) -> bytes:
        index, tree = self._table.index, self._table.selector.tree
        slots = index.slots_of(numbers)
        keys, values = index.items_at(slots)[1], tree.priorities(slots)
        priorities = Priorities(keys=keys.tobytes(), priorities=values.tobytes())
        return files.serialized(Record(priorities=priorities))
