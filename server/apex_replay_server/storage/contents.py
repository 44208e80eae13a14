"""All that a shard keeps of a table, and the records that stand for it."""

import contextlib
import itertools
from collections.abc import Callable, Iterator

import numpy as np

from apex_replay_core import names
from apex_replay_core.arrays import from_bytes
from apex_replay_core.codec.blocks import Block
from apex_replay_core.codec.schema import Schema
from apex_replay_core.disk.files import serialized
from apex_replay_core.disk.records import features_of_params
from apex_replay_core.errors import InvalidInput
from apex_replay_proto.v1.storage_pb2 import Head, Items, Lent, Record
from apex_replay_proto.v1.storage_pb2 import Writers as WritersRecord
from apex_replay_server.storage.params import Params, ParamsStore
from apex_replay_server.storage.writers import Writers
from apex_replay_server.table import saving
from apex_replay_server.table.budget import Budget
from apex_replay_server.table.items import Stored
from apex_replay_server.table.leases import LeaseSnapshot
from apex_replay_server.table.store.located import Scratch
from apex_replay_server.table.table import Table

# An entry of Writers: one of an OrderedDict, with its tuple and three integers.
_WRITER_BYTES = 280


class Contents:
    """Owns a table, its writers' progress and its params. One thread at a time uses it."""

    def __init__(self, table: Table, budget: Budget) -> None:
        self.table, self.writers, self.params = table, Writers(), ParamsStore()
        self.on_drop: list[Callable[[], object]] = []  # called when the budget pushes out items
        self.budget = budget
        budget.add(self)

    def join(self, budget: Budget) -> None:
        """Counts it against this budget, in place of the one that it had."""
        if budget is not self.budget:
            self.budget.remove(self)
            self.budget = budget
            budget.add(self)

    def discard(self) -> None:
        """Takes it out of the budget, so that its memory is freed once nothing else has it."""
        self.budget.remove(self)
        self.on_drop.clear()

    @property
    def other_bytes(self) -> int:
        selector = self.table.selector
        leased_bytes = selector.leases.copied_bytes() if selector.consumes else 0
        return self.params.held_bytes + _WRITER_BYTES * len(self.writers) + leased_bytes

    def note_drop(self) -> None:
        for listener in self.on_drop:
            listener()

    @contextlib.contextmanager
    def receiving_params(self, size_bytes: int) -> Iterator[None]:
        """Makes room for params that arrive during the `with` block, or refuses them."""
        budget, params = self.budget, self.params
        params.arriving_bytes += size_bytes
        # A second version will arrive while this one is held, so its room is needed too.
        extra_bytes = max(2 * size_bytes - params.held_bytes, 0)
        params.arriving_bytes += extra_bytes
        try:
            if budget.is_passed(self):
                if budget.other_bytes > budget.size_bytes / 2:
                    raise InvalidInput(
                        f"the params take {size_bytes:,} B, and a shard holds two versions. "
                        f"That leaves too little of its {budget.size_bytes:,} B for the items; "
                        "publish smaller params, or give the service more memory."
                    )
                budget.make_room({})
            yield
        finally:
            params.arriving_bytes -= size_bytes + extra_bytes

    def records(self, head: Head | None = None) -> Iterator[bytes]:
        """Everything as it is at this call, however slowly it is then read."""
        parts = (
            [serialized(Record(head=head or saving.head_of(self.table)))],
            itertools.starmap(serialized, self.item_records()),
            [self.writers_record()],
            self.lease_records(self.table.selector.leases.snapshot()),
            params_records(self.params.latest),
        )
        return (record for part in parts for record in part)

    def item_records(self, cleared_key: int = 0) -> Iterator[tuple[Record, list[Block]]]:
        """The live items as they are at this call."""
        schema, found = self.table.schema, saving.stored_now(self.table)
        return (_items_record(schema, stored, cleared_key) for stored in found if schema)

    def features(self) -> list[str]:
        """Those that a reader of its records must know."""
        schema, deletions = self.table.schema, [names.DELETIONS] * bool(self.table.counters.deleted)
        of_params = features_of_params(self.params.latest.nest)
        return [*(schema.stored_features if schema else ()), *deletions, *of_params]

    def writers_record(self, only: set[int] | None = None) -> bytes:
        return serialized(Record(writers=WritersRecord(progress=self.writers.progress(only))))

    def lease_records(self, leases: LeaseSnapshot) -> Iterator[bytes]:
        """The items that may come back to a queue, and then who has them."""
        if self.table.schema is None or not self.table.selector.leases.version:
            return iter(())
        return _lease_records(self.table.schema, leases)


def params_records(params: Params) -> Iterator[bytes]:
    return (serialized(Record(params=part)) for part in params.responses())


def _items_record(schema: Schema, stored: Stored, cleared_key: int) -> tuple[Record, list[Block]]:
    items = Items(
        schema=schema.serialized,
        key_order=schema.key_order,
        first_key=stored.first_key,
        inserted=stored.first_number,
        priorities=stored.priorities.tobytes(),
        born_s=stored.born_s,
        cleared_key=cleared_key,
        keys=None if stored.keys is None else stored.keys.tobytes(),
    )
    return Record(items=items), [stored.block]


def _lease_records(schema: Schema, leases: LeaseSnapshot) -> Iterator[bytes]:
    scratch = Scratch()
    for part in leases.parts:
        done = 0
        for block in part.items.blocks(scratch):
            rows = from_bytes("positions", block.positions, np.uint32).astype(np.int64)
            own = part.rows(rows if len(rows) else slice(done, done + block.items))
            done += block.items
            lent = Lent(
                schema=schema.serialized,
                key_order=schema.key_order,
                keys=own.keys.tobytes(),
                priorities=own.priorities.tobytes(),
                born_s=float(own.items.born_us.mean()) / 1e6,
            )
            yield serialized(Record(lent=lent), [block._replace(positions=b"")])
    yield serialized(Record(loans=leases.record))
