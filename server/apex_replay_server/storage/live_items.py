"""Reads the live items of a table's folder, one block at a time, with no table to restore into."""

import itertools
from collections import Counter
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from apex_replay_core import keys
from apex_replay_core.arrays import Bools, Floats, Ints
from apex_replay_core.codec import blocks
from apex_replay_core.codec.blocks import COUNT, ENDS, NAME, POSITION, Block
from apex_replay_core.codec.schema import Schema
from apex_replay_core.disk import records
from apex_replay_core.disk.records import Parsed
from apex_replay_proto.v1.storage_pb2 import Head, Items, Lent, Loans
from apex_replay_server.storage.reader import Reader


class Part(NamedTuple):
    """Some rows of a stored block."""

    born_s: float
    schema: Schema
    block: Block
    rows: Ints  # rising
    keys: Ints  # of those rows, as is the next
    priorities: Floats

    def only(self, wanted: Bools | Ints | slice) -> "Part":
        return self._replace(
            rows=self.rows[wanted], keys=self.keys[wanted], priorities=self.priorities[wanted]
        )

    def steps(self) -> Ints:
        """For each row, a run of Block.runs that has that step alone."""
        runs = blocks.runs_of(self.block)
        stops = runs[:, COUNT].cumsum()
        own = stops.searchsorted(self.rows, "right")
        steps: Ints = runs[own]
        steps[:, POSITION] += self.rows - (stops - runs[:, COUNT])[own]
        steps[:, ENDS] &= self.rows == stops[own] - 1
        steps[:, COUNT] = 1
        return steps


class LiveItems:
    """Owns what a first reading has found out about the folder. One thread uses it.

    A log record does not say what has happened to its items since: they may have been trimmed,
    cleared, deleted or updated, or drawn from a queue and perhaps given back.
    """

    def __init__(self, new_reader: Callable[[], Reader]) -> None:
        self._new_reader, reader = new_reader, new_reader()
        self.head = reader.head
        self.schema: Schema | None = None
        # By an episode's name, its steps in the log. Some of them may be gone.
        self.episode_steps: Counter[int] = Counter()
        self._logged_items = self._logged_bytes = 0  # of the records that are not trimmed whole
        found, deleted, leases = [np.zeros(0, np.int64)], [b""], None
        for parsed in reader.log():
            if parsed.kind == "items":
                found.append(self._note_items(parsed))
            elif parsed.kind == "deleted":
                deleted.append(parsed.record.deleted.keys)
                self.head.deleted = max(
                    self.head.deleted, parsed.record.deleted.deleted * self._is_after_clear(parsed)
                )
            else:
                leases = parsed.record.loans
        self.next_key = max(self.head.next_key, reader.next_key)
        self._keys = np.concatenate(found)
        is_deleted = np.isin(self._keys, records.keys_of(b"".join(deleted)))
        self._keys = self._keys[~is_deleted & (self._keys >= self.head.first_key)]
        self._priorities = np.full(len(self._keys), np.nan)  # where the state has a later one
        copies, saved_leases = list[Part](), Loans()
        for parsed in reader.state():
            if parsed.kind == "priorities":
                self._note_priorities(parsed)
            elif parsed.kind == "lent":
                copies += _parts(parsed)
            elif parsed.kind == "loans":
                saved_leases = parsed.record.loans
        leases = saved_leases if leases is None else leases
        # Items whose lease expires were never handed to a user. The others may have been.
        unused = leases.returned_spans + b"".join(x.spans for x in leases.loans if x.lease_s)
        self.leased = sum(len(self._keys_in(x.spans)) for x in leases.loans if not x.lease_s)
        self._returned = self._find_returned(self._keys_in(unused), copies)
        self.size = len(self._keys) + sum(len(part.rows) for part in self._returned)
        self.params = reader.params()

    @property
    def size_bytes(self) -> int:
        """An estimate, by the mean size of the logged items."""
        return self.size * self._logged_bytes // max(self._logged_items, 1)

    def parts(self) -> Iterator[Part]:
        """Oldest first."""
        yield from self._returned
        for part in self._logged():
            at, is_live = self._find(part.keys)
            if len((part := part.only(is_live)).rows):
                later = self._priorities[at[is_live]]
                yield part._replace(priorities=np.where(np.isnan(later), part.priorities, later))

    def _logged(self) -> Iterator[Part]:
        for parsed in self._new_reader().log():
            yield from _parts(parsed) if parsed.kind == "items" else ()

    def _note_items(self, parsed: Parsed) -> Ints:
        """Returns their keys."""
        items, head = parsed.record.items, self.head
        if items.cleared_key > head.cleared_key:  # a clear that the head missed
            first = items.cleared_key
            self.head = head = Head(
                first_key=first,
                cleared_key=first,
                settings=head.settings,
                chosen=head.chosen if head.HasField("chosen") else None,
                max_bytes=head.max_bytes,
                next_key=head.next_key,
            )
        if items.first_key >= head.cleared_key:
            self.schema = records.schema_of(items)
            head.inserted = max(head.inserted, items.inserted + parsed.items)
        own = records.item_keys(items, parsed.items)
        for block in parsed.blocks if own[-1] >= head.first_key else ():
            self._logged_items += block.items
            self._logged_bytes += block.size_bytes
            for name, count in blocks.runs_of(block)[:, [NAME, COUNT]].tolist():
                self.episode_steps[name] += count
        return own

    def _is_after_clear(self, parsed: Parsed) -> bool:
        return bool((records.keys_of(parsed.record.deleted.keys) >= self.head.cleared_key).any())

    def _note_priorities(self, parsed: Parsed) -> None:
        at, is_live = self._find(records.keys_of(parsed.record.priorities.keys))
        values = records.priorities_of(parsed.record.priorities.priorities, len(at))
        self._priorities[at[is_live]] = values[is_live]

    def _find(self, wanted: Ints) -> tuple[Ints, Bools]:
        """Each key's place among the live ones, and whether it is one."""
        at = self._keys.searchsorted(wanted)
        return at, at < self._keys.searchsorted(wanted, "right")

    def _keys_in(self, spans: bytes) -> Ints:
        """Those of a queue's drawn items."""
        edges = records.keys_of(spans).reshape(-1, 2).tolist()
        found = [np.arange(first, last + 1, keys.STEP) for first, last in edges]
        own = np.concatenate([np.zeros(0, np.int64), *found])
        return own[(own >= self.head.cleared_key) & (own < self.head.first_key)]

    def _find_returned(self, wanted: Ints, copies: list[Part]) -> list[Part]:
        """They are in the log, or copied to the state, or both."""
        found = []
        for part in itertools.chain(copies, self._logged()) if len(wanted) else ():
            if len((own := part.only(np.isin(part.keys, wanted))).rows):
                found.append(own)
                wanted, self.schema = np.setdiff1d(wanted, own.keys), own.schema
        return sorted(found, key=lambda part: part.keys[0])


def _parts(parsed: Parsed) -> Iterator[Part]:
    if parsed.kind == "items":
        record: Items | Lent = parsed.record.items
        all_keys = records.item_keys(parsed.record.items, parsed.items)
    else:
        record, all_keys = parsed.record.lent, records.keys_of(parsed.record.lent.keys)
    schema, done = records.schema_of(record), 0
    priorities = records.priorities_of(record.priorities, parsed.items)
    for block in parsed.blocks:
        own, done = slice(done, done + block.items), done + block.items
        yield Part(
            record.born_s, schema, block, np.arange(block.items), all_keys[own], priorities[own]
        )
