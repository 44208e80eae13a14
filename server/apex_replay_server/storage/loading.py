"""Puts a stored table into an empty one in memory.

It leaves out live items for one reason: they would not fit in memory. Those are counted in
`dropped_for_bytes`, and stay on the disk until the user has allowed their loss (config/consent.py).
"""

import math
from collections.abc import Iterator
from typing import Protocol

from apex_replay_core import keys
from apex_replay_core.arrays import Floats, Ints
from apex_replay_core.codec.schema import Schema
from apex_replay_proto.v1.storage_pb2 import Head, LeaseRecord
from apex_replay_server.storage.contents import Contents, Writers
from apex_replay_server.storage.records import Entry
from apex_replay_server.storage.stored_block import StoredBlock
from apex_replay_server.table import saving
from apex_replay_server.table.budget import TOLERANCE
from apex_replay_server.table.items import Stored
from apex_replay_server.table.queue import Queue
from apex_replay_server.table.store.store import KEPT_FRACTION
from apex_replay_server.table.stored_columns import ColumnRows
from apex_replay_server.table.table_options import INDEX_BYTES

_CHECK_MEMORY_BYTES = 1 << 18  # to count the memory after each block takes a tenth of a restore
# For a clock that has been set back: more keys than any crash can have left unrecorded.
_KEYS_SKIPPED = keys.STEP << 32


class TableReader(Protocol):
    """One shard's part of a stored table. `StoredTable` says what each of these is."""

    has_head: bool
    is_unserved: bool
    head: Head
    schema: Schema | None
    writers: Writers
    leases: LeaseRecord | None

    @property
    def draw_state(self) -> bytes | None: ...

    @property
    def unstored(self) -> list[Entry]: ...

    def live_blocks(
        self, locates: bool = False, whole_bytes: int | None = None, joins: bool = False
    ) -> Iterator[StoredBlock]: ...

    def later_priorities(self) -> Iterator[tuple[Ints, Floats]]: ...

    def later_columns(self) -> Iterator[tuple[int, list[ColumnRows]]]: ...

    def leased_blocks(self, spans: bytes) -> list[StoredBlock]: ...


def load(
    contents: Contents, stored: TableReader, may_skim: bool = True, may_leave_out: bool = True
) -> None:
    """Loads all but the params. With `may_skim`, it need not read the items that will be cold."""
    table = contents.table
    key_by_clock = table.next_key
    restoring = saving.Restoring(
        table, stored.head if stored.has_head else Head(), stored.draw_state
    )

    def stay_within_memory() -> None:
        budget = contents.budget
        is_passed = budget.is_passed(contents)
        if is_passed:
            budget.shrink_caches()
        if may_leave_out:
            restoring.keep_within_max_bytes()
            if is_passed and budget.fullness({}) > TOLERANCE:
                budget.make_room({})

    whole_bytes = None
    # These options need a field of every item, which a skimmed record lacks.
    if table.has_log and may_skim and not (table.settings.terminal_bias or table.settings.writable):
        whole_bytes = int(KEPT_FRACTION * table.options.max_bytes)
    unchecked_bytes = 0
    # Several shards need each insert's time, and a limit on bytes evicts whole blocks.
    joins = table.shard.count == 1 and not (table.has_log or table.options.chosen.max_bytes)
    for each in stored.live_blocks(table.has_log, whole_bytes, joins):
        if each.logged and table.log_index:
            table.log_index.add(each.logged)
        restoring.add(each.schema, _for_table(each))
        unchecked_bytes += each.block.size_bytes + INDEX_BYTES * each.block.items
        if unchecked_bytes > _CHECK_MEMORY_BYTES:
            stay_within_memory()
            unchecked_bytes = 0
    stay_within_memory()
    for item_keys, priorities in stored.later_priorities():
        restoring.set_priorities(item_keys, priorities)
    for stamp, columns in stored.later_columns():
        restoring.set_columns(columns, stamp)
    if stored.schema:
        table.register(stored.schema)  # which stays when every item has left
    restoring.finish(stored.head, next_key(key_by_clock, stored.head.next_key))
    if isinstance(table, Queue) and stored.leases:
        leased = leased_blocks(stored)
        for each in leased:
            table.register(each.schema)
        table.restore_leases(
            stored.leases, [_for_table(each)._replace(keys=each.keys) for each in leased]
        )
        if stored.is_unserved:  # the batches that were drawn ahead are the next ones again
            table.lapse_leases(math.inf)
    contents.writers = stored.writers
    contents.unstored = stored.unstored


def leased_blocks(stored: TableReader) -> list[StoredBlock]:
    """All the items that a queue's leases name, whether they were returned or are held."""
    leases = stored.leases or LeaseRecord()
    held = b"".join(lease.spans for lease in leases.leases)
    return stored.leased_blocks(leases.returned_spans + held)


def next_key(key_by_clock: int, stored_next_key: int) -> int:
    """Where keys go on. The run that stored the table may have given out more after that."""
    if key_by_clock > stored_next_key:
        return key_by_clock
    # The clock still has a say, so that two restores of one snapshot do not give out the same keys.
    return stored_next_key + _KEYS_SKIPPED + (key_by_clock - stored_next_key) % _KEYS_SKIPPED


def _for_table(each: StoredBlock) -> Stored:
    listed = each.keys if each.has_gaps else None
    first_key = each.keys.item(0)
    return Stored(
        each.block,
        each.priorities,
        first_key,
        each.first_number,
        each.born_s,
        listed,
        each.item_born_s,
    )
