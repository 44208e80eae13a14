"""Writes to stored items: sorted by shard, cut into parts, and joined into requests. No I/O."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from apex_replay._sampling.columns import Recycler
from apex_replay._sampling.updates import Updates, last_rows
from apex_replay_core import copying, limits, write_format
from apex_replay_core import keys as key_rules
from apex_replay_core.arrays import Array, Bytes, Ints, typed_rows
from apex_replay_core.codec.schema import Schema
from apex_replay_proto.v1 import replay_pb2 as pb

_REQUEST_BYTES = limits.WRITE_SHARE_BYTES - limits.SHARE_HEADER_BYTES
_PART_BYTES = 1024  # about what Python's objects take for a part, however small it is


class Write(NamedTuple):
    """A call of `write` for one table, checked against that table's schema."""

    schema: Schema
    keys: Ints  # they may repeat, and -1 marks a row to skip
    columns: dict[int, Array]  # by the number of their field, with a row for each key
    borrowed: frozenset[int]  # the fields whose memory the user can change after the call

    def copied(self, recycler: Recycler) -> "Write":
        """The same write, in memory that the user cannot change."""
        columns = dict(self.columns)
        for number in self.borrowed:
            own = self.schema.fields[number]
            if own.variable:
                columns[number] = columns[number].copy()
            else:
                memory = recycler.empty(len(self.keys), own.size_bytes)
                columns[number] = typed_rows(memory, own.dtype, own.shape)
                _copy(self.columns[number], columns[number])
        return Write(self.schema, self.keys, columns, frozenset())

    def parts(self) -> list["WritePart"]:
        """Each is for one shard, and fits a request. A key is in one of them, with its last row."""
        rows = last_rows(self.keys)
        rows = np.sort(rows[self.keys[rows] != key_rules.NONE])
        if not len(rows):
            return []
        columns = {number: np.ascontiguousarray(own) for number, own in self.columns.items()}
        owners = key_rules.shards_of(self.keys[rows])
        sizes = write_format.row_bytes(columns, rows)
        # The rows that are left out stay in memory for as long as the others do.
        skipped_bytes = max(sum(own.nbytes for own in columns.values()) - int(sizes.sum()), 0)
        parts = []
        for shard in np.unique(owners).tolist():
            places = np.flatnonzero(owners == shard)
            for start, stop in itertools.pairwise(_cuts(sizes[places])):
                own = rows[places[start:stop]]
                size = int(sizes[places[start:stop]].sum())
                held = size + skipped_bytes * len(own) // len(rows) + 2 * own.nbytes + _PART_BYTES
                parts.append(
                    WritePart(shard, self.schema.id, self.keys[own], columns, own, size, held)
                )
        return parts


class WritePart(NamedTuple):
    shard: int
    schema_id: int
    keys: Ints
    columns: dict[int, Array]  # of the whole write
    rows: Ints  # of those, one for each key
    size_bytes: int  # once packed
    held_bytes: int  # its share of the memory that the whole write holds

    def alone(self) -> "WritePart":
        """With a copy of its rows, so that it does not hold on to those of the other parts."""
        if all(len(column) == len(self.rows) for column in self.columns.values()):
            return self
        columns = {number: column[self.rows] for number, column in self.columns.items()}
        return self._replace(columns=columns, rows=np.arange(len(self.rows)))


@dataclass(eq=False)
class WriteCall:
    """What one WriteRequest carries. A shard applies all of it at once."""

    updates: list[Updates] = field(default_factory=list)
    parts: list[WritePart] = field(default_factory=list)  # of the same fields, oldest first
    is_answered: bool = False

    @property
    def size_bytes(self) -> int:
        return sum(part.size_bytes for part in self.parts)

    def changes(self) -> list[Updates | WritePart]:
        """The writes come first, so that these make one call again."""
        return [*self.parts, *self.updates]

    def request(self, table: str, reader: pb.Reader) -> pb.WriteRequest:
        """It lacks the values, which `pack` gives."""
        request = pb.WriteRequest(table=table, reader=reader)
        if self.updates:
            request.updates.CopyFrom(Updates.joined(self.updates).to_proto())
        if self.parts:
            request.keys = b"".join(part.keys.data for part in self.parts)
            request.fields[:] = sorted(self.parts[0].columns)
            request.schema_id = self.parts[0].schema_id
        return request

    def pack(self, out: Bytes) -> None:
        if self.parts:
            write_format.pack([(part.columns, part.rows) for part in self.parts], out)


def calls_for(changes: Iterable[Updates | WritePart]) -> list[WriteCall]:
    """As few calls as carry one shard's changes in their order."""
    calls = [WriteCall()]
    keys_left = limits.REQUEST_ITEMS
    bytes_left = _REQUEST_BYTES
    for change in changes:
        call = calls[-1]
        fits = len(change.keys) <= keys_left
        if isinstance(change, WritePart) and call.parts:
            fits &= change.size_bytes <= bytes_left and _are_alike(change, call.parts[0])
        if not fits:
            call = WriteCall()
            calls.append(call)
            keys_left = limits.REQUEST_ITEMS
            bytes_left = _REQUEST_BYTES
        keys_left -= len(change.keys)
        if isinstance(change, WritePart):
            call.parts.append(change)
            bytes_left -= change.size_bytes
        else:
            call.updates.append(change)
    return calls


def _copy(source: Array, target: Array) -> None:
    copying.in_parts(lambda rows: np.copyto(target[rows], source[rows]), len(target), target.nbytes)


def _are_alike(one: WritePart, other: WritePart) -> bool:
    return one.schema_id == other.schema_id and one.columns.keys() == other.columns.keys()


def _cuts(sizes: Ints) -> list[int]:
    """Where to cut rows of these sizes, from 0 to their count. A huge row goes alone."""
    ends = sizes.cumsum()
    cuts = [0]
    while (start := cuts[-1]) < len(sizes):
        stop = int(ends.searchsorted(ends[start] - sizes[start] + _REQUEST_BYTES, side="right"))
        cuts.append(min(max(stop, start + 1), start + limits.REQUEST_ITEMS))
    return cuts
