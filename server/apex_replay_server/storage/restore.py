"""Puts what a Reader finds into an empty table, under that table's own settings."""

from typing import NamedTuple

import numpy as np

from apex_replay_proto import keys
from apex_replay_proto.arrays import Floats, Ints, from_bytes
from apex_replay_proto.codec import blocks
from apex_replay_proto.codec.blocks import Block
from apex_replay_proto.v1.storage_pb2 import Head, Loans
from apex_replay_server.memory.items import Found, Stored
from apex_replay_server.memory.queue import Queue
from apex_replay_server.memory.store import Located
from apex_replay_server.storage import changes, records
from apex_replay_server.storage.contents import Contents
from apex_replay_server.storage.reader import Reader
from apex_replay_server.storage.records import Parsed

# For a clock that has been set back: more keys than any crash can have left unrecorded.
_KEYS_SKIPPED = keys.STEP << 32


class Restored(NamedTuple):
    cleared_key: int
    dropped: int  # items for which the table's settings left no room


class _Departed(NamedTuple):
    """A block with items that have left a queue."""

    block: Block
    keys: Ints
    priorities: Floats
    born_s: float


def restore(reader: Reader, contents: Contents) -> Restored:
    changes.check_kind(contents.table, reader.head)
    return _Restoring(reader.head, contents).run(reader)


class _Restoring:
    def __init__(self, head: Head, contents: Contents) -> None:
        self._head, self._contents, self._table = head, contents, contents.table
        self._offered = 0
        self._departed: list[_Departed] = []
        self._loans: Loans | None = None

    def run(self, reader: Reader) -> Restored:
        table, by_clock = self._table, self._table.next_key
        for parsed in reader.log():
            if parsed.kind == "items":
                self._take_items(parsed)
            else:
                self._loans = parsed.record.loans
        logged_loans = self._loans
        for parsed in reader.state():
            self._take_state(parsed)
        self._loans = logged_loans or self._loans
        if table.settings.capacity < reader.head.settings.capacity:
            table.trim()
        if reader.has_head and not changes.has_less_room(table, reader.head):
            self._offered = len(table.live)  # the last insert trimmed, and the head missed it
        used = max(reader.head.next_key, reader.next_key)
        table.resume(self._head, by_clock if by_clock > used else used + _KEYS_SKIPPED)
        table.lead_offset = changes.lead_offset(table, self._head)
        self._take_loans()
        if params := reader.params():
            self._contents.params.latest = params
        return Restored(self._head.cleared_key, self._offered - len(table.live))

    def _take_items(self, parsed: Parsed) -> None:
        items, table = parsed.record.items, self._table
        self._contents.writers.note(items.writer_id, items.sequence, items.first_key)
        if items.cleared_key > self._head.cleared_key:  # a clear that the head missed
            self._head = Head(first_key=items.cleared_key, cleared_key=items.cleared_key)
            self._head.settings.CopyFrom(table.settings)
            self._offered, self._departed = 0, []
            table.clear()
        if items.first_key < self._head.cleared_key:
            return
        table.register(schema := records.schema_of(items))
        priorities, done = records.priorities_of(items.priorities, parsed.items), 0
        for block in parsed.blocks:
            key, own = items.first_key + keys.STEP * done, priorities[done : done + block.items]
            gone = min(max((self._head.first_key - key) // keys.STEP, 0), block.items)
            if gone and isinstance(table, Queue):
                own_keys = key + keys.STEP * np.arange(block.items)
                self._departed.append(_Departed(block, own_keys, own, items.born_s))
            if gone < block.items:
                stored = Stored(block, own, key, items.inserted + done, items.born_s)
                table.restore(schema, stored, self._head.first_key)
                self._offered += block.items - gone
            done += block.items

    def _take_state(self, parsed: Parsed) -> None:
        record = parsed.record
        if parsed.kind == "priorities":
            found = records.keys_of(record.priorities.keys)
            values = records.priorities_of(record.priorities.priorities, len(found))
            self._table.restore_priorities(found, values)
        elif parsed.kind == "writers":
            rows = from_bytes("progress", record.writers.progress, np.uint64).reshape(-1, 3)
            for row in rows.tolist():
                self._contents.writers.note(*row)
        elif parsed.kind == "loans":
            self._loans = record.loans
        else:
            self._take_lent(parsed)

    def _take_lent(self, parsed: Parsed) -> None:
        lent, done = parsed.record.lent, 0
        found = records.keys_of(lent.keys)
        if found[0] >= self._head.cleared_key and isinstance(self._table, Queue):
            self._table.register(records.schema_of(lent))
            priorities = records.priorities_of(lent.priorities, len(found))
            for block in parsed.blocks:
                rows, done = slice(done, done + block.items), done + block.items
                self._departed.append(_Departed(block, found[rows], priorities[rows], lent.born_s))

    def _take_loans(self) -> None:
        table, departed = self._table, self._departed
        if not (isinstance(table, Queue) and table.schema and self._loans and departed):
            return
        found = np.concatenate([each.keys for each in departed])
        priorities = np.concatenate([each.priorities for each in departed])
        items = Located.apart(
            [(d.block, blocks.layout_of(table.schema, d.block.splits), d.born_s) for d in departed]
        )
        rows = np.unique(found, return_index=True)[1]
        lent = Found(found, priorities, np.ones(len(found)), items)
        table.restore_loans(self._loans, lent.rows(rows[found[rows] < self._head.first_key]))
