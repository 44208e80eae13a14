"""A table's state file: what has changed about its items and writers since they were logged.

Changes are appended. Once they outweigh what they describe, a new file starts with all of it.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from apex_replay_core.arrays import Ints
from apex_replay_proto.v1.storage_pb2 import Head
from apex_replay_server.storage import copying, directory, records
from apex_replay_server.storage.contents import Contents
from apex_replay_server.storage.disk_work import DiskWork, on_disk
from apex_replay_server.storage.folder import Folder
from apex_replay_server.storage.records import Entry
from apex_replay_server.table.leases import LeaseSnapshot

# Priorities are read this many at a time, and the shard serves other calls in between.
_CHUNK_ITEMS = 1 << 15
_ITEM_BYTES = 16
_WRITER_BYTES = 24
MIN_REWRITE_BYTES = 1 << 18


class StateChanges(NamedTuple):
    starts_new_file: bool
    entries: Iterator[Entry]  # each reads its priorities from the table when it is made


class StateFile:
    """Owns the list of keys and writers that have changed since the last save.

    Only the table's thread uses it, with no lock.
    """

    def __init__(self, folder: Folder, contents: Contents, head: Head) -> None:
        # Which file is in use, and how much of it is synced.
        self.number = head.state_number
        self.size_bytes = head.state_bytes
        self.needs_rewrite = False
        self._folder = folder
        self._contents = contents
        self._table = contents.table
        self._table_id = head.table_id
        self._clip = head.settings.priority_clip
        self._changed_keys: list[Ints] = []
        self._changed_count = 0
        self._changed_writers: set[int] = set()
        self.note_clip()

    @property
    def whole_bytes(self) -> int:
        """About what a new file would take."""
        return _ITEM_BYTES * self._table.size + _WRITER_BYTES * len(self._contents.writers)

    def note_priorities(self, keys: Ints) -> None:
        self._changed_count += len(keys)
        self.needs_rewrite |= self._changed_count > self._table.size
        if len(keys) and not self.needs_rewrite:
            self._changed_keys.append(keys)

    def note_clip(self) -> None:
        """A new clip has changed priorities that no update will mention."""
        clip = self._table.settings.priority_clip
        self.needs_rewrite |= clip != self._clip
        self._clip = clip

    def note_writer(self, writer_id: int) -> None:
        self._changed_writers.add(writer_id)
        if len(self._changed_writers) > len(self._contents.writers):  # some are forgotten already
            self._changed_writers = set()
            self.needs_rewrite = True

    def take_changes(self, leases: LeaseSnapshot | None) -> StateChanges | None:
        """What the next save must write. `leases` are the last ones in a queue's log."""
        changes = None
        if self.needs_rewrite or self.size_bytes > 3 * self.whole_bytes + MIN_REWRITE_BYTES:
            entries = itertools.chain(
                [copying.writers_entry(self._contents)],
                copying.lease_entries(self._table.schema, leases),
                self._all_priorities(),
            )
            changes = StateChanges(True, entries)
        elif self._changed_keys or self._changed_writers:
            entries = itertools.chain(
                [copying.writers_entry(self._contents, self._changed_writers)],
                self._priorities_of(self._changed_keys),
            )
            changes = StateChanges(not self.number, entries)
        self._changed_keys = []
        self._changed_count = 0
        self._changed_writers = set()
        self.needs_rewrite = False
        return changes

    def write(self, changes: StateChanges) -> DiskWork[tuple[int, int]]:
        """Returns the file's `number` and `size_bytes`. Set those once a head may name them."""
        folder = self._folder
        is_new = changes.starts_new_file
        number = self.number + 1 if is_new else self.number
        size = 0 if is_new else self.size_bytes
        name = directory.numbered(directory.STATE, number)
        try:
            if is_new:
                yield from on_disk(folder.create, name)
            for entry in changes.entries:
                frame = records.framed_entry(self._table_id, entry)
                size = yield from on_disk(folder.write, name, size, *frame)
            yield from on_disk(folder.sync_file, name)
            if is_new:
                yield from on_disk(folder.sync_names)
        except OSError:
            if is_new:
                yield from on_disk(folder.remove, name)
            raise
        return number, size

    def _all_priorities(self) -> Iterator[Entry]:
        key = 0
        stop = self._table.next_key
        while key < stop and len((found := self._table.priorities_from(key, _CHUNK_ITEMS)).keys):
            key = found.keys.item(-1) + 1
            yield records.priorities_entry(found.keys, found.priorities)

    def _priorities_of(self, changed: list[Ints]) -> Iterator[Entry]:
        for keys in _in_chunks(changed):
            found = self._table.priorities_of(keys)
            yield records.priorities_entry(found.keys, found.priorities)


def _in_chunks(arrays: list[Ints]) -> Iterator[Ints]:
    """Their values, about _CHUNK_ITEMS at a time, with no pause to join them all."""
    group = []
    count = 0
    for array in arrays:
        for start in range(0, len(array), _CHUNK_ITEMS):
            group.append(array[start : start + _CHUNK_ITEMS])
            count += len(group[-1])
            if count >= _CHUNK_ITEMS:
                yield np.concatenate(group)
                group = []
                count = 0
    if group:
        yield np.concatenate(group)
