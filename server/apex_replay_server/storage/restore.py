"""Puts what a Reader finds into an empty table.

The head and the log say which items are gone, and a restore only repeats that. It leaves out other
items for one reason: they would not fit in memory. Those are counted in `dropped_for_bytes`, and
stay on the disk until the user has allowed their loss (config/consent.py).
"""

from typing import NamedTuple

import numpy as np

from apex_replay_core import keys
from apex_replay_core.arrays import Floats, Ints, from_bytes
from apex_replay_core.codec import blocks
from apex_replay_core.codec.blocks import Block
from apex_replay_core.disk import records
from apex_replay_core.disk.records import Parsed
from apex_replay_proto.v1.storage_pb2 import Head, Loans
from apex_replay_server.storage import changes
from apex_replay_server.storage.contents import Contents
from apex_replay_server.storage.reader import Reader
from apex_replay_server.table import saving
from apex_replay_server.table.budget import TOLERANCE
from apex_replay_server.table.items import Found, Stored
from apex_replay_server.table.samplers.law import clip_of
from apex_replay_server.table.store.located import Located

# For a clock that has been set back: more keys than any crash can have left unrecorded.
_KEYS_SKIPPED = keys.STEP << 32
_NO_KEYS = np.zeros(0, np.int64)


class _Drawn(NamedTuple):
    """A block with items that have been drawn from a queue, and so may be leased."""

    block: Block
    keys: Ints
    priorities: Floats
    born_s: float


def restore(reader: Reader, contents: Contents, may_leave_out: bool) -> int:
    """Returns the key at which the table was last cleared."""
    changes.check_kind(contents.table, reader.head)
    return _Restoring(reader, contents, may_leave_out).run()


class _Restoring:
    """Owns what one restore has read so far. The thread that opens the table uses it."""

    def __init__(self, reader: Reader, contents: Contents, may_leave_out: bool) -> None:
        self._reader, self._head = reader, reader.head
        self._contents, self._table = contents, contents.table
        self._may_leave_out = may_leave_out
        self._has_fewer_bytes = changes.has_fewer_bytes(
            self._table, reader.head, self._table.options
        )
        self._drawn: list[_Drawn] = []
        self._leases: Loans | None = None
        self._deleted_later: Ints | None = None  # known once memory has run short

    def run(self) -> int:
        reader, table, by_clock = self._reader, self._table, self._table.next_key
        table.laws[0].clip = clip_of(reader.head.settings)  # a lower one needs consent
        for parsed in reader.log():
            if parsed.kind == "items":
                self._take_items(parsed)
            elif parsed.kind == "deleted":
                self._delete(records.keys_of(parsed.record.deleted.keys))
                if parsed.record.number >= self._head.written.record:  # the head missed it
                    self._head.deleted = parsed.record.deleted.deleted
            else:
                self._leases = parsed.record.loans
        logged_leases = self._leases
        for parsed in reader.state():
            self._take_state(parsed)
        self._leases = logged_leases or self._leases
        self._settle_bytes()
        used = max(reader.head.next_key, reader.next_key)
        saving.resume(table, self._head, by_clock if by_clock > used else used + _KEYS_SKIPPED)
        self._take_leases()
        if params := reader.params():
            self._contents.params.replace(params)
        return self._head.cleared_key

    def _take_items(self, parsed: Parsed) -> None:
        items, table = parsed.record.items, self._table
        self._contents.writers.note(items.writer_id, items.sequence, items.first_key)
        if items.cleared_key > self._head.cleared_key:  # a clear that the head missed
            self._head = Head(first_key=items.cleared_key, cleared_key=items.cleared_key)
            self._drawn = []
            table.clear()
        if items.first_key < self._head.cleared_key:
            return
        table.register(schema := records.schema_of(items))
        priorities, done = records.priorities_of(items.priorities, parsed.items), 0
        all_keys = records.item_keys(items, parsed.items)
        if table.cold and parsed.logged and all_keys[-1] >= self._head.first_key:
            table.cold.log.add(items, parsed.logged)
        for block in parsed.blocks:
            own_keys, own = all_keys[done:][: block.items], priorities[done:][: block.items]
            gone = int(own_keys.searchsorted(self._head.first_key))
            if gone and table.selector.consumes:
                self._drawn.append(_Drawn(block, own_keys, own, items.born_s))
            if gone < block.items:
                key, listed = own_keys.item(0), own_keys if items.keys else None
                stored = Stored(block, own, key, items.inserted + done, items.born_s, listed)
                saving.restore(table, schema, stored, gone)
                if (later := self._deleted_later) is not None:
                    start, stop = later.searchsorted([key, own_keys[-1] + 1])
                    self._delete(later[start:stop])
                self._stay_within_memory()
            done += block.items

    def _delete(self, item_keys: Ints) -> None:
        if len(item_keys):
            self._table.delete(item_keys)
            while self._table.is_compaction_due():
                self._table.compact()

    def _stay_within_memory(self) -> None:
        """It leaves items out only well past a limit, since closing the holes takes time."""
        table, budget = self._table, self._contents.budget
        is_budget_passed = budget.is_passed(self._contents)
        if is_budget_passed:
            budget.shrink_caches()
        if not (self._is_far_past_max_bytes() or (is_budget_passed and self._is_far_past_budget())):
            return
        if self._deleted_later is None:
            # Or else items that are to be deleted would push out older ones that are not.
            self._deleted_later = self._reader.deleted_keys() if self._head.deleted else _NO_KEYS
            self._delete(self._deleted_later[self._deleted_later < table.next_key])
        if self._may_leave_out:
            self._close_holes()
            if self._is_far_past_max_bytes():
                table.keep_within_bytes()
            if self._is_far_past_budget():
                budget.make_room({})

    def _is_far_past_max_bytes(self) -> bool:
        """Under the limit that it was stored with, only deleted items can be the cause."""
        table = self._table
        can_shrink = self._has_fewer_bytes or self._deleted_later is None
        has_limit = bool(table.options.chosen.max_bytes) and not table.cold
        return can_shrink and has_limit and table.counted_bytes() > TOLERANCE * table.max_bytes

    def _is_far_past_budget(self) -> bool:
        return self._contents.budget.fullness({}) > TOLERANCE

    def _settle_bytes(self) -> None:
        """Makes the table's count of bytes that of its live items, if it is past a limit."""
        table, stored = self._table, self._reader.head
        if table.counted_bytes() > table.size_limit or self._contents.budget.fullness({}) > 1:
            self._close_holes()
        if self._has_fewer_bytes or not table.options.chosen.max_bytes:
            return
        if stored.HasField("chosen"):
            room_bytes = stored.max_bytes + stored.allowance_bytes
        else:
            room_bytes = table.counted_bytes()
        table.allowance_bytes = max(room_bytes - table.size_limit, 0)

    def _close_holes(self) -> None:
        while self._table.index.holes:
            self._table.compact()

    def _take_state(self, parsed: Parsed) -> None:
        record = parsed.record
        if parsed.kind == "priorities":
            found = records.keys_of(record.priorities.keys)
            values = records.priorities_of(record.priorities.priorities, len(found))
            saving.restore_priorities(self._table, found, values)
        elif parsed.kind == "writers":
            rows = from_bytes("progress", record.writers.progress, np.uint64).reshape(-1, 3)
            for row in rows.tolist():
                self._contents.writers.note(*row)
        elif parsed.kind == "loans":
            self._leases = record.loans
        else:
            self._take_leased_items(parsed)

    def _take_leased_items(self, parsed: Parsed) -> None:
        lent, done = parsed.record.lent, 0
        found = records.keys_of(lent.keys)
        if found[0] >= self._head.cleared_key and self._table.selector.consumes:
            self._table.register(records.schema_of(lent))
            priorities = records.priorities_of(lent.priorities, len(found))
            for block in parsed.blocks:
                rows, done = slice(done, done + block.items), done + block.items
                self._drawn.append(_Drawn(block, found[rows], priorities[rows], lent.born_s))

    def _take_leases(self) -> None:
        if self._leases is not None and self._table.selector.consumes:
            self._table.selector.leases.restore(self._leases, self._drawn_items())

    def _drawn_items(self) -> Found | None:
        """Each item that has left the queue, once, in order of key."""
        schema, drawn = self._table.schema, self._drawn
        if not (schema and drawn):
            return None
        found = np.concatenate([each.keys for each in drawn])
        priorities = np.concatenate([each.priorities for each in drawn])
        located = Located.in_blocks(
            [(d.block, blocks.layout_of(schema, d.block.splits), d.born_s) for d in drawn]
        )
        rows = np.unique(found, return_index=True)[1]
        items = Found(found, priorities, np.ones(len(found)), located)
        return items.rows(rows[found[rows] < self._head.first_key])
